"""Runs as lines and tables."""

import time
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from workbench.runs.checkpoints import best
from workbench.runs.reader import RunReader
from workbench.views.palette import TERMINAL
from workbench.views.text import compact, counted, duration, literal, number

_TRENDS = ("reward", "eval_reward", "kl", "loss", "eval_loss", "accuracy", "eval_accuracy")
_STEP_FORMS = {
    "loss": "loss {:z.4f}",
    "accuracy": "accuracy {:.2f}",
    "reward": "reward {:z.4f}",
    "kl": "kl {:z.4f}",
    "lr": "lr {:.2e}",
}


def status(name: str) -> Text:
    return literal(name, f"bold {TERMINAL.of_status(name)}")


def setup(plan: dict[str, Any]) -> str:
    """Another trainer's run may not know all of it."""
    count, stage = plan.get("world_size", 1), plan.get("zero_stage")
    parts = [
        plan.get("dtype") and plan["dtype"] + (" (emulated)" if plan.get("emulated") else ""),
        None if stage is None else f"ZeRO-{stage}",
        counted(count, "GPU" if plan.get("device") == "cuda" else "CPU rank"),
    ]
    return " · ".join(filter(None, parts))


def model_of(reader: RunReader) -> str:
    return str(reader.job.settings.get("model") or reader.job.model)


def steps_of(reader: RunReader) -> str:
    return f"{reader.step}/{reader.job.steps or '?'}"


def step_line(reader: RunReader, entry: dict[str, Any]) -> str:
    parts = [f"step {entry['step']:>{len(str(reader.job.steps))}}/{reader.job.steps or '?'}"]
    parts += [form.format(entry[name]) for name, form in _STEP_FORMS.items() if name in entry]
    if "grad_norm" in entry:
        parts.append(f"grad {number(entry['grad_norm'], 3):<5}")
    if "tokens" in entry and entry.get("seconds"):
        parts.append(f"{compact(entry['tokens'] / entry['seconds'])} tok/s")
    if "loss_scale" in entry:
        parts.append(f"scale {entry['loss_scale']:g}")
    if entry.get("skipped"):
        parts.append("skipped")
    elif left := reader.seconds_left:
        parts.append(f"{duration(left)} left")
    return "  ".join(parts)


def _trend(reader: RunReader, name: str) -> str | None:
    entries = [entry for entry in reader.metrics if name in entry]
    ends = entries[:1] + entries[1:][-1:]
    return " → ".join(f"{number(entry[name])} at step {entry['step']}" for entry in ends) or None


def _total(reader: RunReader, name: str) -> float:
    """Where another trainer logs only some steps, a record has the mean over those since the last."""
    total, last = 0.0, min(job.start_step for job in reader.jobs.values())
    for entry in reader.metrics:
        if name in entry:
            total += entry[name] * (max(entry["step"] - last, 1) if reader.is_external else 1)
            last = entry["step"]
    return total


def _request(record: dict[str, Any]) -> str:
    done = {"save": "saved", "eval": "evaluated", "stop": "stopped"}
    return done.get(record["action"]) or f"lr set to {number(record.get('value'))}"


def request_done(reader: RunReader, record: dict[str, Any]) -> str:
    losses = (entry.get("eval_loss") for entry in reversed(reader.metrics) if entry["step"] == record["step"])
    loss = next(losses, None) if record["action"] == "eval" else None
    return f"{_request(record)} at step {record['step']:,}" + (
        "" if loss is None else f", loss {number(loss)}"
    )


def happenings(reader: RunReader, entry: dict[str, Any]) -> list[str]:
    step = entry["step"]
    facts = {
        "skipped": entry.get("skipped"),
        "saved": any(save["step"] == step for save in reader.saves),
        **{_request(record): True for record in reader.requests if record["step"] == step},
        "resumed": any(job.start_step == step > 0 for job in reader.jobs.values()),
    }
    return [fact for fact, holds in facts.items() if holds]


def report(reader: RunReader) -> RenderableType:
    from workbench.views.run_report import RunReport  # numpy would double the time that `runs list` takes

    job, best_step = reader.job, best(reader.run)
    tokens, seconds = (_total(reader, name) for name in ("tokens", "seconds"))
    by_source = reader.last("eval_loss_by_source") or {}
    rows = {
        "model": f"{model_of(reader)} ({job.settings['objective']})",
        "setup": setup(job.plan),
        "steps": f"{reader.step} of {job.steps or '?'}"
        + (f", {reader.skipped} skipped" if reader.skipped else ""),
        **{name.replace("_", " "): _trend(reader, name) for name in _TRENDS},
        "by source": ", ".join(f"{name} {number(loss)}" for name, loss in by_source.items()),
        "speed": seconds
        and tokens
        and f"{compact(tokens / seconds)} tokens/s; {compact(tokens)} tokens in {duration(seconds)}",
        "by hand": "; ".join(request_done(reader, record) for record in reader.requests),
        "checkpoints": ", ".join(
            path.name + (" (best)" if step == best_step else "")
            for step, path in reader.run.checkpoints().items()
        ),
        "result" if reader.run.model.is_dir() else "folder": (
            reader.run.model if reader.run.model.is_dir() else reader.run.path
        ),
    }
    lines = [Text.assemble((f"  {name:<14}", "dim"), literal(value)) for name, value in rows.items() if value]
    heading = Text.assemble(literal(reader.run.name, "bold"), " ", status(reader.status))
    return RunReport([heading, *lines], reader)


def listing(readers: Sequence[RunReader], width: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("name", overflow="fold")
    table.add_column("status", no_wrap=True)
    leads = ["reward" if any("reward" in x for x in reader.metrics[:2]) else "loss" for reader in readers]
    for heading in ("step", "/".join(sorted(set(leads))), "eval", "dtype", "started"):
        table.add_column(heading, justify="right", no_wrap=True)
    if show_model := width >= 110:
        table.add_column("model", overflow="fold")
    for reader, lead in zip(readers, leads, strict=True):
        cells = [
            steps_of(reader),
            number(reader.last(lead)),
            number(reader.last(f"eval_{lead}")),
            reader.job.plan.get("dtype") or "-",
            time.strftime("%b %d %H:%M", time.localtime(reader.created)),
            *([model_of(reader)] if show_model else []),
        ]
        table.add_row(literal(reader.run.name, "bold"), status(reader.status), *map(literal, cells))
    return table
