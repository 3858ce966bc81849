"""Write a prepared launch into `runs/`, as an attempt that is ready for a supervisor."""

import json
import math
import os
import shutil
import signal
from contextlib import suppress
from typing import Any

from workbench.files import write_text
from workbench.launch.decide import LaunchKind
from workbench.launch.prepare import PreparedLaunch
from workbench.launch.resume.settings import outdated_score
from workbench.runs import lines
from workbench.runs.best import best_stored_step, stored_steps
from workbench.runs.checkpoints import point_latest_at, prune
from workbench.runs.create import add_attempt, new_run, remove_temporary_files
from workbench.runs.evaluations import BASELINE_STEP, best_key, up_to
from workbench.runs.layout import Attempt, Run
from workbench.runs.reader import RunReader
from workbench.runs.self_check import RunCheck, path_settings


def create_attempt(prepared: PreparedLaunch) -> Attempt:
    """Create the attempt, in a new run's folder or in that of the run that is resumed. Start nothing."""
    spec = prepared.spec
    if spec.earlier and spec.kind is LaunchKind.RESUME:
        attempt = _write_attempt(prepared, spec.earlier.run, spec.earlier.attempt.number + 1)
        _tidy_resumed_run(prepared, spec.earlier, attempt)
        return attempt
    with new_run(spec.project.runs, spec.name, spec.project.settings.objective) as run:
        if spec.trial:
            spec.trial.write(run)
        if spec.masked_examples:
            run.rerun_marker.touch()
        attempt = _write_attempt(prepared, run, 1)
        if spec.earlier:
            _copy_into_fork(prepared, spec.earlier, attempt)
    return attempt


def _write_attempt(prepared: PreparedLaunch, run: Run, number: int) -> Attempt:
    # Only one command can create an attempt with this number. That is done first, so that if two commands
    # resume a run at once, the slower fails before it has changed anything.
    attempt = add_attempt(run, number, prepared.job)
    write_text(run.deepspeed_json, json.dumps(prepared.inputs.deepspeed, indent=2) + "\n")
    if stage := prepared.spec.project.stage:
        write_text(run.stage_file, json.dumps(stage))
    return attempt


def _tidy_resumed_run(prepared: PreparedLaunch, earlier: RunReader, attempt: Attempt) -> None:
    """Clear away what the last attempt left: its processes, half-written files and damaged checkpoints."""
    run, starting_point = earlier.run, prepared.starting_point
    for pid in earlier.pids:  # workers that were suspended when their supervisor died
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    remove_temporary_files(run)
    for step in starting_point.damaged:
        run.checkpoint(step).rename(run.checkpoint_folder / f"damaged-step-{step}-attempt-{attempt.number}")
    if starting_point.step:
        point_latest_at(run.checkpoint(starting_point.step))
        # Pruned at once, since train.keep_checkpoints may have been lowered to free a full disk.
        prune(run, prepared.spec.project.settings.train.keep_checkpoints)


def _copy_into_fork(prepared: PreparedLaunch, earlier: RunReader, attempt: Attempt) -> None:
    """Give a fork its own checkpoint and history up to that step, so that the earlier run can be deleted."""
    step = prepared.starting_point.step
    # A score that now means something else is not inherited, or it could stay the best for ever.
    outdated = outdated_score(prepared.spec.project, earlier.job)
    if step:
        checkpoint = attempt.run.checkpoint(step)
        shutil.copytree(earlier.run.checkpoint(step), checkpoint, copy_function=_link_or_copy)
        point_latest_at(checkpoint)
        _copy_evaluations(prepared, earlier, attempt, outdated)
        # It keeps the earlier run's path. A run of the first release recorded none.
        (earlier.self_check or RunCheck(path_settings(earlier.job.settings))).write(attempt.run)

    # A worker applies the last `wb runs set-lr` that the run's records hold. So those records are left out
    # if the fork has a train.lr of its own.
    project = prepared.spec.project
    lr_has_changed = project.settings.train.lr != earlier.job.settings["train"]["lr"]
    requests = earlier.requests
    if lr_has_changed or ("train", "lr") in project.origins:
        requests = [record for record in requests if record.get("action") != "set-lr"]
    for kind, records in {"step": earlier.metrics, "request": requests, "checkpoint": earlier.saves}.items():
        kept = [{"kind": kind, **_without(record, outdated)} for record in records if record["step"] <= step]
        lines.append(attempt.records, *kept)
    _copy_rows(earlier, attempt, step)


def _without(record: dict[str, Any], key: str | None) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name != key}


def _copy_evaluations(
    prepared: PreparedLaunch, earlier: RunReader, attempt: Attempt, outdated: str | None
) -> None:
    """Give a fork the baseline, the held-out rows and the best weights that there were at its checkpoint."""
    run = attempt.run
    inherited = up_to(earlier.evaluations, prepared.starting_point.step)
    evaluations = {step: _without(values, outdated) for step, values in inherited.items()}
    if baseline := evaluations.get(BASELINE_STEP):
        lines.append(attempt.records, {"kind": "baseline", "step": BASELINE_STEP, **baseline})
    for step, path in earlier.evaluation_files().items():
        if step in evaluations:
            run.evaluation_folder.mkdir(exist_ok=True)
            _link_or_copy(str(path), str(run.evaluation(step)))
    best = best_stored_step(earlier.run, evaluations, best_key(prepared.job.settings))
    if best is not None and best != prepared.starting_point.step:
        folder = stored_steps(earlier.run)[best]
        shutil.copytree(folder, run.path / folder.relative_to(earlier.run.path), copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    """Share a checkpoint's file, which never changes, by a hard link where the file system has them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _copy_rows(earlier: RunReader, attempt: Attempt, step: int) -> None:
    """Join the rows.jsonl of the earlier run's attempts into one, which ends at `step`."""
    start_steps = [job.start_step for job in earlier.jobs.values()]
    with attempt.rows.open("wb") as joined:
        for index, source in enumerate(earlier.jobs):
            # If a later attempt started from step N, this attempt's steps after N were trained again.
            last_step = min([*start_steps[index + 1 :], step])
            with suppress(FileNotFoundError), source.rows.open("rb") as rows:
                for line in rows:
                    if line.endswith(b"\n") and lines.parse(line).get("step", math.inf) <= last_step:
                        joined.write(line)
