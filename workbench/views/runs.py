"""Describe runs in text: a line for each step, and the report of one run."""

import time
from collections.abc import Iterable
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from workbench.runs.evaluations import BASELINE_STEP
from workbench.runs.job import PlanRecord
from workbench.runs.reader import RunReader
from workbench.runs.removal import was_pruned
from workbench.views.best import best_lines, early_end, proven_best_step, score_keys
from workbench.views.palette import TERMINAL
from workbench.views.text import compact, counted, duration, literal, number

_REPORTED_METRICS = ("reward", "eval_reward", "kl", "loss", "eval_loss", "accuracy", "eval_accuracy")
_MIN_LABEL_WIDTH = 14
_STEP_LINE_FORMATS = {
    "loss": "loss {:z.4f}",
    "accuracy": "accuracy {:.2f}",
    "reward": "reward {:z.4f}",
    "kl": "kl {:z.4f}",
    "lr": "lr {:.2e}",
}


def _status(reader: RunReader) -> Text:
    return literal(reader.status, f"bold {TERMINAL.of_status(reader.status)}")


def plan_summary(plan: PlanRecord) -> str:
    """Describe a job's plan, as in `bf16 · ZeRO-2 · 4 GPUs`. Another trainer's plan may lack any part."""
    parts = []
    if dtype := plan.get("dtype"):
        parts.append(f"{dtype} (emulated)" if plan.get("emulated") else dtype)
    if plan.get("zero_stage") is not None:
        parts.append(f"ZeRO-{plan['zero_stage']}")
    parts.append(counted(plan.get("world_size", 1), "GPU" if plan.get("device") == "cuda" else "CPU rank"))
    return " · ".join(parts)


def model_of(reader: RunReader) -> str:
    """Return the run's model as the user named it."""
    return str(reader.job.settings.get("model") or reader.job.model)


def _total_steps(reader: RunReader) -> str:
    return str(reader.job.steps or "?")  # another trainer may not know


def steps_of(reader: RunReader) -> str:
    """Write how far the run has come, as in `30/100`."""
    return f"{reader.step}/{_total_steps(reader)}"


def started(reader: RunReader) -> str:
    """Write when the run was made, in local time."""
    return time.strftime("%b %d %H:%M", time.localtime(reader.created))


def step_line(reader: RunReader, entry: dict[str, Any]) -> str:
    """Write one entry of `reader.metrics` as a line of a plain log."""
    step = str(entry["step"]).rjust(len(_total_steps(reader)))
    parts = [f"step {step}/{_total_steps(reader)}"]
    parts += [form.format(entry[name]) for name, form in _STEP_LINE_FORMATS.items() if name in entry]
    if "grad_norm" in entry:
        parts.append(f"grad {number(entry['grad_norm'], 3):<5}")
    if "tokens" in entry and entry.get("seconds"):
        parts.append(f"{compact(entry['tokens'] / entry['seconds'])} tok/s")
    if "loss_scale" in entry:
        parts.append(f"scale {entry['loss_scale']:g}")
    if entry.get("skipped"):
        parts.append("skipped")
    elif seconds_left := reader.seconds_left:
        parts.append(f"{duration(seconds_left)} left")
    return "  ".join(parts)


def _what_was_done(request: dict[str, Any]) -> str:
    if request["action"] == "set-lr":
        return f"lr set to {number(request.get('value'))}"
    return {"save": "saved", "eval": "evaluated", "stop": "stopped"}.get(request["action"], request["action"])


def request_done(reader: RunReader, request: dict[str, Any]) -> str:
    """Describe one of `reader.requests`, as in `evaluated at step 40, loss 1.2`."""
    text = f"{_what_was_done(request)} at step {request['step']:,}"
    if request["action"] == "eval":
        loss = reader.entry_at(request["step"]).get("eval_loss")
        if loss is not None:
            text += f", loss {number(loss)}"
    return text


def step_events(reader: RunReader, entry: dict[str, Any]) -> list[str]:
    """List what happened at an entry's step besides training, such as `skipped` or `saved`."""
    step = entry["step"]
    events = []
    if entry.get("skipped"):
        events.append("skipped")
    if any(save["step"] == step for save in reader.saves):
        events.append("saved")
    events += [_what_was_done(request) for request in reader.requests if request["step"] == step]
    if step > 0 and any(job.start_step == step for job in reader.jobs.values()):
        events.append("resumed")
    return list(dict.fromkeys(events))  # a requested save is among both the saves and the requests


def _first_and_last(reader: RunReader, name: str) -> str:
    entries = [entry for entry in reader.metrics if name in entry]
    values = [f"{number(entry[name])} at step {entry['step']}" for entry in entries[:1] + entries[1:][-1:]]
    if name in (reader.baseline or {}) and not reader.is_external:  # another trainer's is among the entries
        values = [f"{number(reader.evaluations[BASELINE_STEP][name])} before step 1", *values[-1:]]
    return " → ".join(values)


def _sum_over_steps(reader: RunReader, name: str) -> float:
    total = 0.0
    previous_step = min(job.start_step for job in reader.jobs.values())
    for entry in reader.metrics:
        if name in entry:
            # Where another trainer logs only some steps, an entry has the mean over those since the last.
            steps = max(entry["step"] - previous_step, 1) if reader.is_external else 1
            total += entry[name] * steps
            previous_step = entry["step"]
    return total


def _speed(reader: RunReader) -> str:
    tokens = _sum_over_steps(reader, "tokens")
    seconds = _sum_over_steps(reader, "seconds")
    if not (tokens and seconds):
        return ""
    return f"{compact(tokens / seconds)} tokens/s; {compact(tokens)} tokens in {duration(seconds)}"


def _checkpoints(reader: RunReader) -> str:
    if was_pruned(reader.run):
        kept = ", ".join(path.name for path in reader.run.kept_weights().values())
        return f"pruned, but for the weights of {kept}" if kept else "pruned"
    best_step = proven_best_step(reader)
    return ", ".join(
        f"{path.name} (best)" if step == best_step else path.name
        for step, path in reader.run.checkpoints().items()
    )


def _facts(reader: RunReader) -> dict[str, str]:
    """Return the labelled lines of a run's report. One that does not apply is empty."""
    facts = {
        "model": f"{model_of(reader)} ({reader.objective})",
        "setup": plan_summary(reader.job.plan),
        "steps": f"{reader.step} of {_total_steps(reader)}",
    }
    if reader.skipped:
        facts["steps"] += f", {reader.skipped} skipped"
    if why := early_end(reader):
        facts["steps"] += f", {why}"
    for name in (*_REPORTED_METRICS, *score_keys(reader)):
        facts[name.replace("_", " ", 1)] = _first_and_last(reader, name)
    if cut := reader.last("eval_cut"):
        facts["cut short"] = (
            f"{cut:.1%} of the held-out completions hit the token limit (eval.max_new_tokens)"
        )
    by_source = reader.last("eval_loss_by_source") or {}
    facts["by source"] = ", ".join(f"{source} {number(loss)}" for source, loss in by_source.items())
    facts["best"] = "\n".join(best_lines(reader))
    facts["speed"] = _speed(reader)
    facts["requests"] = "; ".join(request_done(reader, request) for request in reader.requests)
    facts["checkpoints"] = _checkpoints(reader)
    if reader.run.model.is_dir():
        facts["result"] = str(reader.run.model)
    else:
        facts["folder"] = str(reader.run.path)
    return facts


def report(reader: RunReader) -> RenderableType:
    """Make the report that `wb runs show` prints, and `wb train` when its run ends."""
    from workbench.views.run_report import RunReport  # numpy would double the time that `runs list` takes

    lines = [Text.assemble(literal(reader.run.name, "bold"), " ", _status(reader))]
    facts = {label: fact for label, fact in _facts(reader).items() if fact}
    width = max(_MIN_LABEL_WIDTH, *(len(label) + 1 for label in facts))
    for label, fact in facts.items():
        # Only the best step takes several lines. Any other line break is in a user's text.
        for index, line in enumerate(fact.split("\n") if label == "best" else [fact]):
            lines.append(Text.assemble(literal(f"  {'' if index else label:<{width}}", "dim"), literal(line)))
    return RunReport(lines, reader)


def lead_headings(readers: Iterable[RunReader]) -> tuple[str, str]:
    """Return the headings for the columns of these runs' lead metrics, in training and in evaluation."""
    leads = sorted({reader.lead_metric for reader in readers})
    if len(leads) == 1:
        return leads[0], f"eval {leads[0]}"
    return "/".join(leads), "eval"  # "eval loss/reward" would crowd a narrow terminal
