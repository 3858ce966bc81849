"""The worker as an operating-system process: how it starts, and how it ends."""
