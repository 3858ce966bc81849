"""The training process: one for each rank, and the only code that runs a DeepSpeed engine."""
