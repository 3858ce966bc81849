"""A run as its folder describes it, kept up to date by polling."""

from typing import Any

from workbench.errors import WorkbenchError
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.lines import Tail, last_lines, parse
from workbench.runs.liveness import live_pids
from workbench.runs.outcome import Outcome

LIVE = ("starting", "running", "stalled")
SPEED_WINDOW = 20

_LOST = Outcome(
    "lost", "its processes ended without a word", "The machine may have restarted or run out of memory."
)


class RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.created = run.created()
        attempts = run.attempts()
        if not attempts:
            raise WorkbenchError("the run was never launched", where=run.path, fix="Delete the folder.")
        self.attempt = attempts[-1]
        self.job = Job.read(self.attempt)
        self.metrics: list[dict[str, Any]] = []
        self.outcome = Outcome("starting")
        self.pids: list[int] = []
        self._records = Tail(self.attempt.records)
        self.poll()

    def poll(self) -> bool:
        """Read what is new. Returns whether there were new records."""
        # Liveness, then outcome, then records: a run that ends in between is seen whole, and never as lost.
        try:
            pids = live_pids(self.attempt)
            outcome = Outcome.read(self.attempt.outcome)
        except FileNotFoundError:
            pids, outcome = None, Outcome("lost", "its folder was deleted or moved")
        lines = self._records.read()
        for line in lines:
            self._add(parse(line))
        self.pids = pids or []
        self.outcome = outcome or (
            _LOST if pids is None else Outcome("running" if self.metrics else "starting")
        )
        return bool(lines)

    def _add(self, record: dict[str, Any]) -> None:
        kind = record.pop("kind", None)
        if kind == "step":
            self.metrics.append(record)
        elif kind == "eval" and self.metrics and record.get("step") == self.step:
            self.metrics[-1].update(record)

    @property
    def status(self) -> str:
        return self.outcome.status

    @property
    def is_live(self) -> bool:
        return self.status in LIVE

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def skipped(self) -> int:
        return sum(entry["skipped"] for entry in self.metrics)

    def last(self, name: str) -> float | None:
        return next((entry[name] for entry in reversed(self.metrics) if name in entry), None)

    @property
    def tokens_per_second(self) -> float | None:
        recent = self.metrics[-SPEED_WINDOW:]
        seconds = sum(entry["seconds"] for entry in recent)
        return sum(entry["tokens"] for entry in recent) / seconds if seconds else None

    @property
    def seconds_left(self) -> float | None:
        # By the clock over the last fifth of the run, so that evaluating and saving are counted.
        recent = self.metrics[-max(SPEED_WINDOW, self.job.steps // 5) :]
        if not recent or not self.is_live:
            return None
        elapsed = recent[-1]["time"] - recent[0]["time"] + recent[0]["seconds"]
        return (self.job.steps - self.step) * elapsed / len(recent)

    def parameters(self) -> tuple[int, list[dict[str, Any]]]:
        """The step of the newest parameter statistics, and a row for each tensor."""
        newest = next(map(parse, last_lines(self.attempt.parameters, 1)), {})
        if "step" not in newest:
            return 0, []
        with self.attempt.parameters.open("rb") as file:
            columns = parse(file.readline()) | newest
        step = columns.pop("step")
        return step, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.run.name,
            "path": str(self.run.path),
            "status": self.status,
            "objective": self.job.settings["objective"],
            "model": self.job.settings["model"],
            "dtype": self.job.plan["dtype"],
            "zero_stage": self.job.plan["zero_stage"],
            "world_size": self.job.plan["world_size"],
            "step": self.step,
            "steps": self.job.steps,
            "skipped_steps": self.skipped,
            "error": self.outcome.explanation,
            "pids": self.pids,
        }

    def report(self) -> dict[str, Any]:
        return self.summary() | {"metrics": self.metrics}
