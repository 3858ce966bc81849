"""A launch's checks that concern evaluation: of the `eval` section, and of the runs that it builds on."""

from contextlib import suppress
from pathlib import Path

from workbench.config.project import Project
from workbench.data.dataset import Dataset, Example, with_references
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding
from workbench.runs.best import best_weights
from workbench.runs.evaluations import merit
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.scoring.checks import check_scorers, reference_warnings, require_references
from workbench.scoring.rows import LOSS


def _refuse_metrics(project: Project, why: str) -> WorkbenchError:
    key = f"stages.{project.stage}.eval.metrics" if project.stage else "eval.metrics"
    return WorkbenchError(why, where=project.where("eval.metrics"), fix=f"Set {key} to [].")


def check_eval_settings(project: Project) -> None:
    """Refuse metrics that cannot be scored, a `best_by` that is none of them, and an idle `patience`."""
    settings, section = project.settings, project.settings.eval
    if section.metrics and settings.spec.head == "score":
        raise _refuse_metrics(project, "a reward model writes no completions to score")
    if section.metrics and settings.spec.data_kind == "text":
        raise _refuse_metrics(project, "plain text has no prompts to complete")
    check_scorers(project, section.metrics, project.where("eval.metrics"))

    choices = [LOSS, *section.score_names]
    if section.best_by not in choices:
        fix = f"Add it to eval.metrics, or choose from: {', '.join(choices)}."
        if meant := nearest(section.best_by.removeprefix("eval_"), choices):
            fix = f"Did you mean {meant}? {fix}"
        message = f"{section.best_by} is neither loss nor a score of eval.metrics"
        raise WorkbenchError(message, where=project.where("eval.best_by"), fix=fix)
    if section.patience and settings.train.eval_every == 0:
        raise WorkbenchError(
            "it counts evaluations, and with train.eval_every at 0 only the last step has one",
            where=project.where("eval.patience"),
            fix="Set train.eval_every to auto or to a number of steps, or eval.patience to 0.",
        )


def _held_out_cases(dataset: Dataset) -> list[Example]:
    return [case for examples in dataset.eval.values() for case in with_references(examples)]


def check_eval_data(project: Project, dataset: Dataset) -> None:
    """Refuse metrics or patience with no held-out rows, and metrics on rows that they cannot score."""
    section = project.settings.eval
    for key, is_set in [("eval.metrics", section.metrics), ("eval.patience", section.patience)]:
        if is_set and not dataset.eval:
            fix = f"Name a file in data.eval, or raise data.eval_fraction, or remove {key}."
            raise WorkbenchError("there are no held-out rows to evaluate", where=project.where(key), fix=fix)
    if not section.metrics:
        return
    for name, examples in dataset.eval.items():
        if any(store.kind == "text" for store, _ in examples.parts):
            raise WorkbenchError(
                f"{name} is plain text, which has no prompts to complete",
                where=project.where("eval.metrics"),
                fix="Name a file of prompts or conversations in data.eval, or remove eval.metrics.",
            )
    if not (cases := _held_out_cases(dataset)):
        raise WorkbenchError(
            "every held-out completion is labelled bad, so none is a reference to score against",
            where=project.where("eval.metrics"),
            fix="Hold out some good ones, or remove eval.metrics.",
        )
    require_references(section.metrics, cases)


def eval_remarks(project: Project, dataset: Dataset) -> list[Finding]:
    """List what will make the scores differ from what the user may expect."""
    metrics = project.settings.eval.metrics
    if not metrics:
        return []
    findings = reference_warnings(metrics, _held_out_cases(dataset))
    if any(entry.weight != 1 for entry in metrics):
        message = "a weight has no effect here: each score is reported by itself"
        findings.append(Finding.at("note", project.where("eval.metrics"), message))
    return findings


def better_step_notes(project: Project, models: dict[str, str]) -> list[Finding]:
    """Say where a setting names a run's final model, though the run has kept a better step.

    `models` maps each setting that names a model to its located folder.
    """
    notes = []
    for key, located in models.items():
        run = Run(Path(located).parent)
        if Path(located) != run.model or not run.marker.is_file():
            continue
        with suppress(WorkbenchError):  # its model serves even if its records are damaged
            reader = RunReader(run)
            best, metric = reader.best, reader.best_key
            if not best or not best_weights(reader):
                continue
            if merit(reader.evaluations[max(reader.evaluations)], metric) < merit(best, metric):
                message = f"this is the last step of run {run.name}, but step {best['step']} is its best"
                fix = f"To use that, run `wb export {run.name} FOLDER --step best`, and name the folder."
                notes.append(Finding.at("note", project.where(key), message, fix))
    return notes
