"""The run's folder: the only channel between a run and those who watch it."""
