"""Run the stages of wb.yaml one after another, each as an ordinary run.

`select` finds the pipeline that a command line means, and `check` checks all its stages before any starts.
`wb train` starts the first stage itself, and leaves the others to the process in `runner`.
"""
