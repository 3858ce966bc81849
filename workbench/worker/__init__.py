"""The training process: the only code that imports torch."""
