"""The trainers, which turn a step's examples into optimizer updates.

The loop knows them only as `base.Objective`. The table in `workbench.objectives` says which one a run uses.
"""
