"""Checks whether a fine-tune has survived its export, and if not, finds a format in which it does.

The base, the trained model and the export are run one after another, so only one is ever in memory.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import available_memory, detect
from workbench.inference.checked_rows import CheckedRows, Say, not_measured
from workbench.inference.evaluation import ACCURACY
from workbench.inference.loading import explaining
from workbench.inference.recorded_rows import recorded_rows, step_of
from workbench.inference.stored_model import StoredModel
from workbench.inference.survival import MARGIN, Engine, Survival, flips_of, measures_of
from workbench.models.config import model_limits
from workbench.runs.evaluations import BASELINE_STEP
from workbench.runs.layout import list_runs
from workbench.runs.reader import RunReader
from workbench.scoring.rows import ScoredRow


@dataclass(frozen=True)
class Formats:
    """The export's number format, and the more exact ones that could be used instead."""

    flag: str
    """The flag that chooses one."""
    own: str
    more_exact: list[str]
    """The smallest first."""
    read_trial: Callable[[str, Path], list[ScoredRow]]
    """Exports the model again in one of those, into an empty folder, and runs that on the rows."""


def require_memory(parameters: int, dtype: str) -> None:
    """Raise if a model would not fit. The system would kill the process, and the export with it."""
    needed = parameters * DTYPES[dtype].bytes
    if needed > available_memory():
        raise WorkbenchError(f"the model in {dtype} needs {needed / 1e9:.1f} GB of memory")


def run_on_the_gpus(source: StoredModel) -> str | None:
    """Name a live run, if there are GPUs. Memory that the check took from them could end that run."""
    if not detect().gpus:
        return None
    for run in filter(None, [source.run, *list_runs(source.project.runs)]):
        with suppress(WorkbenchError, OSError):  # another run's folder may be damaged
            if RunReader(run).is_live:
                return run.name
    return None


def _as_trained(rows: CheckedRows, model: StoredModel, parameters: int) -> list[ScoredRow]:
    """Run a model in the dtype of training."""
    job = rows.record.source.job
    assert job
    require_memory(parameters, job.plan["dtype"])
    return rows.read(model, job.plan["dtype"])


def _run_base(rows: CheckedRows, parameters: int) -> list[ScoredRow]:
    source, name = rows.record.source, rows.record.base
    if name is None:
        raise WorkbenchError("it is gone")
    base = StoredModel("its base", source.project.changed({"data.add_tokens": []}), name)
    if source.is_classifier and not base.is_classifier:  # a new head prefers either side alike
        chance = {MARGIN: 0.0, ACCURACY: 0.5}
        return [ScoredRow(file=example.file, line=example.line, scores=chance) for example in rows.examples]
    _, vocabulary_size = model_limits(base.project, name)
    if vocabulary_size and any(example.input_ids.max() >= vocabulary_size for example in rows.examples):
        raise WorkbenchError("it lacks the tokens that training added")
    return _as_trained(rows, base, parameters)


def _base_rows(rows: CheckedRows, parameters: int, say: Say) -> list[ScoredRow] | None:
    say("Running the base on the held-out rows")
    try:
        with explaining("run it", "its base"):
            return recorded_rows(rows, BASELINE_STEP) or _run_base(rows, parameters)
    except WorkbenchError as error:
        source = rows.record.source
        source.findings.append(not_measured(source, f"its base cannot be run: {error.message}"))
        return None


def _lost_gain(survival: Survival, formats: Formats, untried: list[str], where: str) -> Finding:
    losses = []
    for measure in survival.lost:
        if measure.kept is None:
            losses.append(f"has a {measure.metric} that is not finite")
        elif measure.kept < 0.005:
            losses.append(f"keeps none of the gain in {measure.metric}")
        else:
            losses.append(f"keeps only {measure.kept:.0%} of the gain in {measure.metric}")
    if survival.kept_by:
        fix = f"Export with {formats.flag} {survival.kept_by}, which keeps it on the same rows."
    elif untried:
        fix = f"A more exact format may keep it, but these could not be tried: {'; '.join(untried)}."
    else:
        fix = "No format keeps it, so rounding is not the cause. `wb eval RUN` measures the run again."
    message = f"in {formats.own}, the export {' and '.join(losses)}"
    return Finding("warning", where, message, fix, code="lost_gain")


def check_survival(
    rows: CheckedRows,
    engine: Engine,
    read_export: Callable[[], list[ScoredRow]],
    formats: Formats,
    parameters: int,
    scratch: Path,
    say: Say,
) -> Survival | None:
    """Set the export against the run and its base. A lost gain adds a warning to the source's findings.

    If a model cannot be run, return None with a warning: the export itself may be sound.
    """
    source = rows.record.source
    if live := run_on_the_gpus(source):
        fix = "Export it again once that has ended, or with CUDA_VISIBLE_DEVICES= to measure it on the CPU."
        source.findings.append(not_measured(source, f"the run {live} may need the GPUs' memory", fix))
        return None
    try:
        with explaining("score the rows", "the check"):
            say("Running the export on the held-out rows")
            exported = read_export()
            say("Running the trained model on the held-out rows")
            trained = recorded_rows(rows, step_of(source)) or _as_trained(rows, source, parameters)
    except WorkbenchError as error:
        source.findings.append(replace(not_measured(source, error), level="warning"))
        return None
    base = _base_rows(rows, parameters, say)
    measures, flips = measures_of(base, trained, exported), flips_of(trained, exported)
    survival = Survival(engine, len(rows.examples), len(rows.data.examples), measures, flips)
    if not survival.lost:
        return survival

    untried = []
    for candidate in formats.more_exact:
        say(f"The gain is lost in {formats.own}. Trying {candidate}")
        folder = scratch / f"trial-{candidate}"
        folder.mkdir()
        try:
            with explaining("try it", candidate):
                trial = formats.read_trial(candidate, folder)
        except WorkbenchError as error:
            untried.append(f"{candidate} ({error.message})")
            continue
        finally:
            shutil.rmtree(folder)
        if not any(measure.is_lost for measure in measures_of(base, trained, trial)):
            survival = replace(survival, kept_by=candidate)
            break
    source.findings.append(_lost_gain(survival, formats, untried, source.name))
    return survival
