"""Checks and imports DeepSpeed JSON files that people wrote themselves."""
