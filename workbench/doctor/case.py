"""Works out what the doctor examines, from a project or a run: the model, the settings and the examples."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources

import numpy as np

from workbench.config.project import Override, Project
from workbench.data.dataset import Dataset, Example, cached_dataset
from workbench.data.encoding import Progress
from workbench.data.prepare import prepare
from workbench.data.tokenizer import load_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.config import model_config, model_limits
from workbench.models.kinds import is_classifier
from workbench.models.locate import locate_model
from workbench.models.recorded import project_as_trained, starting_model
from workbench.nn import failed_step
from workbench.nn.prompts import text_prompt
from workbench.objectives import learning_from
from workbench.runs.job import Job
from workbench.runs.layout import Run, read_json

_BUILT_IN_NAME = "built-in text"
_DEFAULT_STEPS = 100_000
"""The length that is assumed for a run with neither data nor train.steps."""
_KEYS_THAT_SHAPE_BATCHES = {"data", "train", "objective", "seed"}


@dataclass(frozen=True, kw_only=True)
class Case:
    """A model, with the settings and the data that it would be trained with."""

    project: Project
    name: str
    """What the report and messages call the model."""
    model: str
    """A folder or a Hugging Face name."""
    dataset: Dataset | None
    """None with the built-in text, and in the replay of a run whose tokens have left the cache."""
    data_name: str
    """What the report calls the examples."""
    step_count: int
    """The length of the run, which limits how far fp16's loss scale can climb."""
    uses_built_in_text: bool = False
    notes: list[Finding] = field(default_factory=list)
    """Notes for the report, on where the model or the data is not the one that the user may expect."""

    @classmethod
    def of_dataset(cls, project: Project, model: str, dataset: Dataset) -> "Case":
        """Make the case of a model and its tokenized training data."""
        return cls(
            project=project,
            name=project.settings.model,
            model=model,
            dataset=dataset,
            data_name=", ".join(store.name for store in dataset.stores),
            step_count=dataset.steps,
        )

    def steps(self) -> Iterator[list[Example]]:
        """Yield each step's examples in training's order. The built-in text makes a single step."""
        if self.dataset is None:
            yield _built_in_examples(self.project, self.model)
            return
        for step in range(1, self.dataset.steps + 1):
            yield [self.dataset.train[index] for index in self.dataset.batch(step)]


def _built_in_examples(project: Project, model: str) -> list[Example]:
    """Tokenize texts.json with every token in the loss mask. Neighbours form pairs, if pairs are needed."""
    tokenizer = load_tokenizer(project, model)
    max_tokens, _ = model_limits(project, model)
    texts = json.loads(resources.files("workbench.doctor").joinpath("texts.json").read_bytes())
    examples = []
    for line, text in enumerate(texts, 1):
        ids = np.array(text_prompt(tokenizer, text)[:max_tokens])
        examples.append(Example(ids, ids, _BUILT_IN_NAME, line, is_good=line % 2 == 1))
    if project.settings.spec.data_kind != "pairs":
        return examples
    pairs = zip(examples[::2], examples[1::2], strict=True)
    return [replace(chosen, rejected=rejected) for chosen, rejected in pairs]


def of_project(project: Project, has_data: bool, progress: Progress, model: str | None = None) -> Case:
    """Make the case of a project, on its data or else on the built-in text. `model` replaces its model."""
    model = model or locate_model(project)
    if has_data:
        return Case.of_dataset(project, model, prepare(project, model, progress))
    if is_classifier(project, model):
        project = project.changed({"objective": learning_from("pairs", "score")[0].name})
    message = (
        f"none was given, so the verdicts are for {_BUILT_IN_NAME}. Yours may overflow where this does not"
    )
    return Case(
        project=project,
        name=project.settings.model,
        model=model,
        dataset=None,
        data_name=_BUILT_IN_NAME,
        step_count=project.settings.train.steps or _DEFAULT_STEPS,
        uses_built_in_text=True,
        notes=[Finding("note", "data", message, "Add --data FILE.")],
    )


def project_of(run: Run, overrides: Sequence[Override]) -> tuple[Project, Job]:
    """Return the project of the run's last attempt, with `overrides` applied, and that attempt's job."""
    run.created()  # it refuses a folder of a newer format
    attempts = run.attempts()
    if not attempts:
        raise WorkbenchError("has no attempts", where=run.path, fix="Restore it from a copy.")
    job = Job.read(attempts[-1])
    return project_as_trained(run, job, run.model.is_dir(), overrides), job


def has_replay(run: Run) -> bool:
    """Whether the run has kept a step that failed, and has not been resumed since."""
    record = run.replay / failed_step.FILE_NAME
    attempts = run.attempts()
    if not record.is_file() or not attempts:
        return False
    return read_json(record, lambda step: step["attempt"] == attempts[-1].number)


def _model_of(run: Run, project: Project, job: Job) -> tuple[str, list[Finding]]:
    """Return the run's finished model or, with a note that says so, the one that it started from."""
    if run.model.is_dir():
        return str(run.model), []
    where = f"run {run.name}"
    consequence = "so these are the weights that it started from"
    if not job.is_external:
        return starting_model(project, job), [Finding("note", where, f"has not finished, {consequence}")]
    model = os.path.abspath(job.model) if os.path.isdir(job.model) else job.model
    fix = "Give the folder of one of its checkpoints as MODEL."
    try:
        model_config(project, model)
    except WorkbenchError:
        message = f"was written by another trainer, and its model, {job.model}, cannot be found"
        raise WorkbenchError(message, where=where, fix=fix) from None
    return model, [Finding("note", where, f"was written by another trainer, {consequence}", fix)]


def of_run(run: Run, overrides: Sequence[Override], progress: Progress) -> Case:
    """Make the case of a run's model, with the settings and the data that it was trained with."""
    project, job = project_of(run, overrides)
    model, notes = _model_of(run, project, job)
    overridden = {override.key[0] for override in overrides}
    dataset = None if overridden & _KEYS_THAT_SHAPE_BATCHES else cached_dataset(project, job.data)
    if dataset:
        case = Case.of_dataset(project, model, dataset)
    else:
        case = of_project(project, bool(job.data) or "data" in overridden, progress, model)
    return replace(case, name=f"run:{run.name}", notes=[*notes, *case.notes])
