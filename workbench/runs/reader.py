"""A run as its folder describes it, kept up to date by polling."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Any

from workbench.errors import WorkbenchError
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run
from workbench.runs.lines import Tail, last_lines, parse
from workbench.runs.liveness import NO_HEARTBEAT, heartbeats
from workbench.runs.outcome import Outcome, resume_advice

LIVE = ("starting", "running", "stalled")
SPEED_WINDOW = 20
_step_of = itemgetter("step")


class RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._open()
        self.poll()

    def _open(self) -> None:
        self.created, self._is_gone = self.run.created(), False
        attempts = self.run.attempts()
        if not attempts:
            raise WorkbenchError("has no attempts", where=self.run.path, fix="Restore it from a copy.")
        self.metrics: list[dict[str, Any]] = []
        self.requests: list[dict[str, Any]] = []
        """What the run did when asked, less what a resume from an earlier step undid."""
        self.saves: list[dict[str, Any]] = []
        self.jobs: dict[Attempt, Job] = {}
        for self.attempt in attempts:
            self.job = self.jobs[self.attempt] = Job.read(self.attempt)
            # What an earlier attempt did after the checkpoint that this one starts from is done again.
            for records in (self.metrics, self.requests, self.saves):
                records[:] = [record for record in records if record["step"] <= self.job.start_step]
            self.skipped = sum(bool(entry.get("skipped")) for entry in self.metrics)
            self._records = Tail(self.attempt.records)
            self._read_records()

    def _read_records(self) -> bool:
        changed = False
        for lines in self._records.read():
            self._add(map(parse, lines))
            changed |= bool(lines)
        return changed

    def poll(self) -> bool:
        """Read what is new. Returns whether the metrics changed."""
        resumed = self.attempt.path.with_name(str(self.attempt.number + 1)).exists()
        resumed |= self._is_gone and self.run.marker.exists()  # another run has taken the name
        if resumed:
            self._open()
        # Liveness, then outcome, then records: a run that ends in between is seen whole, and never as lost.
        self._read_state()
        changed = self._read_records() or resumed
        if self.status == "starting" and self.step > self.job.start_step:
            self.outcome = Outcome("running")
        return changed

    def _read_state(self) -> None:
        """Set `pids` and `outcome`. A healthy run is left as `starting`, for `poll` to look at its steps."""
        try:
            beats = heartbeats(self.attempt, self.job.nodes)
        except FileNotFoundError:
            beats = [NO_HEARTBEAT]
            self._is_gone = not self.run.marker.exists()
        is_alive = beats[0].is_alive
        try:
            outcome = Outcome.read(self.attempt.outcome)
        except FileNotFoundError:  # the folder is being deleted
            outcome = None
        self.pids = [pid for beat in beats for pid in beat.pids]
        stalls = [beat.stall for beat in beats if beat.stall]

        if self._is_gone:
            self.outcome = Outcome("lost", "its folder was deleted or moved")
            return
        if outcome:
            self.outcome = outcome
        elif not is_alive:
            self.outcome = Outcome("lost", beats[0].obituary)
        elif stalls:
            self.outcome = Outcome("stalled", "\n".join(stalls))
        else:
            self.outcome = Outcome("starting")
        if self.status == "lost" and not self.outcome.fix and not self.is_external:
            self.outcome = replace(self.outcome, fix=resume_advice(self.run))

    def _add(self, records: Iterable[dict[str, Any]]) -> None:
        metrics, last = self.metrics, self.step
        for record in records:
            kind, step = record.pop("kind", None), record.get("step")
            if type(step) is not int:
                continue
            if step == last and metrics and kind in ("step", "eval"):
                metrics[-1].update(record)
            # Another trainer may evaluate at a step that it does not log, or before the first.
            elif kind == "step" or (kind == "eval" and self.is_external and (step > last or not metrics)):
                metrics.append(record)
                last = step
                if record.setdefault("skipped", False):
                    self.skipped += 1
            elif kind in ("request", "checkpoint"):
                (self.requests if kind == "request" else self.saves).append(record)

    @property
    def is_external(self) -> bool:
        return self.job.settings["objective"] == "external"

    @property
    def status(self) -> str:
        return self.outcome.status

    @property
    def is_live(self) -> bool:
        return self.status in LIVE

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def last(self, name: str) -> Any:
        return next((entry[name] for entry in reversed(self.metrics) if name in entry), None)

    @property
    def seconds_left(self) -> float | None:
        # By the clock over the last fifth of the run, so that evaluating and saving are counted.
        since = max(self.step - max(SPEED_WINDOW, self.job.steps // 5), self.job.start_step)
        start = bisect_right(self.metrics, since, key=_step_of)
        ends = self.metrics[start : start + 2] + self.metrics[max(start, len(self.metrics) - 2) :]
        timed = [entry for entry in ends if "time" in entry and "seconds" in entry]
        if not timed or self.status != "running" or self.job.steps < self.step:
            return None
        first, last = min(timed, key=_step_of), max(timed, key=_step_of)
        elapsed = last["time"] - first["time"] + first["seconds"]
        return (self.job.steps - self.step) * elapsed / (last["step"] - first["step"] + 1)

    def parameters(self) -> tuple[int, list[dict[str, Any]]]:
        """The step of the newest parameter statistics, and a row for each tensor."""
        newest = next(map(parse, last_lines(self.attempt.parameters, 1)), {})
        if "step" not in newest:
            return 0, []
        with self.attempt.parameters.open("rb") as file:
            columns = parse(file.readline()) | newest
        if "name" not in columns:  # the first line, which names the tensors, is damaged
            return 0, []
        step = columns.pop("step")
        return step, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.run.name,
            "path": str(self.run.path),
            "status": self.status,
            "objective": self.job.settings["objective"],
            "model": self.job.settings.get("model", self.job.model),
            "dtype": self.job.plan.get("dtype"),
            "zero_stage": self.job.plan.get("zero_stage"),
            "world_size": self.job.plan.get("world_size", 1),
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
