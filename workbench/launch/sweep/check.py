"""Prepare every combination of a grid before any trains, and find the sweep that a command means."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.config.project import Project, file_settings
from workbench.config.schema import Settings, keys_with
from workbench.config.traits import MAY_CHANGE_ON_RESUME
from workbench.data.cache import digest
from workbench.data.encoding import Progress
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchSpec
from workbench.launch.inputs import RunInputs
from workbench.launch.prepare import resolve_inputs
from workbench.launch.sweep import comparable
from workbench.launch.sweep.gpus import with_one_gpu
from workbench.launch.sweep.grid import FLAG, Combination, describe_values
from workbench.launch.sweep.halving import rung_sizes, stop_steps
from workbench.launch.sweep.state import Sweep, SweepTrial, sweep_names
from workbench.runs.create import check_name
from workbench.runs.job import SettingsDump
from workbench.runs.layout import find_run
from workbench.runs.sweeps import TrialRecord
from workbench.schedule import warmup_steps

DEFAULT_PREFIX = "sweep"
_LATEST = "run:latest"


@dataclass(frozen=True)
class CheckedSweep:
    """A sweep whose trials can all be launched."""

    sweep: Sweep
    projects: dict[str, Project]
    """Each trial's settings, by its name."""
    file_settings: SettingsDump
    """What wb.yaml said at the check, for `Job.file_settings`. Later edits reach no trial."""
    findings: list[Finding]


@contextmanager
def errors_of_trial(label: str) -> Iterator[None]:
    """Print `label` before the place of any `WorkbenchError` that the block raises."""
    try:
        yield
    except WorkbenchError as error:
        where = f"{label}: {error.where}" if error.where else label
        raise WorkbenchError(
            error.message, where=where, fix=error.fix, exit_code=error.exit_code, findings=error.findings
        ) from None


def inputs_digest(inputs: RunInputs) -> str:
    """Digest the tokens and models that a trial trains on, which can change under equal settings."""
    frozen = {
        key: [each["weights"], each["adapter"]] for key, each in inputs.extras.get("frozen", {}).items()
    }
    return digest([inputs.dataset.manifest["fingerprint"], inputs.model_digest, frozen])


def _sizes(grid: Sequence[Combination], halving: bool) -> list[int]:
    return rung_sizes(len(grid)) if halving else [len(grid)]


def difference(sweep: Sweep, grid: Sequence[Combination], halving: bool) -> str | None:
    """Say how a command differs from the one that began the sweep. Return None if it may continue it.

    As on a resume, settings such as the micro-batch size may change, but none that decides the scores.
    """
    before, now = [trial.values for trial in sweep.trials], [point.values for point in grid]
    if before != now:
        return f"it began with {_grid_text(before)}"
    if sweep.sizes != _sizes(grid, halving):
        return f"it began {'with' if halving else 'without'} --no-halving"
    for trial, point in zip(sweep.trials, grid, strict=True):
        recorded = replace(point.project, settings=Settings.model_validate(trial.settings))
        for key in comparable.differing_keys([recorded, point.project]):
            if key not in keys_with(MAY_CHANGE_ON_RESUME) or key.startswith(("eval.", "train.eval_every")):
                was, is_now = (json.dumps(project.value(key)) for project in (recorded, point.project))
                return f"{key} was {was}, and is now {is_now}"
    return None


def _grid_text(combinations: Sequence[dict[str, object]]) -> str:
    flags = []
    for key in combinations[0]:
        texts = (describe_values({key: values[key]}).partition("=")[2] for values in combinations)
        flags.append(f"{FLAG} {key}={','.join(dict.fromkeys(texts))}")
    return " ".join(flags)


def recorded_sweep(runs: Path, name: str) -> Sweep | None:
    """Read the sweep called `name`. One that has no run, or no run left, counts as none."""
    sweep = Sweep.read(runs, name)
    if sweep and any(sweep.run(trial).marker.is_file() for trial in sweep.trials):
        return sweep
    return None


def choose_name(grid: Sequence[Combination], name: str | None, halving: bool) -> tuple[str, list[Finding]]:
    """Return the sweep's name. Without --name it is that of a sweep with this command, or a free one."""
    runs = grid[0].project.runs
    if name is not None:
        # Only the spelling is checked here, since a sweep that goes on has taken its names.
        check_name(Path(os.devnull), name)
        check_name(Path(os.devnull), f"{name}-{len(grid)}")
        return name, []

    findings = []
    for known in sweep_names(runs):
        with suppress(WorkbenchError):  # another sweep's damaged record must not block this one
            if sweep := recorded_sweep(runs, known):
                change = difference(sweep, grid, halving)
                if change is None:
                    return known, []
                if sweep.best is None:
                    message = f"this unfinished sweep is not continued, since {change}"
                    findings.append(Finding("note", known, message))
    number = 1
    while _is_taken(runs, f"{DEFAULT_PREFIX}-{number}"):
        number += 1
    return f"{DEFAULT_PREFIX}-{number}", findings


def _is_taken(runs: Path, name: str) -> bool:
    return (runs / name).exists() or any(runs.glob(f"{name}-[0-9]*"))


def check_sweep(
    grid: Sequence[Combination],
    name: str,
    halving: bool,
    gpus: Sequence[str],
    progress: Progress | None = None,
) -> CheckedSweep:
    """Prepare each trial of a new sweep, or of the one that this command began. Write nothing in `runs/`."""
    first = grid[0].project
    comparable.check_varied_keys([point.project for point in grid])
    in_file = (file_settings(first.root, first.stage) or first.settings).model_dump()
    earlier = recorded_sweep(first.runs, name)
    if earlier and (change := difference(earlier, grid, halving)):
        raise _changed(name, change)
    if earlier and earlier.best and not (earlier.runs / earlier.best).exists():
        message = f"this sweep has finished, and its winner {earlier.best} has been deleted"
        raise WorkbenchError(message, where=name, fix="Give another --name to train it again.")
    sweep = earlier or _new_sweep(grid, name, halving)

    projects: list[Project] = []
    findings: list[Finding] = []
    held_out = []
    for index, point in enumerate(grid):
        projects.append(with_one_gpu(sweep.pinned(point.project), gpus))
        with errors_of_trial(describe_values(point.values)):
            inputs = resolve_inputs(LaunchSpec(projects[-1], None), Cluster(), progress)
        findings += inputs.findings
        if earlier:
            if inputs_digest(inputs) != earlier.trials[index].inputs:
                raise _changed(name, "its data or its model has changed")
            continue
        _require_evaluation(inputs)
        held_out.append(comparable.held_out_digests(inputs.dataset))
        comparable.check_held_out(projects[0], projects[-1], [held_out[0], held_out[-1]])
        stops = stop_steps(inputs.project.settings.train, inputs.dataset.steps, len(sweep.sizes))
        settings = point.project.settings.model_dump()
        sweep.trials.append(
            SweepTrial(f"{name}-{index + 1}", point.values, settings, inputs_digest(inputs), stops)
        )

    _require_own_runs(sweep, is_new=earlier is None)
    by_name = {trial.name: project for trial, project in zip(sweep.trials, projects, strict=True)}
    findings += _remarks(sweep, by_name)
    return CheckedSweep(sweep, by_name, in_file, list(dict.fromkeys(findings)))


def _changed(name: str, change: str) -> WorkbenchError:
    fix = "Put that back to continue it, or give another --name to start a new sweep."
    return WorkbenchError(f"this is not the sweep that began under that name: {change}", where=name, fix=fix)


def _new_sweep(grid: Sequence[Combination], name: str, halving: bool) -> Sweep:
    first = grid[0].project
    pins = {
        key: f"run:{find_run('latest', first.runs).name}"
        for point in grid
        for key in ("model", *point.project.settings.named_models)
        if point.project.value(key) == _LATEST
    }
    return Sweep(first.runs, name, first.settings.eval.best_by, _sizes(grid, halving), str(first.day), pins)


def _require_evaluation(inputs: RunInputs) -> None:
    if not inputs.dataset.eval:
        raise WorkbenchError(
            "no rows are held out, so the trials cannot be ranked",
            where=inputs.project.where("data.eval_fraction"),
            fix="Set data.eval_fraction above 0, or name a file in data.eval.",
        )


def _require_own_runs(sweep: Sweep, is_new: bool) -> None:
    """Refuse a sweep that would take the name of a run which is not its own."""
    taken = [sweep.name] if is_new and (sweep.runs / sweep.name).exists() else []
    for trial in sweep.trials:
        run = sweep.run(trial)
        record = TrialRecord.read(run)
        if run.marker.is_file() and (is_new or (record and record.sweep != sweep.name)):
            taken.append(trial.name)
    if taken:
        message = f"a run named {taken[0]} exists, and this sweep needs that name"
        raise WorkbenchError(message, where=sweep.runs / taken[0], fix="Choose another --name.")


def _remarks(sweep: Sweep, projects: dict[str, Project]) -> list[Finding]:
    """Say what the user should know of how these trials are compared."""
    findings = []
    lengths = sorted({trial.stops[-1] for trial in sweep.trials})
    if len(lengths) > 1:
        message = (
            f"the trials have {lengths[0]:,} to {lengths[-1]:,} steps, "
            "and are compared at equal shares of their own runs"
        )
        findings.append(Finding("note", FLAG, message))
    for trial in sweep.trials:
        project, stops = projects[trial.name], trial.stops
        if len(stops) > 1 and stops[0] < warmup_steps(project.settings.train, stops[-1]):
            message = f"the first trials are dropped at step {stops[0]:,}, before the warm-up has ended"
            fix = "Shorten the warm-up, vary fewer values, or use --no-halving."
            findings.append(Finding.at("warning", project.where("train.warmup"), message, fix))
            break
    return findings
