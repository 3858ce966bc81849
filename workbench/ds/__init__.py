"""From settings to DeepSpeed's JSON."""
