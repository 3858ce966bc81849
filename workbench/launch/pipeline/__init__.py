"""Run the stages of wb.yaml one after another, each as an ordinary run.

`select` finds the pipeline that a command line means, and `check` checks all its stages before any starts.
`wb train` starts the first stage itself, and leaves the others to the process in `runner`.

A stage is an entry under `stages:`, and not a ZeRO stage. A link is a setting whose value is `run:STAGE`, the
model that an earlier stage trained. A fork continues a pipeline under a new name. It borrows the runs of the
finished stages that have not changed: it uses them in place, and trains only the others.
"""
