"""Says where the weights of a run's best step lie, and which weights the run has to keep for that.

A step that has a checkpoint is kept as that checkpoint. Any other is kept in `weights/step-N/`, as a model.
"""

from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import remove, temporary_beside
from workbench.runs.evaluations import Evaluations, best_step, up_to
from workbench.runs.layout import Run, StepChoice
from workbench.runs.reader import RunReader
from workbench.runs.removal import was_pruned


def stored_steps(run: Run) -> dict[int, Path]:
    """Map each step whose weights are on disk to their folder, oldest first. A checkpoint is preferred."""
    return dict(sorted((run.kept_weights() | run.checkpoints()).items()))


def best_stored_step(run: Run, evaluations: Evaluations, key: str) -> int | None:
    """Return the best of the evaluated steps whose weights are on disk.

    That is the best step itself, unless an earlier version trained it or `eval.best_by` has changed since.
    """
    stored = stored_steps(run)
    return best_step({step: values for step, values in evaluations.items() if step in stored}, key)


def steps_to_keep(run: Run, evaluations: Evaluations, key: str) -> set[int]:
    """Return the best step, and the one that was best at the newest checkpoint.

    A resume forgets what came after that checkpoint, and the second is then the best again.
    """
    at_checkpoint = up_to(evaluations, max(run.checkpoints(), default=0))
    steps = (best_stored_step(run, each, key) for each in (evaluations, at_checkpoint))
    return {step for step in steps if step is not None}


def discard(folder: Path) -> None:
    """Delete a step's folder. It is renamed first, so that a kill leaves no half of it under its name."""
    remove(folder.rename(temporary_beside(folder)))


def best_weights(reader: RunReader) -> Path | None:
    """Return the folder with the best step's weights: `model/`, a checkpoint, or `weights/step-N/`.

    Return None if the run has no best step, or has not kept it.
    """
    if reader.best is None:
        return None
    if reader.best["step"] == reader.step and reader.run.model.is_dir():
        return reader.run.model
    return stored_steps(reader.run).get(reader.best["step"])


def _require_best_weights(reader: RunReader) -> Path:
    """Like `best_weights`, but raise an error that says why there are none, and what there is instead."""
    if folder := best_weights(reader):
        return folder
    run = reader.run
    if reader.best is None:
        fix = "Wait for an evaluation (see train.eval_every), or leave out --step."
        if "eval" in reader.job.refusals:
            fix = "It has no held-out data (see data.eval and data.eval_fraction). Leave out --step."
        message = f"run {run.name} has no best step: no step has a finite {reader.best_key}"
        raise WorkbenchError(message, where=run.path, fix=fix)
    fix = "Leave out --step."
    if reader.is_external:
        fix = "Give the folder of the other trainer's checkpoint."
    elif step := best_stored_step(run, reader.evaluations, reader.best_key):
        value = reader.evaluations[step][reader.best_key]
        fix = f"The best that it has is --step {step}, with {reader.best_key} {value:.4g}."
    message = f"the best step of run {run.name} is {reader.best['step']}, but its weights were not kept"
    raise WorkbenchError(message, where=run.path, fix=fix)


def no_checkpoint_error(run: Run) -> WorkbenchError:
    """Return the error for a run that has no step's weights to offer."""
    if was_pruned(run):
        message = f"run {run.name} was pruned, so it has no checkpoint with the optimizer's state"
        return WorkbenchError(message, where=run.path, fix="Leave out --state, and name the run itself.")
    fix = "Wait for one (see train.save_every). For another trainer's run, give its checkpoint's folder."
    return WorkbenchError(f"run {run.name} has no checkpoint", where=run.path, fix=fix)


def weights_at(run: Run, step: StepChoice, needs_optimizer: bool = False) -> Path:
    """Return the folder with the weights of the step that `--step` names, or raise if there is none."""
    if needs_optimizer and was_pruned(run):
        raise no_checkpoint_error(run)
    if step == "best":
        reader = RunReader(run)
        folder = _require_best_weights(reader)
        if not needs_optimizer:
            return folder
        assert reader.best
        step = int(reader.best["step"])
    stored = stored_steps(run)
    if step not in stored and run.model.is_dir() and run.attempts():
        stored.setdefault(RunReader(run).step, run.model)
    if not stored:
        raise no_checkpoint_error(run)
    if step not in stored:
        fix = f"It has steps {', '.join(map(str, sorted(stored)[-20:]))}."
        raise WorkbenchError(f"run {run.name} has no checkpoint of step {step}", where=run.path, fix=fix)
    if needs_optimizer and step not in run.checkpoints():
        message = f"run {run.name} has only the weights of step {step}, without the optimizer's state"
        raise WorkbenchError(
            message, where=run.path, fix="Leave out --state, or name a step with a checkpoint."
        )
    return stored[step]
