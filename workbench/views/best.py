"""Puts a run's best step into words, and sets it against the last step and the baseline."""

from workbench.runs.best import best_weights
from workbench.runs.evaluations import BASELINE_STEP, merit
from workbench.runs.reader import RunReader
from workbench.views.text import number


def score_keys(reader: RunReader) -> list[str]:
    """List the recorded names of the scores that `eval.metrics` gave, such as `eval_exact`."""
    # Imported here, since the settings' schema is slow to import and `wb runs list` does without it.
    from workbench.config.scorer_settings import RESERVED_NAMES

    if reader.is_external:
        return []
    keys = dict.fromkeys(key for values in reader.evaluations.values() for key in values)
    return [key for key in keys if key.removeprefix("eval_") not in (*RESERVED_NAMES, "reward_truncated")]


def _has_rivals(reader: RunReader) -> bool:
    return len(reader.evaluations.keys() - {BASELINE_STEP}) > 1


def proven_best_step(reader: RunReader) -> int | None:
    """Return the best step, if it deserves the label with no explanation beside it.

    It does not if it is the only step that was evaluated, or if the model was as good before it trained.
    """
    best = reader.best
    return best["step"] if best and _has_rivals(reader) and not reader.baseline_is_best else None


def best_lines(reader: RunReader) -> list[str]:
    """Name the best step, and say if the last step or the untrained model compares badly or well with it."""
    best, key = reader.best, reader.best_key
    if best is None:
        return []
    lines = [f"step {best['step']}, with {key.replace('_', ' ', 1)} {number(best[key])}"]
    if not _has_rivals(reader):
        lines[0] += "; no other step was evaluated"
    last_step = max(reader.evaluations)
    last = reader.evaluations[last_step]
    which = "the last step" if last_step == reader.step else f"the last evaluated step, {last_step},"
    if merit(last, key) < merit(best, key):
        line = f"{which} is not the best: it has {number(last.get(key))}"
        if best_weights(reader):
            line += ". Add `--step best` to wb eval, chat or export"
        elif not reader.is_external:
            line += ". The best step's weights were not kept"
        lines.append(line)
    elif last["eval_loss"] > best["eval_loss"]:
        lines.append(f"{which} has the same score, but a higher loss")
    elif last_step != best["step"]:
        lines.append(f"{which} is as good; of equal steps, the earliest counts as the best")
    if reader.baseline and reader.baseline_is_best:
        lines.append(f"no step beat the baseline, which has {number(reader.baseline[key])}")
    return lines


def early_end(reader: RunReader) -> str:
    """Say why a run finished before its last step, or return an empty text if it did not."""
    patience = reader.job.settings.get("eval", {}).get("patience") if not reader.is_external else None
    if patience and reader.status == "finished" and reader.step < reader.job.steps:
        metric = reader.best_key.removeprefix("eval_")
        return f"finished early with no better {metric} (eval.patience: {patience})"
    return ""
