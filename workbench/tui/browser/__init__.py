"""The interactive checkpoint browser of `wb inspect`."""
