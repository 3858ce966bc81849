"""Turn a request to train into running processes.

A new run, a resume, a fork and a stage of a pipeline all take the same four steps:

1. `decide.LaunchSpec.decide` says whether the launch is a new run, a resume or a fork.
2. `prepare.prepare_launch` runs the checks of `preflight`, tokenizes the data, renders DeepSpeed's JSON and
   builds the `Job`. It changes nothing in `runs/`, so a launch that it refuses leaves nothing behind.
3. `create.create_attempt` writes the attempt's folder.
4. `process.spawn.start_supervisor` starts the process that owns the workers.

`resume/` holds the rules for continuing a run, and `pipeline/` runs the stages of wb.yaml in order. Nothing
here imports torch.
"""
