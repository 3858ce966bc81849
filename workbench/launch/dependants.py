"""Find what uses the runs that are to be pruned or deleted: other runs, pipelines, sweeps and Slurm jobs.

An error means that something under way would break, so nothing may be deleted. A warning names what could no
longer be loaded or continued, and a note what is related but unharmed. The run's own project is searched,
and the current one if its `runs/` has a link to the run.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.config.project import file_settings
from workbench.config.root import FILE_NAME, runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.decide import project_root_of
from workbench.launch.pipeline.state import Pipeline
from workbench.launch.queued import QueuedJob, local_models, queued_jobs, submissions
from workbench.launch.sweep.state import SWEEPS_FOLDER
from workbench.models.adapters import adapter_config, base_of
from workbench.runs.differences import leaves, settings_in_effect
from workbench.runs.job import Job
from workbench.runs.layout import Run, list_runs
from workbench.runs.liveness import Heartbeat
from workbench.runs.outline import RunOutline
from workbench.runs.reader import RunReader
from workbench.runs.sizes import DiskUsage
from workbench.runs.sweeps import TrialRecord


@dataclass(frozen=True)
class Removal:
    """What goes of one run."""

    run: Run
    paths: Sequence[Path]
    """The run's folder, or the checkpoints in it. No link leads to them."""

    @property
    def is_whole(self) -> bool:
        """Whether the run is deleted, and not pruned."""
        return self.run.path.resolve() in self.paths

    def covers(self, path: str | Path) -> bool:
        """Return whether `path` would lead nowhere afterwards."""
        return not _route(path).isdisjoint(self.paths)


def _route(path: str | Path) -> set[Path]:
    """Return the real files and folders on the way to `path`, which a link may lead into and out of again."""
    resolved = {Path(os.path.realpath(part)) for part in (Path(path), *Path(path).parents)}
    return resolved.union(*(part.parents for part in resolved))


def require_ended(run: Run) -> None:
    """Refuse a run that is live, on this host or another. A run whose job is damaged can be judged too."""
    try:
        reader = RunOutline(run)
        status = reader.status if reader.is_live else None
        pids = reader.pids
    except WorkbenchError:
        run.created()  # it refuses a newer format, and a folder that only happens to have a run.json
        status, pids = None, []
        with suppress(IndexError, FileNotFoundError):
            attempt = run.attempts()[-1]
            if not attempt.outcome.exists() and Heartbeat.read(attempt, 0).is_alive:
                status = "running"
    if status:
        raise WorkbenchError(f"it is {status}", where=run.name, fix=f"`wb runs stop {run.name}` ends it.")
    if pids:
        message = f"it is {reader.status}, but workers of it are still alive"
        raise WorkbenchError(message, where=run.name, fix=f"End them: kill {' '.join(map(str, pids))}")


def _open(run: Run) -> RunReader | None:
    with suppress(WorkbenchError, OSError):
        return RunOutline(run)
    return None


def _named_path(value: object, root: Path) -> Path | None:
    """Return the file or folder that a setting's value would name in the project at `root`, if any."""
    if not isinstance(value, str) or not value.isprintable():
        return None
    if value.startswith("run:"):
        name = value.removeprefix("run:")
        path = Run(root / (name if "/" in name else f"runs/{name}")).model
    else:
        path = root / os.path.expanduser(value)
    return path if value and os.path.lexists(path) else None


def _located(path: Path, job: Job, root: Path) -> Path:
    """Return where a folder that the job recorded is now."""
    if job.project and not path.exists() and path.is_relative_to(job.project):
        return root / path.relative_to(job.project)  # the project has moved
    return path


def _adapter_base(folder: Path | None) -> Path | None:
    with suppress(WorkbenchError, OSError):
        if folder and adapter_config(folder) and os.path.isabs(base := base_of(str(folder))):
            return Path(base)
    return None


def _uses(reader: RunReader, root: Path) -> Iterator[tuple[Path | None, str]]:
    """Yield each path that a run reads, with what its loss would mean. The gravest losses come first."""
    run, job = reader.run, reader.job
    for link in DiskUsage.of([run.path]).links:
        yield link, f"its {link.relative_to(run.path)} is a link into it"
    yield _adapter_base(run.model), "that is its adapter's base, without which it cannot be loaded"

    paths: list[tuple[str, Path | None]]
    paths = [(key, _located(Path(model), job, root)) for key, model in local_models(job).items()]
    paths += [(key, _adapter_base(path)) for key, path in paths]
    for key, value in settings_in_effect(job).items():
        paths += [(key, _named_path(item, root)) for item in (value if isinstance(value, list) else [value])]

    for key, path in paths:
        if reader.status == "finished":
            loss = "What it trained still loads, but it could not be forked"
            if key == "model" and reader.spec and reader.spec.has_reference:
                loss += ", and would lose its reference"
        elif key == "model":
            loss = "It could not be resumed, nor its checkpoints loaded"
        else:
            loss = "It could not be resumed"
        yield path, f"its {key} comes from there. {loss}"


class _Neighbour:
    """A run that stays, with all that it reads."""

    def __init__(self, reader: RunReader, root: Path) -> None:
        self.reader = reader
        self.uses = [(_route(path), loss) for path, loss in _uses(reader, root) if path]


def _is_fork_of(fork: RunReader, earlier: RunReader) -> bool:
    """Tell a fork by its history, which is a copy of the earlier run's down to the time of each step."""
    step = next(iter(fork.jobs.values())).start_step
    if step <= next(iter(earlier.jobs.values())).start_step:
        return False
    time = fork.entry_at(step).get("time")
    return time is not None and time == earlier.entry_at(step).get("time")


def _other_runs(removal: Removal, reader: RunReader | None, others: list[_Neighbour]) -> Iterator[Finding]:
    name = removal.run.name
    for neighbour in others:
        other, where = neighbour.reader, f"run {neighbour.reader.run.name}"
        if other.run.path.resolve() == removal.run.path.resolve():
            continue
        loss = next((loss for route, loss in neighbour.uses if not route.isdisjoint(removal.paths)), None)
        if loss and other.is_live:
            fix = f"Wait for it, or end it with `wb runs stop {other.run.name}`."
            yield Finding("error", where, f"is {other.status}, and depends on {name}", fix)
        elif loss:
            yield Finding("warning", where, f"depends on {name}: {loss}")
        elif reader and _is_fork_of(other, reader):
            yield Finding("note", where, f"is a fork of {name}, and does not need its checkpoints")


def _pipelines_of(run: Run, root: Path) -> Iterator[tuple[Pipeline, str]]:
    """Yield each pipeline that has the run as a stage, with that stage."""
    for folder in sorted(run.path.parent.glob(".pipelines/*/")):
        if pipeline := Pipeline.read(root, folder.name):
            yield from ((pipeline, stage) for stage, name in pipeline.runs.items() if name == run.name)


def _pipelines(removal: Removal, root: Path, is_finished: bool) -> Iterator[Finding]:
    if is_finished and not removal.is_whole:  # a pipeline needs only the model of a finished stage
        return
    for pipeline, stage in _pipelines_of(removal.run, root):
        where, has = f"pipeline {pipeline.name}", f"has {removal.run.name} as its stage {stage}"
        if pipeline.outcome() is None:
            yield Finding("error", where, f"is running, and {has}", "Wait for it, or stop its running stage.")
        elif removal.is_whole:
            yield Finding("warning", where, f"{has}, and would have to train that again")
        else:
            yield Finding("warning", where, f"{has}, which has not finished, so it could not be continued")


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def _sweep(removal: Removal, is_finished: bool) -> Iterator[Finding]:
    trial = TrialRecord.read(removal.run)
    if trial is None or (not removal.is_whole and (is_finished or trial.dropped)):
        return
    where, name = f"sweep {trial.sweep}", removal.run.name
    folder = removal.run.path.parent / SWEEPS_FOLDER / trial.sweep
    if trial.dropped:
        yield Finding("note", where, f"has dropped its trial {name}, and does not need it")
    elif folder.is_dir() and _is_locked(folder / "claim.lock"):
        fix = "Wait for it, or stop it with `wb runs stop` on a live trial."
        yield Finding("error", where, f"is running, and has not dropped its trial {name}", fix)
    elif is_finished:
        yield Finding("warning", where, f"has {name} as its winner, or as one of its last trials")
    else:
        yield Finding("warning", where, f"needs its trial {name} to continue, since it has not dropped it")


def _settings_file(removal: Removal, root: Path) -> Iterator[Finding]:
    settings = file_settings(root)
    for key, value in leaves(settings.model_dump() if settings else {}):
        if (path := _named_path(value, root)) and removal.covers(path):
            yield Finding("warning", FILE_NAME, f"takes {key} from {removal.run.name}")


def _slurm(
    removal: Removal, root: Path, reader: RunReader | None, queue: Sequence[QueuedJob]
) -> Iterator[Finding]:
    run = removal.run
    records = submissions(run.path.parent, queue)
    names = {pipeline.name for pipeline, _ in _pipelines_of(run, root)}
    is_finished = reader is not None and reader.status == "finished"
    for job in queue:
        # A job has the name of the run or pipeline that it trains, and keeps its id when it is requeued.
        is_here = os.path.realpath(job.folder) == os.path.realpath(root)
        trains_it = job.id == _slurm_id(reader) or (is_here and job.name == run.name)
        is_needed = trains_it and not is_finished
        is_needed |= is_here and job.name in names and (removal.is_whole or not is_finished)
        if record := records.get(job):
            is_needed |= run.name in record.continues or any(map(removal.covers, record.models))
        if is_needed:
            fix = f"Wait for it, or end it with `scancel {job.id}`."
            yield Finding("error", f"Slurm job {job.id}", f"is {job.state}, and needs {run.name}", fix)


def _slurm_id(reader: RunReader | None) -> str | None:
    slurm = reader.job.cluster.get("slurm") if reader else None
    return slurm["job_id"] if slurm else None


def _read_queue(readers: Sequence[RunReader]) -> tuple[list[QueuedJob], list[Finding]]:
    """Ask Slurm for its jobs. If it cannot tell, say what that means for these runs."""
    may_requeue = [reader for reader in readers if _slurm_id(reader) and reader.status != "finished"]
    try:
        queue = queued_jobs()
    except WorkbenchError as error:
        if may_requeue:
            message = f"Slurm may have requeued it, and {error}"
            return [], [Finding("error", each.run.name, message, "Try again later.") for each in may_requeue]
        return [], [Finding("warning", "", f"{error}, so jobs that wait in Slurm are not considered")]
    if queue is None:
        message = "ran under Slurm, and this host has no squeue to tell whether its job is queued again"
        return [], [Finding("warning", reader.run.name, message) for reader in may_requeue]
    return queue, []


def _under_linked_names(removals: Sequence[Removal]) -> list[Removal]:
    """Repeat each removal for each link to its run in this project's `runs/`, as to a run on another disk."""
    links = [run for run in list_runs(runs_folder()) if run.path.is_symlink()]
    return [
        replace(removal, run=link)
        for removal in removals
        for link in links
        if link.path.resolve() == removal.run.path
    ]


def find_dependants(removals: Sequence[Removal]) -> list[Finding]:
    """Return a finding for each thing that uses what would go, unless it is deleted too."""
    removals = [removal for removal in removals if removal.paths]
    if not removals:
        return []
    readers = {removal.run: _open(removal.run) for removal in removals}
    queue, findings = _read_queue([reader for reader in readers.values() if reader])
    deleted = {removal.run.path for removal in removals if removal.is_whole}
    neighbours: dict[Path, list[_Neighbour]] = {}
    for removal in [*removals, *_under_linked_names(removals)]:
        run = removal.run
        reader = readers[Run(run.path.resolve())]
        root = project_root_of(run)
        if root not in neighbours:
            staying = [other for other in list_runs(run.path.parent) if other.path.resolve() not in deleted]
            neighbours[root] = [_Neighbour(opened, root) for other in staying if (opened := _open(other))]
        is_finished = reader is not None and reader.status == "finished"
        findings += _other_runs(removal, reader, neighbours[root])
        findings += _pipelines(removal, root, is_finished)
        findings += _sweep(removal, is_finished)
        findings += _settings_file(removal, root)
        findings += _slurm(removal, root, reader, queue)
    return [finding for index, finding in enumerate(findings) if finding not in findings[:index]]
