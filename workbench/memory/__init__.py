"""Estimates the memory that a run needs, and finds settings that fit."""
