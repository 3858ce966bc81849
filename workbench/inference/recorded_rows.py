"""Takes what a run's own evaluations found for the checked rows, so that no model is run a second time."""

from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.inference.checked_rows import CheckedRows, Readings
from workbench.inference.checkpoints import holds_weights_of
from workbench.inference.stored_model import StoredModel
from workbench.nn.batches import count_labels
from workbench.nn.predictions import Prediction
from workbench.runs.evaluations import read_evaluations
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.scoring.rows import ScoredRow, read_rows


def step_of(source: StoredModel) -> int | None:
    """Return the step at which the run had these very weights, or None if it never had, or may not have."""
    run = source.run
    assert run
    folder = (source.checkpoint or Path(source.model)).resolve()
    reader = RunReader(run)
    folders = {reader.step: run.model}.items(), run.checkpoints().items(), run.kept_weights().items()
    step = next((step for items in folders for step, path in items if path.resolve() == folder), None)
    outcome = run.attempts()[-1].outcome
    if step is not None and outcome.exists() and not source.checkpoint:  # a checkpoint has checksums
        ended = outcome.stat().st_mtime
        was_written_since = any(file.stat().st_mtime > ended for file in folder.iterdir())
        # Copying a run to another machine writes every file again, and changes none.
        if was_written_since and not holds_weights_of(folder, run.checkpoint(step)):
            return None
    return step


def _was_always_evaluated_alike(run: Run, rows: CheckedRows) -> bool:
    """Whether every attempt had these rows and this limit on a completion's length."""
    job = rows.record.source.job
    assert job
    return all(
        earlier.data.get("fingerprint") == job.data["fingerprint"]
        and earlier.model == job.model
        and (not rows.generates or earlier.settings["eval"].get("max_new_tokens") == rows.max_new_tokens)
        for earlier in map(Job.read, run.attempts())
    )


def recorded_rows(rows: CheckedRows, step: int | None) -> list[ScoredRow] | None:
    """Return the rows as the run evaluated them at `step`, or None if that cannot stand for running them.

    The completions are scored again, since a scorer may have been edited.
    """
    run, spec = rows.record.source.run, rows.record.source.spec
    assert run and spec
    # Such a run records its objective's loss, which is not the next token's.
    if spec.samples or spec.loss_unit != "token" or spec.roles:
        return None
    if rows.needs_ids:
        return None
    if step is None or step not in read_evaluations(run) or not _was_always_evaluated_alike(run, rows):
        return None
    try:
        recorded = read_rows(run.evaluation(step))
    except (OSError, WorkbenchError):
        return None
    if len(recorded) != len(rows.data.examples):
        return None
    totals, predictions = [], []
    for index, example in zip(rows.indices, rows.examples, strict=True):
        row = recorded[index]
        is_same = (row.file, row.line, row.tokens) == (example.file, example.line, count_labels([example]))
        if not is_same or row.loss is None or (rows.generates and row.completion is None):
            return None
        totals.append([-row.loss * row.tokens])
        predictions.append(Prediction(row.completion or "", row.cut, is_finite=True))
    return rows.scored(Readings(totals, predictions))
