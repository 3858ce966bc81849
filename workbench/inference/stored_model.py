"""What `wb eval`, `chat` and `export` are pointed at: its weights, and the settings it was trained with."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from workbench.config import project as projects
from workbench.config.document import Document
from workbench.config.project import FILE_NAME, Override, Project
from workbench.data.dataset import Dataset, open_dataset
from workbench.data.tokenizer import BUILT_IN
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.adapters import ADAPTER_CONFIG, base_of
from workbench.models.identity import weights_digest
from workbench.models.kinds import is_classifier
from workbench.models.locate import locate_model
from workbench.models.recorded import as_trained, starting_model
from workbench.models.weights import find_weights, weights_of_run
from workbench.objectives import ObjectiveSpec
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.tensors.shards import WEIGHT_FILES


@dataclass
class StoredModel:
    name: str
    """For messages."""
    project: Project
    model: str
    """A folder or Hugging Face name with its config and tokenizer."""
    checkpoint: Path | None = None
    """A DeepSpeed checkpoint, whose weights replace the model's."""
    run: Run | None = None
    job: Job | None = None
    """Only for a run that wb trained."""
    findings: list[Finding] = field(default_factory=list)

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
        with suppress(WorkbenchError):
            return open_dataset(self.job.data, self.project.cache) if self.job else None
        return None

    def warn_if_replaced(self, model: str, part: str) -> None:
        """`model` is the base (`weights`) or the `adapter` that the run began from."""
        then = self.job.extras.get("frozen", {}).get("model", {}).get(part) if self.job else None
        if then and weights_digest(model) not in (None, then):
            message = f"its weights are not those that {self.name} was trained from"
            self.findings.append(Finding("warning", model, message, "Put back the ones that it began with."))


def _job_of(run: Run | None) -> Job | None:
    if run is None or not (attempts := run.attempts()):
        return None
    run.created()
    job = Job.read(attempts[-1])
    return None if job.settings["objective"] == "external" else job


def _owner(folder: Path) -> Run | None:
    """The run whose model or checkpoint this is."""
    is_deep = folder.parent.name in ("checkpoints", "replay")
    run = Run(folder.parent.parent if is_deep else folder.parent)
    is_own = is_deep or folder.name in ("model", "model-ema", "checkpoints")
    return run if is_own and run.marker.is_file() else None


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _holds_model(folder: Path) -> bool:
    """False for a DeepSpeed checkpoint."""
    where = os.path.relpath(folder)
    if any((folder / name).is_file() for name in WEIGHT_FILES):
        if not _has_config(folder):
            raise WorkbenchError(
                "has weights, but no config.json", where=where, fix="Copy the model's into it."
            )
        return True
    if not any(folder.glob("*_states.pt")) and not any(folder.glob("*/*_states.pt")):
        raise WorkbenchError("holds no model", where=where, fix="Give a model, a run or a checkpoint.")
    return False


def _of_run(run: Run, job: Job, folder: Path, is_model: bool, overrides: Sequence[Override]) -> StoredModel:
    own = folder if is_model else run.model if run.model.is_dir() else None
    project = as_trained(run, job, own is not None, overrides)
    model = str(own) if own else starting_model(project, job)
    source = StoredModel(os.path.relpath(folder), project, model, None if is_model else folder, run, job)
    if own is None and (name := job.settings["data"]["chat_template"]) not in (None, *BUILT_IN):
        template, launched = project.path(name), run.attempts()[-1].job
        if template.is_file() and template.stat().st_mtime > launched.stat().st_mtime:
            message = "written to since the run was launched, so it may not be the template of training"
            source.findings.append(Finding("warning", name, message))
    if project.settings.lora.rank:
        source.warn_if_replaced(base_of(model), "weights")
    if project.settings.lora.base_4bit:
        message = "trained on a 4-bit base; here the adapter is put on the base as it is stored"
        source.findings.append(Finding("note", run.name, message))
    return source


def _ema_of(found: Run | Path, step: int | None) -> Path:
    if isinstance(found, Run) and step is None and (found.path / "model-ema").is_dir():
        return found.path / "model-ema"
    fix = "A PPO run with ppo.ema_decay writes one when it finishes. Give such a run, and no --step."
    raise WorkbenchError("there is no model-ema/", where=getattr(found, "path", found), fix=fix)


def find_stored_model(
    reference: str,
    overrides: Sequence[Override] = (),
    *,
    step: int | None = None,
    ema: bool = False,
    base: str | None = None,
    reads_project: bool = False,
) -> StoredModel:
    """A run has its own settings. Any other model has the project's with `reads_project`, or the defaults."""
    found = find_weights(reference, step)
    if isinstance(found, Path) and not found.is_dir() and os.path.lexists(os.path.expanduser(reference)):
        raise WorkbenchError("not a folder", where=reference, fix="Give the model's or checkpoint's folder.")
    if ema:
        found = _ema_of(found, step)
    folder = weights_of_run(found, step) if isinstance(found, Run) else found
    if is_local := folder.is_dir():  # a download is named by its weights' file
        folder = folder.resolve()
    run = found if isinstance(found, Run) else _owner(folder)
    job = _job_of(run)
    if run and folder == run.checkpoint_folder:
        folder = weights_of_run(run, None, needs_optimizer=True)
    is_model = not is_local or _holds_model(folder)
    if base is not None and (is_model or job):
        raise WorkbenchError("is only for a checkpoint outside a run", where="--model", fix="Leave it out.")
    if run and job:
        return _of_run(run, job, folder, is_model, overrides)

    model = str(folder) if is_local else reference
    if reads_project:
        project = projects.load(overrides, required=False)
        project.origins.pop(("model",), None)  # or a fault of this model would be blamed on that line
    else:
        project = projects.build(Path.cwd(), Document("", FILE_NAME), overrides)
    if is_model:
        if is_classifier(project, model):  # it reads its own template, whatever the project trains with
            project = project.changed({"data.chat_template": None})
        return StoredModel(reference, project, model)
    if base is None and not _has_config(folder):
        fix = "Name the model that it was trained from: wb export CHECKPOINT OUT --model MODEL"
        raise WorkbenchError("a checkpoint with no run or config.json beside it", where=reference, fix=fix)
    return StoredModel(reference, project, locate_model(project.changed({"model": base or model})), folder)
