"""What is to be examined: a model, the settings, and examples as training would draw them."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources

import numpy as np

from workbench.config.project import Override, Project
from workbench.data.dataset import Dataset, Example, open_dataset
from workbench.data.encoding import Progress
from workbench.data.prepare import prepare
from workbench.data.tokenizer import load_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.config import model_config, model_limits
from workbench.models.kinds import is_classifier
from workbench.models.locate import locate_model
from workbench.models.recorded import as_trained, starting_model
from workbench.nn.prompts import text_prompt
from workbench.objectives import learning_from
from workbench.runs.job import Job
from workbench.runs.layout import Run, read_json

BUILT_IN = "built-in text"
_ANY_LENGTH = 100_000  # steps, for a run of unknown length


@dataclass(frozen=True)
class Case:
    project: Project
    name: str
    model: str
    """A folder or a Hugging Face name."""
    dataset: Dataset | None
    source: str
    """What the examples are, in words."""
    length: int
    """The run's steps."""
    notes: list[Finding] = field(default_factory=list)

    @classmethod
    def of_data(cls, project: Project, model: str, dataset: Dataset) -> "Case":
        source = ", ".join(store.name for store in dataset.stores)
        return cls(project, project.settings.model, model, dataset, source, dataset.steps)

    @property
    def is_built_in(self) -> bool:
        return self.dataset is None and self.source == BUILT_IN

    def steps(self) -> Iterator[list[Example]]:
        if self.dataset is None:
            yield _built_in(self.project, self.model)
            return
        for step in range(1, self.dataset.steps + 1):
            yield [self.dataset.train[index] for index in self.dataset.batch(step)]


def _built_in(project: Project, model: str) -> list[Example]:
    tokenizer, (positions, _) = load_tokenizer(project, model), model_limits(project, model)
    texts = json.loads(resources.files("workbench.doctor").joinpath("texts.json").read_bytes())
    examples = []
    for line, text in enumerate(texts, 1):
        ids = np.array(text_prompt(tokenizer, text)[:positions])
        examples.append(Example(ids, ids, BUILT_IN, line))
    if project.settings.spec.data_kind == "pairs":
        return [
            replace(first, rejected=second)
            for first, second in zip(examples[::2], examples[1::2], strict=True)
        ]
    return examples


def of_project(project: Project, has_data: bool, progress: Progress, model: str | None = None) -> Case:
    model = model or locate_model(project)
    if has_data:
        return Case.of_data(project, model, prepare(project, model, progress))
    if is_classifier(project, model):
        project = project.changed({"objective": learning_from("pairs", "score")[0].name})
    message = f"none was given, so the verdicts are for {BUILT_IN}. Yours may overflow where this does not"
    note = Finding("note", "data", message, "Add --data FILE.")
    length = project.settings.train.steps or _ANY_LENGTH
    return Case(project, project.settings.model, model, None, BUILT_IN, length, [note])


def project_of(run: Run, overrides: Sequence[Override]) -> tuple[Project, Job]:
    """The run's last settings."""
    run.created()
    if not (attempts := run.attempts()):
        raise WorkbenchError("has no attempts", where=run.path, fix="Restore it from a copy.")
    job = Job.read(attempts[-1])
    return as_trained(run, job, run.model.is_dir(), overrides), job


def has_replay(run: Run) -> bool:
    """One that is older than the last attempt has been overtaken by a resume."""
    kept, attempts = run.replay / "step.json", run.attempts()
    if not (kept.is_file() and attempts):
        return False
    return read_json(kept, lambda step: step["attempt"] == attempts[-1].number)


def cached_dataset(project: Project, job: Job) -> Dataset | None:
    try:
        return open_dataset(job.data, project.cache) if job.data else None
    except WorkbenchError:
        return None


def _weights_of(run: Run, project: Project, job: Job) -> tuple[str, list[Finding]]:
    if run.model.is_dir():
        return str(run.model), []
    where, at_start = f"run {run.name}", "so these are the weights that it started from"
    if job.settings["objective"] != "external":
        return starting_model(project, job), [Finding("note", where, f"has not finished, {at_start}")]
    model = os.path.abspath(job.model) if os.path.isdir(job.model) else job.model
    other, fix = "was written by another trainer", "Give the folder of one of its checkpoints as MODEL."
    try:
        model_config(project, model)
    except WorkbenchError:
        message = f"{other}, and its model, {job.model}, cannot be found"
        raise WorkbenchError(message, where=where, fix=fix) from None
    return model, [Finding("note", where, f"{other}, {at_start}", fix)]


def of_run(run: Run, overrides: Sequence[Override], progress: Progress) -> Case:
    project, job = project_of(run, overrides)
    model, notes = _weights_of(run, project, job)
    changed = {override.key[0] for override in overrides}
    dataset = None if changed & {"data", "train", "objective", "seed"} else cached_dataset(project, job)
    has_data = bool(job.data) or "data" in changed
    case = (
        Case.of_data(project, model, dataset) if dataset else of_project(project, has_data, progress, model)
    )
    return replace(case, name=f"run:{run.name}", notes=[*notes, *case.notes])
