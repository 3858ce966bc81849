"""Resolves the model that `wb eval`, `chat` or `export` is given, to its weights and its settings.

It can be a run, a checkpoint, an adapter, a model's folder or a Hugging Face name. Nothing here imports
torch, so a wrong name is reported at once.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from workbench.config import project as projects
from workbench.config.document import Document
from workbench.config.project import Override, Project
from workbench.config.root import FILE_NAME
from workbench.data.dataset import Dataset, cached_dataset
from workbench.data.tokenizer import BUILT_IN
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.adapters import ADAPTER_CONFIG, adapter_config, base_of, on_base, recorded_base_digest
from workbench.models.identity import weights_digest
from workbench.models.kinds import has_towers, is_classifier
from workbench.models.locate import locate_model
from workbench.models.recorded import project_as_trained, starting_model
from workbench.models.weights import find_weights, weights_of_run
from workbench.objectives import OBJECTIVES, ObjectiveSpec
from workbench.runs.job import Job
from workbench.runs.layout import Run, StepChoice
from workbench.runs.reader import RunReader
from workbench.tensors.masters_file import MASTERS_FILE
from workbench.tensors.shards import WEIGHT_FILES

EMA_KEYS = " or ".join(spec.key(spec.ema_setting) for spec in OBJECTIVES.values() if spec.ema_setting)
"""The settings that turn on a moving average of the policy's weights, as a phrase for messages."""
"""Where a finished run has that average."""


@dataclass
class StoredModel:
    """A model on disk or on Hugging Face, with the settings to run it with."""

    name: str
    """What results and messages call it."""
    project: Project
    """The settings: a run's own, or else the project's or the defaults."""
    model: str
    """The folder or Hugging Face name that has its config and tokenizer and, by default, its weights."""
    checkpoint: Path | None = None
    """A DeepSpeed checkpoint, whose weights replace those of `model`."""
    run: Run | None = None
    """The run that it belongs to, if wb trained it."""
    job: Job | None = None
    """The job of that run's last attempt."""
    findings: list[Finding] = field(default_factory=list)
    """What has come up while using it, for the command to print."""

    @property
    def spec(self) -> ObjectiveSpec | None:
        """The objective that it was trained with, if wb trained it."""
        return self.project.settings.spec if self.job else None

    @cached_property
    def is_classifier(self) -> bool:
        """Whether it scores text, as a reward model does, instead of writing it."""
        if self.spec:
            return self.spec.head == "score"
        return is_classifier(self.project, self.model)

    @cached_property
    def dataset(self) -> Dataset | None:
        """What the run was trained on, if its tokens are still in the cache."""
        return cached_dataset(self.project, self.job.data) if self.job else None

    def warn_if_replaced(self, model: str, part: str) -> None:
        """Add a warning if `model` no longer has the weights that the run began from.

        `part` says which recorded digest to compare with: the base's (`weights`) or the `adapter`'s.
        """
        if self.job is None:
            return
        recorded = self.job.extras.get("frozen", {}).get("model", {}).get(part)
        if recorded and weights_digest(model) not in (None, recorded):
            message = f"its weights are not those that {self.name} was trained from"
            self.findings.append(Finding("warning", model, message, "Put back the ones that it began with."))


def _last_job(run: Run) -> Job | None:
    """Return the job of the run's last attempt, or None if wb did not train it."""
    attempts = run.attempts()
    if not attempts:
        return None
    run.created()  # it refuses a folder of a newer format
    job = Job.read(attempts[-1])
    return None if job.is_external else job


def _run_containing(folder: Path) -> Run | None:
    """Return the run whose model or checkpoint this folder is, if any."""
    if folder.parent.name in ("checkpoints", "weights", "replay"):
        run = Run(folder.parent.parent)
    elif folder.name in ("model", "model-ema", "checkpoints"):
        run = Run(folder.parent)
    else:
        return None
    return run if run.marker.is_file() else None


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _is_checkpoint(folder: Path) -> bool:
    """Tell a DeepSpeed checkpoint from a model or an adapter. Raise if the folder is none of them."""
    where = os.path.relpath(folder)
    if any((folder / name).is_file() for name in WEIGHT_FILES):
        if not _has_config(folder):
            message = "has weights, but no config.json"
            raise WorkbenchError(message, where=where, fix="Copy the model's into it.")
        return False
    if not any(any(folder.glob(pattern)) for pattern in ("*_states.pt", "*/*_states.pt", MASTERS_FILE)):
        raise WorkbenchError("holds no model", where=where, fix="Give a model, a run or a checkpoint.")
    return True


def _warn_if_template_changed(source: StoredModel, run: Run, job: Job) -> None:
    name = job.settings["data"]["chat_template"]
    if name is None or name in BUILT_IN:
        return
    template = source.project.path(name)
    if template.is_file() and template.stat().st_mtime > run.attempts()[-1].job.stat().st_mtime:
        message = "written to since the run was launched, so it may not be the template of training"
        source.findings.append(Finding("warning", name, message))


def _of_run(
    run: Run, job: Job, folder: Path, model: str, is_checkpoint: bool, overrides: Sequence[Override]
) -> StoredModel:
    """Describe a model or a checkpoint of a run that wb trained. `model` is where a model is read from."""
    # A checkpoint has no config or tokenizer. They come from the run's model/, or else from its first model.
    saved_model = run.model if is_checkpoint else Path(model)
    has_saved_model = saved_model.is_dir()
    project = project_as_trained(run, job, has_saved_model, overrides)
    model = str(saved_model) if has_saved_model else starting_model(project, job)
    source = StoredModel(os.path.relpath(folder), project, model, folder if is_checkpoint else None, run, job)
    if not has_saved_model:
        _warn_if_template_changed(source, run, job)
    if project.settings.lora.rank or (not has_saved_model and has_towers(project, model)):
        source.warn_if_replaced(base_of(model), "weights")
    if project.settings.lora.base_4bit:
        message = "trained with QLoRA on a 4-bit base; here the adapter is put on the base as it is stored"
        source.findings.append(Finding("note", run.name, message))
    return source


def _best_step_finding(reader: RunReader) -> Finding:
    """Say which step `--step best` took, as a warning if training has not improved the model."""
    best, baseline, key = reader.best, reader.baseline, reader.best_key
    assert best
    message = f"its best step is {best['step']}, with {key} {best[key]:.4g}"
    if baseline and reader.baseline_is_best:
        message += f", but no step beat the model that it began with, which has {baseline[key]:.4g}"
        return Finding("warning", reader.run.name, message, code="baseline_is_best")
    return Finding("note", reader.run.name, message)


def _ema_folder(found: Run | Path, step: StepChoice | None) -> Path:
    if isinstance(found, Run) and step is None and found.ema_model.is_dir():
        return found.ema_model
    fix = f"A run with {EMA_KEYS} writes one when it finishes. Give such a run, and no --step."
    where = found.path if isinstance(found, Run) else found
    raise WorkbenchError("there is no model-ema/", where=where, fix=fix)


def _project_outside_run(overrides: Sequence[Override], reads_project: bool) -> Project:
    if not reads_project:
        return projects.build(Path.cwd(), Document("", FILE_NAME), overrides)
    project = projects.load(overrides, required=False)
    project.origins.pop(("model",), None)  # or an error about this model would point at wb.yaml's
    return project


def find_stored_model(
    reference: str,
    overrides: Sequence[Override] = (),
    *,
    step: StepChoice | None = None,
    ema: bool = False,
    base: str | None = None,
    reads_project: bool = False,
) -> StoredModel:
    """Find the model that the user's `reference` means.

    `step` picks one of a run's steps or its best, and `ema` its moving average. `base` is the model that an
    adapter, or a checkpoint outside any run, was trained from.

    A run brings its own settings. Any other model gets the
    project's with `reads_project`, and else the defaults. `overrides` apply on top.
    """
    found = find_weights(reference, step)
    if isinstance(found, Path) and not found.is_dir() and os.path.lexists(os.path.expanduser(reference)):
        raise WorkbenchError("not a folder", where=reference, fix="Give the model's or checkpoint's folder.")
    if ema:
        found = _ema_folder(found, step)
    folder = weights_of_run(found, step) if isinstance(found, Run) else found
    is_local = folder.is_dir()  # for a model on Hugging Face, it is the downloaded file of weights
    if is_local:
        folder = folder.resolve()
    run = found if isinstance(found, Run) else _run_containing(folder)
    job = _last_job(run) if run else None
    if run and folder == run.checkpoint_folder:
        folder = weights_of_run(run, None, needs_optimizer=True)  # its newest checkpoint
    is_checkpoint = is_local and _is_checkpoint(folder)
    is_adapter = is_local and not is_checkpoint and adapter_config(folder) is not None
    if base is not None and not is_adapter and (job or not is_checkpoint):
        message = "is only for a checkpoint outside a run, or for an adapter"
        raise WorkbenchError(message, where="--model", fix="Leave it out.")
    model = str(folder) if is_local else reference
    if base is not None and is_adapter:
        model = on_base(folder, locate_model(_project_outside_run((), False).changed({"model": base})))
    if run and job:
        source = _of_run(run, job, folder, model, is_checkpoint, overrides)
        if step == "best":
            source.findings.append(_best_step_finding(RunReader(run)))
        return source

    project = _project_outside_run(overrides, reads_project)
    if not is_checkpoint:
        if project.settings.data.add_tokens:  # it has no rows for them, unless its own tokenizer has them too
            project = project.changed({"data.add_tokens": []})
        if is_classifier(project, model):  # it needs its own template, whatever the project trains with
            project = project.changed({"data.chat_template": None})
        source = StoredModel(reference, project, model)
        recorded = recorded_base_digest(model) if is_adapter else None
        if recorded and weights_digest(base_of(model)) not in (None, recorded):
            message = f"its weights are not those that {reference} was trained from"
            fix = "Put back the ones that it began with."
            source.findings.append(Finding("warning", base_of(model), message, fix))
        return source
    if base is None and not _has_config(folder):
        fix = "Name the model that it was trained from: wb export CHECKPOINT OUT --model MODEL"
        raise WorkbenchError("a checkpoint with no run or config.json beside it", where=reference, fix=fix)
    return StoredModel(reference, project, locate_model(project.changed({"model": base or model})), folder)
