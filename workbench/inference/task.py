"""What `wb eval` or `wb predict` is asked to do with each model. It is checked before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.data.dataset import with_references
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.examples import EvaluationSet
from workbench.inference.stored_model import StoredModel
from workbench.scoring.checks import check_scorers, reference_warnings, require_columns, require_references
from workbench.scoring.scorers import Scorers, parse_metric


@dataclass(frozen=True)
class Task:
    """The scorers, and how to generate."""

    scorers: Scorers
    generates: bool
    """Whether the prompts are completed."""
    max_new_tokens: int
    batch_size: int | None = None
    """The most prompts at once on one device. None: as suits the device."""
    label: str | None = None
    """A classifier's preferred class."""


def scorers_for(source: StoredModel, metrics: Sequence[str]) -> Scorers:
    """Return the scorers that `--metric` names or, with none, those of the model's `eval.metrics`."""
    project, entries = source.project, source.project.settings.eval.metrics
    where: object = project.where("eval.metrics")
    if metrics:  # the path of a function's file starts from the current folder
        project, entries = replace(project, root=Path.cwd()), [parse_metric(text) for text in metrics]
        where = "--metric"
    check_scorers(project, entries, where)
    return Scorers(project, entries)


def check_references(scorers: Scorers, data: EvaluationSet) -> list[Finding]:
    """Refuse rows without a column or reference that a scorer needs. Warn of unmatchable references."""
    if scorers.functions:
        require_columns(scorers.functions.values(), data.examples)
    if not scorers.needs_reference:
        return []
    cases = with_references(data.examples)
    require_references(scorers.entries, cases)
    return reference_warnings(scorers.entries, cases)


def fit_to_data(task: Task, sources: Sequence[StoredModel], data: EvaluationSet, is_asked: bool) -> Task:
    """Return the task as it can be done with these models and rows, or raise.

    `is_asked` says that the metrics are from `--metric`. Those of the settings are left out if they misfit.
    """
    if data.kind == "prompts" and not task.generates:
        fix = "Give --metric to score what the model writes, or --data a file that has completions."
        raise WorkbenchError("only prompts, with no completions to measure", where=data.name, fix=fix)
    classifier = next((source for source in sources if source.is_classifier), None)
    if classifier:
        problem = f"{classifier.name} scores completions, and writes none"
    elif data.kind == "text":
        problem = f"{data.name} is plain text, which has no prompts to complete"
    else:
        sources[0].findings += check_references(task.scorers, data)
        return task
    if is_asked:
        raise WorkbenchError(problem, where="--metric", fix="Leave it out.")
    if task.scorers.names:
        sources[0].findings.append(Finding("note", "eval.metrics", f"not scored: {problem}"))
    return replace(task, scorers=Scorers(data.project, []), generates=False)
