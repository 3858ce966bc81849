"""Run folders written by hand, for states that are slow or hard to reach by training."""

from dataclasses import asdict

from workbench.config.schema import Settings
from workbench.ds.plan import Plan
from workbench.runs import lines
from workbench.runs.create import add_attempt, new_run
from workbench.runs.job import Job


def live_run(root, name="a", steps=100, model="tiny"):
    """This process stands in for its supervisor."""
    plan = Plan("cpu", "fp16", True, 1, 2, 8, 1, None)
    job = Job(Settings(model=model).model_dump(), asdict(plan), model, {}, steps, [])
    with new_run(root / "runs", name, "sft") as run:
        return add_attempt(run, 1, job)


def add_steps(attempt, losses, first=1):
    for step, loss in enumerate(losses, first):
        record = {"step": step, "loss": loss, "lr": 1e-4, "grad_norm": loss, "tokens": 100, "seconds": 0.5}
        lines.append(
            attempt.records,
            {"kind": "step", **record, "skipped": loss != loss, "time": step, "loss_scale": 8},
        )
