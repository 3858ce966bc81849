"""Trains a run again from its start, with the loss of some examples masked and all else the same."""

import math
from collections.abc import Sequence
from dataclasses import replace

from workbench.config.project import Override, Project
from workbench.config.schema import Settings
from workbench.data.cache import digest
from workbench.data.encoding import Progress
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchSpec, project_root_of, stage_of
from workbench.launch.prepare import PreparedLaunch, prepare_launch
from workbench.launch.resume.compare import InputsChangedError, compare_inputs
from workbench.launch.resume.settings import pinned, resumed_project
from workbench.models.recorded import starting_model
from workbench.runs.best import stored_steps
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.schedule import learning_rate

_ONLY_TRAINING = {
    "train.eval_every": 0,
    "train.stats_every": 0,
    "train.keep_checkpoints": 1,
    "eval.metrics": [],
    "eval.best_by": "loss",
    "eval.patience": 0,
    "samples.every": 0,
    "monitor.tensorboard": False,
    "monitor.wandb": None,
}
"""Leaves out what only watches a run. None of it changes a weight."""


def require_repeatable(reader: RunReader) -> None:
    """Refuse a run that its last settings would not repeat on this machine."""
    job, name = reader.job, reader.run.name
    if job.nodes > 1:
        raise WorkbenchError("it was trained on several nodes, and --verify trains on this one", where=name)
    train = Settings.model_validate(job.settings).train
    for entry in reader.metrics:
        if not math.isclose(entry["lr"], learning_rate(train, entry["step"], job.steps)):
            message = (
                f"`wb runs set-lr` or a fork changed its learning rate, which at step {entry['step']:,} "
                "is not that of its settings, so --verify cannot repeat it"
            )
            raise WorkbenchError(message, where=name, fix="Leave out --verify.")


def run_without(reader: RunReader, masked: Sequence[int], step: int) -> Run:
    """Return the rerun's folder. Its name follows from what is masked, so it is trained only once."""
    tag = digest([reader.created, sorted(masked), step])[:6]
    return Run(reader.run.path.with_name(f"{reader.run.name[:180]}-without-{tag}"))


def prepare_rerun(reader: RunReader, masked: Sequence[int], step: int, progress: Progress) -> PreparedLaunch:
    """Prepare the launch that takes the rerun to `step`: a new run, or the resume of one that was stopped."""
    job, run = reader.job, run_without(reader, masked, step)
    stop_step = step if step < job.steps else None
    if run.attempts():
        spec = LaunchSpec.decide(_project_of(reader), run.name, RunReader(run))
    else:
        spec = LaunchSpec(_project_of(reader), run.name, masked_examples=[*job.masked_examples, *masked])
    prepared = prepare_launch(replace(spec, stop_step=stop_step), Cluster(), progress)
    try:
        changes = compare_inputs(reader, prepared.inputs)
    except InputsChangedError as error:
        message = f"--verify cannot repeat it: {error.message}"
        raise WorkbenchError(message, where=reader.run.name, fix="Put back what it began with.") from None
    return replace(prepared, findings=changes)


def _project_of(reader: RunReader) -> Project:
    """Return the run's recorded settings, whatever wb.yaml says by now."""
    job = reader.job
    changes = [
        Override(tuple(key.split(".")), value, "--verify", typed=False)
        for key, value in _ONLY_TRAINING.items()
    ]
    unedited = Settings.model_validate(job.file_settings)
    project, _ = resumed_project(project_root_of(reader.run), job, unedited, changes, stage_of(reader.run))
    # By now `run:latest` may be another run, and a Hugging Face name another commit.
    return pinned(project.changed({"model": starting_model(project, job)}), job)


def has_weights_at(reader: RunReader, step: int) -> bool:
    """Whether the run has its weights of this step, as its final model or as a checkpoint."""
    return (reader.step == step and reader.run.model.is_dir()) or step in stored_steps(reader.run)


def first_difference(original: RunReader, rerun: RunReader) -> int | None:
    """Return the first step whose loss is not bit for bit the same in both runs."""
    for before, now in zip(original.metrics, rerun.metrics, strict=False):
        if before["loss"] != now["loss"] and not (before["skipped"] and now["skipped"]):
            return int(now["step"])
    return None
