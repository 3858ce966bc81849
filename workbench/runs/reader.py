"""A run as its folder describes it, kept up to date by polling."""

from typing import Any

from workbench.errors import WorkbenchError
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.lines import Tail, last_lines, parse
from workbench.runs.liveness import heartbeats
from workbench.runs.outcome import Outcome, resume_advice

LIVE = ("starting", "running", "stalled")
SPEED_WINDOW = 20


class RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.created = run.created()
        self._open()
        self.poll()

    def _open(self) -> None:
        attempts = self.run.attempts()
        if not attempts:
            raise WorkbenchError("has no attempts", where=self.run.path, fix="Restore it from a copy.")
        self.metrics: list[dict[str, Any]] = []
        for self.attempt in attempts:
            self.job = Job.read(self.attempt)
            # What an earlier attempt did after the checkpoint that this one starts from is done again.
            self.metrics = [entry for entry in self.metrics if entry["step"] <= self.job.start_step]
            self._records = Tail(self.attempt.records)
            self._read_records()

    def _read_records(self) -> bool:
        lines = self._records.read()
        for line in lines:
            self._add(parse(line))
        return bool(lines)

    def poll(self) -> bool:
        """Read what is new. Returns whether the metrics changed."""
        resumed = self.attempt.path.with_name(str(self.attempt.number + 1)).exists()
        if resumed:
            self._open()
        # Liveness, then outcome, then records: a run that ends in between is seen whole, and never as lost.
        try:
            beats = heartbeats(self.attempt, self.job.nodes)
            alive, outcome = beats[0].is_alive, Outcome.read(self.attempt.outcome)
        except FileNotFoundError:
            beats, alive, outcome = [], False, Outcome("lost", "its folder was deleted or moved")
        changed = self._read_records() or resumed
        self.pids = [pid for beat in beats for pid in beat.pids]
        stalls = [beat.stall for beat in beats if beat.stall]
        if outcome:
            self.outcome = outcome
        elif not alive:
            self.outcome = Outcome("lost", beats[0].obituary, resume_advice(self.run))
        elif stalls:
            self.outcome = Outcome("stalled", "\n".join(stalls))
        else:
            self.outcome = Outcome("running" if self.step > self.job.start_step else "starting")
        return changed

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

    def last(self, name: str) -> Any:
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
        recent = [entry for entry in recent if entry["step"] > self.job.start_step]
        if not recent or self.status != "running":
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
            "settings": self.job.settings,
            "environment": self.job.environment,
            "data_fingerprint": self.job.data.get("fingerprint"),
        }

    def report(self) -> dict[str, Any]:
        return self.summary() | {"metrics": self.metrics}
