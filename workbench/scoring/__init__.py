"""Scores completions, as metrics and as rewards, and compares two models' scores. It imports no torch.

`scorers` runs the rules, after `checks` has examined them. `rows` holds each row's result, `comparison` sets
one model's rows against another's, and `classes` tabulates a classification task.
"""
