"""Read a run's status and metrics from its folder, and keep them up to date by polling."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import asdict, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.objectives import OBJECTIVES, ObjectiveSpec
from workbench.runs.evaluations import (
    BASELINE_STEP,
    Evaluations,
    best_key,
    best_step,
    merit,
    up_to,
    values_of,
)
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run
from workbench.runs.lines import Tail, last_lines, parse
from workbench.runs.liveness import NO_HEARTBEAT, heartbeats
from workbench.runs.outcome import Outcome, resume_advice
from workbench.runs.removal import was_pruned
from workbench.runs.self_check import RunCheck
from workbench.runs.sizes import saved_size

LIVE_STATUSES = ("starting", "running", "stalled")
MIN_STEPS_FOR_SPEED = 20
_step_of = itemgetter("step")


class RunReader:
    """A run as its folder describes it, with all of its attempts joined into one history."""

    created: float
    """When the run was made, in seconds since the epoch."""
    jobs: dict[Attempt, Job]
    """Every attempt with its job, oldest first."""
    attempt: Attempt
    """The newest attempt."""
    job: Job
    """The newest attempt's job."""
    metrics: list[dict[str, Any]]
    """An entry for each recorded step, in order. An evaluation's metrics are in the entry of its step."""
    evaluations: Evaluations
    """The `eval_` values of each evaluated step, in order, with the baseline as step 0."""
    requests: list[dict[str, Any]]
    """The records of the requests that the run has served."""
    saves: list[dict[str, Any]]
    """The records of the checkpoints that it has saved, including those that were deleted since."""
    skipped: int
    """The number of steps that were skipped because they were not finite."""
    outcome: Outcome
    """How the newest attempt ended, or else whether it is starting, running or stalled."""
    pids: list[int]
    """The run's workers that are alive on this machine."""
    self_check: RunCheck | None
    """The outcome of the self-check, once there is one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._read_attempts()
        self.poll()

    def _read_attempts(self) -> None:
        """Read the run from its beginning, forgetting what was read before."""
        self.created = self.run.created()
        self._is_deleted = False
        attempts = self.run.attempts()
        if not attempts:
            raise WorkbenchError("has no attempts", where=self.run.path, fix="Restore it from a copy.")
        self.metrics = []
        self.evaluations = {}
        self.requests = []
        self.saves = []
        self.jobs = {}
        self.self_check = RunCheck.read(self.run)
        self._has_recorded_reward = False
        for attempt in attempts:
            self.job = self.jobs[attempt] = Job.read(attempt)
            self.attempt = attempt
            # This attempt repeats whatever earlier ones did after the checkpoint that it starts from.
            for records in (self.metrics, self.requests, self.saves):
                records[:] = [record for record in records if record["step"] <= self.job.start_step]
            self.evaluations = up_to(self.evaluations, self.job.start_step)
            self.skipped = sum(bool(entry.get("skipped")) for entry in self.metrics)
            self._records = Tail(attempt.records)
            self._read_records()

    def poll(self) -> bool:
        """Read what is new, and return whether any record was added or the run was resumed."""
        was_resumed = self.attempt.path.with_name(str(self.attempt.number + 1)).exists()
        was_replaced = self._is_deleted and self.run.marker.exists()  # another run has taken the name
        if was_resumed or was_replaced:
            self._read_attempts()
        # The order is liveness, outcome, records, which is the reverse of the order in which a run ends.
        # So a run that ends during this call is never taken for lost, and an ended one has all its records.
        outcome = self._read_outcome()
        was_starting = self.step <= self.job.start_step
        has_new_records = self._read_records()
        if was_starting:  # the check is written before the attempt's first step
            self.self_check = RunCheck.read(self.run)
        if outcome:
            self.outcome = outcome
        else:
            self.outcome = Outcome("running" if self.step > self.job.start_step else "starting")
        return has_new_records or was_resumed or was_replaced

    def _read_outcome(self) -> Outcome | None:
        """Update `pids`, and return the run's outcome if it has ended, is lost or has stalled."""
        try:
            beats = heartbeats(self.attempt, self.job.nodes)
        except FileNotFoundError:
            beats = [NO_HEARTBEAT]
            self._is_deleted = not self.run.marker.exists()
        is_alive = beats[0].is_alive
        try:
            outcome = Outcome.read(self.attempt.outcome)
        except FileNotFoundError:  # the folder is being deleted
            outcome = None
        self.pids = [pid for beat in beats for pid in beat.pids]

        if self._is_deleted:
            return Outcome("lost", "its folder was deleted or moved")
        if outcome is None and is_alive:
            stalls = [beat.stall for beat in beats if beat.stall]
            return Outcome("stalled", "\n".join(stalls)) if stalls else None
        outcome = outcome or Outcome("lost", beats[0].why_lost)
        if outcome.status == "lost" and not outcome.fix and not self.is_external:
            return replace(outcome, fix=resume_advice(self.run))
        if outcome.error and was_pruned(self.run):  # the recorded fix assumes that it can be resumed
            return replace(outcome, fix=resume_advice(self.run))
        return outcome

    def _read_records(self) -> bool:
        """Take in the newest attempt's new records, and return whether there were any."""
        has_new_records = False
        for lines in self._records.read():
            self._add(map(parse, lines))
            has_new_records |= bool(lines)
        return has_new_records

    def _add(self, records: Iterable[dict[str, Any]]) -> None:
        # This loop runs once for each step of a run, so what it needs is held in local variables.
        metrics = self.metrics
        last_step = self.step
        is_external = self.is_external
        for record in records:
            kind = record.pop("kind", None)
            step = record.get("step")
            if type(step) is not int:  # a damaged line
                continue
            if is_external and "reward" in record:
                self._has_recorded_reward = True
            if "eval_loss" in record:  # a fork has its inherited evaluations in the records of their steps
                self.evaluations[step] = values_of(record)
            if step == last_step and metrics and kind in ("step", "eval"):
                metrics[-1].update(record)
            # Another trainer may evaluate at a step that it does not log, or before the first.
            elif kind == "step" or (kind == "eval" and is_external and (step > last_step or not metrics)):
                metrics.append(record)
                last_step = step
                if record.setdefault("skipped", False):
                    self.skipped += 1
            elif kind == "request":
                self.requests.append(record)
            elif kind == "checkpoint":
                self.saves.append(record)

    @property
    def objective(self) -> str:
        """The name of the run's objective, or `external` if another trainer recorded the run."""
        return self.job.settings["objective"]

    @property
    def checkpoints_were_deleted(self) -> bool:
        """Whether the run has saved a checkpoint, and has none left."""
        has_saved = self.saves or self.job.start_step or self.status == "finished"
        return bool(has_saved) and not self.run.checkpoints()

    @property
    def is_external(self) -> bool:
        """Whether another trainer recorded the run, through `workbench.integrations`."""
        return self.job.is_external

    @property
    def spec(self) -> ObjectiveSpec | None:
        """The objective's row in the table, or None if it has none, as for another trainer's run."""
        return OBJECTIVES.get(self.objective)

    @property
    def lead_metric(self) -> str:
        """The metric that reports show first. Another trainer's run leads with a reward if it records one."""
        if self.spec:
            return self.spec.lead_metric
        return "reward" if self._has_recorded_reward else "loss"

    @property
    def status(self) -> str:
        """One of `LIVE_STATUSES`, or `finished`, `stopped`, `failed` or `lost`."""
        return self.outcome.status

    @property
    def is_live(self) -> bool:
        """Whether the run has not ended and its supervisor is alive."""
        return self.status in LIVE_STATUSES

    @property
    def step(self) -> int:
        """The newest recorded step, or 0."""
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def baseline(self) -> dict[str, Any] | None:
        """The `eval_` values of the model before step 1, or None if it was not evaluated."""
        return self.evaluations.get(BASELINE_STEP)

    @property
    def best_key(self) -> str:
        """The recorded name of the value that picks the best step, such as `eval_loss` or `eval_exact`."""
        return best_key(self.job.settings)

    @property
    def best(self) -> dict[str, Any] | None:
        """The best trained `step` with its `eval_` values, or None if there is none yet."""
        step = best_step(self.evaluations, self.best_key)
        return None if step is None else {"step": step, **self.evaluations[step]}

    @property
    def baseline_is_best(self) -> bool:
        """Whether the run has a best step, and the model was at least as good before step 1."""
        best, baseline = self.best, self.baseline
        return bool(best and baseline and merit(baseline, self.best_key) >= merit(best, self.best_key))

    def evaluation_files(self) -> dict[int, Path]:
        """Map each evaluated step to the predictions file of its held-out rows, if it has one."""
        files = {step: self.run.evaluation(step) for step in self.evaluations}
        return {step: path for step, path in files.items() if path.is_file()}

    def last(self, name: str) -> Any:
        """Return a metric's newest value, or None if it has none."""
        return next((entry[name] for entry in reversed(self.metrics) if name in entry), None)

    def entry_at(self, step: int) -> dict[str, Any]:
        """Return the entry of `metrics` for a recent step, or an empty one if that step has none."""
        return next((entry for entry in reversed(self.metrics) if entry["step"] == step), {})

    def served(self, request_id: str) -> dict[str, Any] | None:
        """Return the record of the request with this id, once the run has served it."""
        return next((record for record in self.requests if record.get("id") == request_id), None)

    @property
    def seconds_left(self) -> float | None:
        """The time that a running run still needs, at its recent speed. None if that cannot be told."""
        if self.status != "running" or self.job.steps < self.step:
            return None
        # The speed is by the clock over the last fifth of the run, so that evaluating and saving count.
        window = max(MIN_STEPS_FOR_SPEED, self.job.steps // 5)
        since = max(self.step - window, self.job.start_step)
        start = bisect_right(self.metrics, since, key=_step_of)
        # It looks at two entries at each end, since an entry that holds only an evaluation has no times.
        ends = self.metrics[start : start + 2] + self.metrics[max(start, len(self.metrics) - 2) :]
        timed = [entry for entry in ends if "time" in entry and "seconds" in entry]
        if not timed:
            return None
        first = min(timed, key=_step_of)
        last = max(timed, key=_step_of)
        elapsed = last["time"] - first["time"] + first["seconds"]  # `time` is when a step ended
        return (self.job.steps - self.step) * elapsed / (last["step"] - first["step"] + 1)

    def parameters(self) -> tuple[int, list[dict[str, Any]]]:
        """Return the step of the newest parameter statistics, and a dict of them for each tensor."""
        newest = next(map(parse, last_lines(self.attempt.parameters, 1)), {})
        if "step" not in newest:
            return 0, []
        with self.attempt.parameters.open("rb") as file:
            columns = parse(file.readline()) | newest
        if "name" not in columns:  # the first line, which names the tensors, is damaged
            return 0, []
        step = columns.pop("step")
        rows = zip(*columns.values(), strict=True)
        return step, [dict(zip(columns, row, strict=True)) for row in rows]

    def summary(self) -> dict[str, Any]:
        """Describe the run as `wb runs list --json` does."""
        return {
            "name": self.run.name,
            "path": str(self.run.path),
            "status": self.status,
            "objective": self.objective,
            "model": self.job.settings.get("model", self.job.model),
            "revision": self.job.revision,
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
            "packed": self.self_check.packed if self.self_check else None,
            "self_check": asdict(self.self_check)["models"] if self.self_check else None,
            "baseline": self.baseline,
            "best": self.best,
            "pruned": was_pruned(self.run),
            "saved_bytes": saved_size(self.run),
        }

    def report(self) -> dict[str, Any]:
        """Describe the run as `wb runs show --json` does: the summary, and every step's metrics."""
        return self.summary() | {"metrics": self.metrics}
