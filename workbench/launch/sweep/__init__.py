"""`wb sweep`: a grid of settings, trained by successive halving.

`grid` reads the flags, `check` prepares every combination before any trains, and `runner` trains them from
rung to rung. `halving` has the arithmetic, `results` reads a trial's score, and `state` keeps the decisions.
"""
