"""Checkpoint readers and tensor statistics, without torch."""
