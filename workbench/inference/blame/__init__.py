"""`wb blame`: ranks a run's training rows by what they taught. Only `scores.py` imports torch."""
