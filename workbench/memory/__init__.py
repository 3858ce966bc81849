"""Estimate the memory that a run needs, and find settings that fit, without loading any weights.

`networks` reads a project's models into a `workload.Workload`. `estimate` turns that into bytes per rank,
`fit` compares those with a machine, and `recommend` does so for every way to shard.
"""
