"""Continuing a run from its newest whole checkpoint, in its own folder or in a fork."""

import math
import os
import shutil
import signal
from contextlib import suppress
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.cluster import Cluster
from workbench.launch.comparing import compare
from workbench.launch.draft import Draft
from workbench.launch.start import write_attempt
from workbench.runs import lines
from workbench.runs.checkpoints import damage, point_latest_at, prune
from workbench.runs.create import new_run, sweep
from workbench.runs.layout import Attempt, Run
from workbench.runs.reader import RunReader


def refuse_if_live(reader: RunReader, cluster: Cluster) -> None:
    if reader.is_live and not cluster.is_requeue_of(reader.job.cluster):
        name = reader.run.name
        raise WorkbenchError(
            f"it is {reader.status}, and cannot be resumed a second time",
            where=name,
            fix=f"`wb watch {name}` shows it, and `wb runs stop {name}` stops it.",
        )


def _newest_whole(run: Run) -> tuple[int, dict[int, str]]:
    """Its step, 0 if none was ever saved, and what is wrong with each newer one."""
    damaged: dict[int, str] = {}
    for step, folder in reversed(run.checkpoints().items()):
        if not (fault := damage(folder)):
            return step, damaged
        damaged[step] = fault
    if damaged:
        faults = "; ".join(f"step {step}: {fault}" for step, fault in damaged.items())
        fix = "Restore one from a copy, or move them away to train again from the start."
        raise WorkbenchError(f"every checkpoint is damaged ({faults})", where=run.checkpoint_folder, fix=fix)
    return 0, damaged


def choose_checkpoint(reader: RunReader, draft: Draft) -> dict[int, str]:
    """Point the draft at the checkpoint. Returns the damaged ones that were passed over."""
    if reader.run.checkpoints():
        draft.findings += compare(reader.job, reader.run, draft)
    step, damaged = _newest_whole(reader.run)
    if step > draft.job.steps:
        message = f"{draft.job.steps} steps end before the checkpoint of step {step}"
        raise WorkbenchError(message, where=draft.project.where("train.steps"), fix="Ask for a longer run.")
    for bad, fault in damaged.items():
        message = f"damaged ({fault}): falling back to step {step}"
        draft.findings.append(Finding("warning", str(reader.run.checkpoint(bad)), message))
    where = f"its checkpoint of step {step}" if step else "the start, since it saved no checkpoint"
    draft.findings.append(Finding("note", reader.run.name, f"continuing from {where}"))
    draft.job = replace(draft.job, start_step=step)
    return damaged


def resume(reader: RunReader, draft: Draft) -> Attempt:
    run, damaged = reader.run, choose_checkpoint(reader, draft)
    attempt = write_attempt(draft, run, reader.attempt.number + 1)
    for pid in reader.pids:  # workers that were suspended when their supervisor died
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    sweep(run)
    for step in damaged:
        run.checkpoint(step).rename(run.checkpoint_folder / f"damaged-step-{step}-attempt-{attempt.number}")
    if draft.job.start_step:
        point_latest_at(run.checkpoint(draft.job.start_step))
        # A lower number may be meant to free the disk.
        prune(run, draft.project.settings.train.keep_checkpoints)
    return attempt


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def fork(reader: RunReader, draft: Draft, name: str) -> Attempt:
    """A new run that owns the checkpoint and the curve up to it, so the first can be deleted."""
    choose_checkpoint(reader, draft)
    step = draft.job.start_step
    with new_run(draft.project.runs, name, "") as run:
        attempt = write_attempt(draft, run, 1)
        if step:
            shutil.copytree(reader.run.checkpoint(step), run.checkpoint(step), copy_function=_link_or_copy)
            point_latest_at(run.checkpoint(step))
        _copy_history(reader, draft, attempt)
    return attempt


def _copy_history(reader: RunReader, draft: Draft, attempt: Attempt) -> None:
    step, project = draft.job.start_step, draft.project
    # A rate that was set by hand goes on through its record, unless the fork has one of its own.
    rate_before = reader.job.settings["train"]["lr"]
    own_rate = ("train", "lr") in project.origins or project.settings.train.lr != rate_before
    requests = [record for record in reader.requests if not (own_rate and record.get("action") == "set-lr")]
    for kind, records in {"step": reader.metrics, "request": requests, "checkpoint": reader.saves}.items():
        lines.append(
            attempt.records, *({"kind": kind, **record} for record in records if record["step"] <= step)
        )
    last_steps = [*(job.start_step for job in reader.jobs.values()), step][1:]
    with attempt.rows.open("wb") as copy:
        for index, earlier in enumerate(reader.jobs):
            last = min(last_steps[index:])  # what came after was done again
            with suppress(FileNotFoundError), earlier.rows.open("rb") as rows:
                copy.writelines(
                    line
                    for line in rows
                    if line.endswith(b"\n") and lines.parse(line).get("step", math.inf) <= last
                )
