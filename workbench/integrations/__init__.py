"""Run folders written by other trainers."""
