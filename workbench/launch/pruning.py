"""Drop a run's checkpoints, and keep the weights that it would otherwise lose with them.

Those are the best step's, and the newest if the run has no sound `model/`. They are copied out of the
optimizer's files, which under ZeRO-3 hold the only copy.
"""

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import atomic, sync
from workbench.findings import Finding
from workbench.models.adapters import ADAPTER_CONFIG
from workbench.runs.best import stored_steps
from workbench.runs.checkpoints import damage
from workbench.runs.evaluations import best_step
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.runs.removal import erase, leftovers, mark_pruned, set_aside
from workbench.runs.sizes import DiskUsage
from workbench.tensors.checkpoint import Checkpoint
from workbench.tensors.masters_file import masters_size, write_masters
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.verdict import missing_shards

_SPARE = re.compile(r"damaged-step-\d+-attempt-\d+|\..+\.tmp")
"""The names of what a resume has set aside, and of unfinished writes."""


@dataclass
class PruningPlan:
    """What pruning a run does."""

    run: Run
    checkpoints: list[Path] = field(default_factory=list)
    """The checkpoints that go, oldest first."""
    spare: list[Path] = field(default_factory=list)
    """What else goes: damaged checkpoints and unfinished writes."""
    masters: dict[int, Checkpoint] = field(default_factory=dict)
    """By step, the weights that are to be copied out of a checkpoint first."""
    kept: list[Path] = field(default_factory=list)
    """The folders of weights that the run has afterwards."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        """All that goes."""
        return [*self.checkpoints, *self.spare]

    @property
    def added_size(self) -> int:
        """The bytes that the copied weights take."""
        copied = DiskUsage.of(self.run.checkpoint(step) / ADAPTER_CONFIG for step in self.masters)
        return copied.size + sum(map(masters_size, self.masters.values()))


def _open_whole(folder: Path, state: str = "weights") -> Checkpoint:
    """Open a folder's tensors, and raise if its files' headers show that any are missing."""
    checkpoint = open_checkpoint(folder, state)
    for finding in [*missing_shards(checkpoint), *checkpoint.findings]:
        if finding.level == "error":
            raise WorkbenchError.of(finding)
    return checkpoint


def _weights_damage(folder: Path) -> str | None:
    """Say why a folder such as `model/` cannot stand in for a checkpoint, or return None."""
    try:
        _open_whole(folder)
    except (WorkbenchError, OSError) as error:
        return str(error)
    return None


def _open_masters(folder: Path) -> Checkpoint:
    """Open a checkpoint's most exact weights, having checked every byte of it."""
    if cause := damage(folder):
        raise WorkbenchError(cause)
    weights, masters = _open_whole(folder), _open_whole(folder, "master")
    # ZeRO-0 may not record which parameter a master belongs to, and then only the weights can be loaded.
    return masters if weights.tensors.keys() <= masters.tensors.keys() else weights


def _keep(plan: PruningPlan, step: int) -> bool:
    """See to it that the weights of `step` outlast pruning. Return False if they are damaged."""
    run = plan.run
    if step in plan.masters:
        return True
    if os.path.lexists(run.weights(step)):
        cause = _weights_damage(run.weights(step))
        if cause and run.checkpoint(step) in plan.checkpoints:
            message = f"damaged ({cause}), so the checkpoint of step {step} is still needed"
            raise WorkbenchError(message, where=run.weights(step), fix="Delete this folder, and prune again.")
        return not cause
    if run.checkpoint(step) not in plan.checkpoints:  # it lies behind a link, and stays
        return not damage(run.checkpoint(step))
    try:
        plan.masters[step] = _open_masters(run.checkpoint(step))
    except (WorkbenchError, OSError) as error:
        message = f"damaged ({error}), so its weights cannot be kept"
        finding = Finding("warning", str(run.checkpoint(step)), message)
        if finding not in plan.findings:
            plan.findings.append(finding)
        return False
    return True


def _list_what_goes(plan: PruningPlan) -> None:
    run = plan.run
    for folder in (run.checkpoint_folder, run.weights_folder):
        if folder.is_dir() and not folder.is_symlink():
            plan.spare += [path for path in sorted(folder.iterdir()) if _SPARE.fullmatch(path.name)]
            plan.spare += leftovers(folder)
    links = [run.checkpoint_folder]
    if not run.checkpoint_folder.is_symlink():
        plan.checkpoints = [path for path in run.checkpoints().values() if not path.is_symlink()]
        links = list(run.checkpoints().values())
    for link in filter(Path.is_symlink, links):
        message = f"a link to {os.readlink(link)}, which is not followed, so nothing there is pruned"
        plan.findings.append(Finding("warning", str(link), message))


def _has_sound_model(plan: PruningPlan) -> bool:
    """Return whether `model/` is there and sound. Warn if it is damaged."""
    model = plan.run.model
    if not model.is_dir():
        return False
    if cause := _weights_damage(model):
        message = f"damaged ({cause}), so the weights of the newest checkpoint are kept"
        plan.findings.append(Finding("warning", str(model), message))
    return not cause


def plan_pruning(reader: RunReader) -> PruningPlan:
    """Decide what goes and what is kept, for a run that has ended. This changes nothing."""
    run = reader.run
    plan = PruningPlan(run)
    _list_what_goes(plan)
    if plan.checkpoints:
        has_model = _has_sound_model(plan)
        if not has_model and not any(_keep(plan, step) for step in reversed(run.checkpoints())):
            raise WorkbenchError(
                "every checkpoint is damaged, and it has no sound model, so pruning would leave no weights",
                where=run.name,
                fix=f"Restore a checkpoint from a copy, or give the run up with `wb runs delete {run.name}`.",
            )
        # A run of an earlier version may lack its best step. The best of those that it has is kept then.
        in_model = {reader.step} if has_model else set()
        steps = stored_steps(run).keys() | in_model
        candidates = {step: values for step, values in reader.evaluations.items() if step in steps}
        while (best := best_step(candidates, reader.best_key)) and not (
            best in in_model or _keep(plan, best)
        ):
            del candidates[best]
    plan.kept = [folder for folder in (run.model, run.ema_model) if folder.is_dir()]
    plan.kept += map(run.weights, sorted(run.kept_weights().keys() | plan.masters.keys()))
    return plan


def _copy_out(run: Run, step: int, masters: Checkpoint) -> None:
    needed, free = masters_size(masters), shutil.disk_usage(run.path).free
    if needed > free:
        sizes = f"need {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free"
        message = f"not enough disk space: the weights of step {step} {sizes}"
        raise WorkbenchError(message, where=run.path, fix="Prune or delete another run first.")
    with atomic(run.weights(step)) as folder:
        folder.mkdir(parents=True)
        write_masters(masters, folder)
        if (config := run.checkpoint(step) / ADAPTER_CONFIG).is_file():
            shutil.copyfile(config, folder / ADAPTER_CONFIG)
        sync(*folder.iterdir(), folder)
    sync(run.weights_folder, run.path)


def prune_run(plan: PruningPlan) -> None:
    """Carry out the plan. If it is killed, the run either still resumes or has its weights copied out."""
    run = plan.run
    # What is not needed goes first, which on a full disk makes room for the copies.
    needed = {*map(run.checkpoint, plan.masters), *plan.checkpoints[-1:]}
    hidden = [path for path in plan.spare if path.name.startswith(".")]
    erase([*hidden, *(set_aside(path) for path in plan.paths if path not in needed and path not in hidden)])
    for step, masters in plan.masters.items():
        _copy_out(run, step, masters)
    if not plan.checkpoints:
        return
    mark_pruned(run)
    (run.checkpoint_folder / "latest").unlink(missing_ok=True)
    erase([set_aside(path) for path in plan.checkpoints if path in needed])
