"""A terminal workbench for training language models on DeepSpeed."""
