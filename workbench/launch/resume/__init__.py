"""The rules for continuing a run: which settings and inputs may change, and which checkpoint is used."""
