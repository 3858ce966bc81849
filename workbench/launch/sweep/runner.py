"""Train a sweep's trials from rung to rung, and decide which of them go on.

Each launch is an ordinary attempt with a stop step, under a supervisor of its own. If this process dies, the
live trials train on to their stops, and the same command takes over from there.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.files import remove
from workbench.launch.cluster import Cluster
from workbench.launch.create import create_attempt
from workbench.launch.decide import LaunchSpec
from workbench.launch.prepare import prepare_launch
from workbench.launch.process.spawn import start_supervisor
from workbench.launch.sweep import results
from workbench.launch.sweep.check import CheckedSweep, errors_of_trial, inputs_digest
from workbench.launch.sweep.gpus import allot
from workbench.launch.sweep.grid import describe_values
from workbench.launch.sweep.state import DIVERGED, FAILED, OUTSCORED, SweepTrial
from workbench.runs.checkpoints import prune
from workbench.runs.layout import Attempt
from workbench.runs.outcome import DISK_ADVICE
from workbench.runs.reader import RunReader
from workbench.runs.sweeps import TrialRecord

POLL_SECONDS = 0.2
REPORT_SECONDS = 30
"""How often the live trials' steps are reported."""
MAX_LAUNCHES = 2
"""How often one command launches a trial in one rung. A trial that is killed gets a second chance."""


def _is_asked_to_stop(reader: RunReader) -> bool:
    return reader.attempt.request("stop").exists() or reader.attempt.request("kill").exists()


class SweepRunner:
    """Takes a checked sweep to its end, or as far as it can."""

    def __init__(self, checked: CheckedSweep, gpus: Sequence[str], say: Callable[[str], None]) -> None:
        """`gpus` are those that the trials share, and `say` is given a line for each thing that happens."""
        self.checked = checked
        self.sweep = checked.sweep
        self.gpus = gpus
        self.say = say
        self._is_stopping = False
        self._is_killing = False
        self._error: WorkbenchError | None = None
        self._warned = {finding.message for finding in checked.findings}
        self._earlier_stops: set[Attempt] = set()
        """The live attempts that an earlier command asked to stop, which says nothing about this one."""

    def stop(self, at_once: bool = False) -> None:
        """Start no more trials, and have the live ones save and stop. A signal handler may call this."""
        self._is_stopping = True
        self._is_killing |= at_once

    def run(self) -> None:
        """Train until `sweep.best` is set or the sweep is stopped. Raise an error if it cannot go on."""
        sweep = self.sweep
        sweep.write()
        self._label_runs()
        while sweep.best is None and not self._is_stopping:
            is_last = sweep.rung == len(sweep.sizes) - 1
            if not is_last and len(sweep.contenders) <= sweep.sizes[sweep.rung + 1]:
                sweep.rung += 1  # so many have diverged that this rung would drop no other
                continue
            self._train_rung()
            if not self._is_stopping:
                self._decide_rung(is_last)
            sweep.write()
            self._label_runs()
        if self._error:
            raise self._error

    def _stop_step(self, trial: SweepTrial) -> int:
        return trial.stops[self.sweep.rung]

    def _train_rung(self) -> None:
        """Bring each contender to its stop, or to a failure."""
        sweep = self.sweep
        self.say(f"Rung {sweep.rung + 1} of {len(sweep.sizes)}: {len(sweep.contenders)} in the running")
        live: dict[str, tuple[SweepTrial, RunReader]] = {}
        waiting = []
        for trial in sweep.contenders:
            reader = sweep.reader(trial)
            if reader and reader.is_live:  # left by a command that was killed
                self.say(f"{trial.name} is still training")
                live[trial.name] = trial, reader
                if _is_asked_to_stop(reader):
                    self._earlier_stops.add(reader.attempt)
            elif not reader or not self._has_ended_rung(trial, reader):
                waiting.append(trial)
            else:
                self._note_progress(trial, reader)

        launches: Counter[str] = Counter()
        next_report = time.monotonic() + REPORT_SECONDS
        while live or (waiting and not self._is_stopping):
            while waiting and not self._is_stopping:
                in_use = [trial.gpus for trial, _ in live.values()]
                gpus = allot(self.checked.projects[waiting[0].name], self.gpus, in_use)
                if gpus is None:
                    break
                trial = waiting.pop(0)
                launches[trial.name] += 1
                if reader := self._launch(trial, gpus):
                    live[trial.name] = trial, reader
            for trial, reader in list(live.values()):
                if self._has_exited(reader):
                    del live[trial.name]
                    if self._conclude_attempt(trial, reader, launches[trial.name]):
                        waiting.insert(0, trial)
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + REPORT_SECONDS
                for trial, reader in live.values():
                    self.say(
                        f"{trial.name} is {reader.status}: step {reader.step} of {self._stop_step(trial)}"
                    )
            if live:
                time.sleep(POLL_SECONDS)

    def _has_ended_rung(self, trial: SweepTrial, reader: RunReader) -> bool:
        """Return whether a trial needs no more training in this rung. A mere failure is tried again."""
        if results.has_reached(reader, self._stop_step(trial)):
            return True
        return (
            reader.status == "failed" and not results.was_killed(reader) and bool(results.divergence(reader))
        )

    def _launch(self, trial: SweepTrial, gpus: list[str]) -> RunReader | None:
        """Start a trial's next attempt. If that is refused, stop the sweep: it is not the trial's fault."""
        try:
            with errors_of_trial(trial.name):
                attempt = self._create_attempt(trial, gpus)
                on_gpus = f", on GPU {','.join(gpus)}" if len(self.gpus) > 1 else ""
                goal = f"up to step {self._stop_step(trial):,} of {trial.stops[-1]:,}"
                self.say(f"{trial.name} ({describe_values(trial.values)}) trains {goal}{on_gpus}")
                start_supervisor(attempt, 0, gpus)
        except WorkbenchError as error:
            self._halt(error)
            return None
        return RunReader(attempt.run)

    def _create_attempt(self, trial: SweepTrial, gpus: list[str]) -> Attempt:
        run, earlier = self.sweep.run(trial), self.sweep.reader(trial)
        if earlier is None and not any(attempt.node_log(0).exists() for attempt in run.attempts()):
            # A kill can leave the folder half made. Any other folder of that name is refused below.
            with suppress(OSError):
                run.path.rmdir()
            if TrialRecord.read(run):
                remove(run.path)
        if earlier and earlier.checkpoints_were_deleted:
            fix = f"`wb runs delete {trial.name}` lets the sweep train it again from the start."
            raise WorkbenchError("its checkpoints have been deleted, so it cannot go on", fix=fix)

        project = self.checked.projects[trial.name]
        spec = LaunchSpec.decide(project, trial.name, earlier, file_settings=self.checked.file_settings)
        record = TrialRecord(self.sweep.name, trial.values)
        prepared = prepare_launch(replace(spec, stop_step=self._stop_step(trial), trial=record), Cluster())
        if inputs_digest(prepared.inputs) != trial.inputs:
            message = "its data or its model has changed since the sweep began"
            raise WorkbenchError(message, fix="Put back the files, and give the same command again.")
        for finding in prepared.findings:
            if finding.level == "warning" and finding.message not in self._warned:
                self._warned.add(finding.message)
                self.say(f"warning: {trial.name}: {finding.place}: {finding.message}")
        trial.gpus = gpus
        self.sweep.write()
        return create_attempt(prepared)

    def _halt(self, error: WorkbenchError) -> None:
        self._error = self._error or error
        self.stop()

    def _has_exited(self, reader: RunReader) -> bool:
        """Poll a live trial, and pass on any request to stop. Return whether its GPUs are free again."""
        with suppress(OSError):  # a moment's trouble with the disk must not end a sweep
            reader.poll()
            if self._is_stopping and reader.is_live:
                reader.attempt.request("kill" if self._is_killing else "stop").touch()
        return not reader.is_live and (reader.status == "lost" or not reader.pids)

    def _conclude_attempt(self, trial: SweepTrial, reader: RunReader, launches: int) -> bool:
        """Report how a trial's attempt ended. Return whether the trial is to be launched again."""
        self._note_progress(trial, reader)
        has_reached = results.has_reached(reader, self._stop_step(trial))
        if has_reached:
            score = "none" if trial.score is None else f"{trial.score:.4g}"
            self.say(f"{trial.name} is at step {reader.step:,}: best {self.sweep.metric} {score}")
        else:
            cause = f": {reader.outcome.error}" if reader.outcome.error else ""
            self.say(f"{trial.name} {reader.status} at step {reader.step:,}{cause}")

        if _is_asked_to_stop(reader) and reader.attempt not in self._earlier_stops:
            self.stop()  # so `wb runs stop` on a trial stops its sweep
        elif reader.outcome.fix == DISK_ADVICE:
            fix = "Free some space, and give the same command again. No trial was dropped for it."
            self._halt(WorkbenchError(str(reader.outcome.error), where=trial.name, fix=fix, exit_code=1))
        elif not has_reached:
            return launches < MAX_LAUNCHES and (reader.status == "stopped" or results.was_killed(reader))
        return False

    def _note_progress(self, trial: SweepTrial, reader: RunReader) -> None:
        trial.steps, trial.rung = reader.step, self.sweep.rung
        trial.score = results.score(reader, self._stop_step(trial))

    def _decide_rung(self, is_last: bool) -> None:
        """Drop the trials that diverged, failed or scored worst, and go on to the next rung or the winner."""
        sweep = self.sweep
        standings, losers = {}, []
        for trial in sweep.contenders:
            reader, stop = RunReader(sweep.run(trial)), self._stop_step(trial)
            if how := results.divergence(reader):
                losers.append((trial, DIVERGED, how))
            elif not results.has_reached(reader, stop):
                losers.append(
                    (trial, FAILED, reader.outcome.explanation or f"it ended at step {reader.step}")
                )
            elif trial.score is None:
                losers.append((trial, FAILED, f"its evaluations have no {sweep.metric}"))
            else:
                standings[trial.name] = results.standing(reader, stop)

        if not standings:
            self._go_on_without(losers)
            return
        # The sort is stable, so among equals the earlier trial goes on.
        scored = [trial for trial in sweep.contenders if trial.name in standings]
        ranked = sorted(scored, key=lambda trial: standings[trial.name], reverse=True)
        kept = 1 if is_last else sweep.sizes[sweep.rung + 1]
        for place, trial in enumerate(ranked[kept:], kept + 1):
            losers.append((trial, OUTSCORED, f"it ranked {place} of {len(ranked)} at step {trial.steps:,}"))
        self._drop(losers)
        if is_last:
            sweep.best = ranked[0].name
        else:
            sweep.rung += 1

    def _go_on_without(self, losers: list[tuple[SweepTrial, str, str]]) -> None:
        """Handle a rung in which no trial has a score.

        Learning rates that lead early may all diverge later, and then the last to be outscored come back.
        Any other failure of all the trials has a common cause, which the user can mend, so none is dropped.
        """
        sweep = self.sweep
        reserve = [trial for trial in sweep.trials if trial.dropped == OUTSCORED and self._can_resume(trial)]
        if reserve and all(kind == DIVERGED for _, kind, _ in losers):
            self._drop(losers)
            last_rung = max(trial.rung for trial in reserve)
            for trial in reserve:
                if trial.rung == last_rung:
                    trial.dropped = trial.reason = None
                    self.say(f"{trial.name} is back in the running")
            return
        causes = [f"{trial.name} {kind}: {reason}" for trial, kind, reason in losers]
        fix = "Mend the cause, and give the same command again."
        if all(kind == DIVERGED for _, kind, _ in losers):
            fix = "Start a new sweep with lower learning rates."
        message = "\n  ".join(["no trial is left to rank", *causes])
        self._halt(WorkbenchError(message, where=sweep.name, fix=fix, exit_code=1))

    def _can_resume(self, trial: SweepTrial) -> bool:
        reader = self.sweep.reader(trial)
        return bool(reader and (reader.status == "finished" or reader.run.checkpoints()))

    def _drop(self, losers: list[tuple[SweepTrial, str, str]]) -> None:
        for trial, kind, reason in losers:
            trial.dropped, trial.reason = kind, reason
            self.say(f"{trial.name} is dropped, {kind}: {reason}")

    def _label_runs(self) -> None:
        """Copy the recorded decisions into the trials' runs, and free the disk space of the dropped ones."""
        for trial in self.sweep.trials:
            run = self.sweep.run(trial)
            label = f"{trial.dropped}: {trial.reason}" if trial.dropped else None
            record = TrialRecord.read(run)
            if record is None or record.sweep != self.sweep.name or record.dropped == label:
                continue
            keeps_all = not self.checked.projects[trial.name].settings.train.keep_checkpoints
            if trial.dropped and not keeps_all and not RunReader(run).is_live:
                prune(run, keep=1)
            replace(record, dropped=label).write(run)
