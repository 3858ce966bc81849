"""Choose the checkpoint that a resumed or forked run starts from."""

from dataclasses import dataclass, field

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.runs.checkpoints import damage
from workbench.runs.reader import RunReader
from workbench.runs.removal import further_training_advice, was_pruned


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that an attempt starts from."""

    step: int = 0
    """The checkpoint's step. 0: there is none, and training starts from the beginning."""
    damaged: dict[int, str] = field(default_factory=dict)
    """The newer checkpoints that were passed over, by step, each with what is wrong with it."""


def require_checkpoints_kept(earlier: RunReader) -> None:
    """Refuse to continue a run whose checkpoints were deleted, since it would start over unasked."""
    if was_pruned(earlier.run):
        message = "it was pruned, so its optimizer state is gone and it can be neither resumed nor forked"
        raise WorkbenchError(message, where=earlier.run.name, fix=further_training_advice(earlier.run))
    if earlier.checkpoints_were_deleted:
        raise WorkbenchError(
            "its checkpoints have been deleted, so it cannot be continued",
            where=earlier.run.name,
            fix=_without_checkpoint_fix(earlier),
        )


def choose_checkpoint(
    earlier: RunReader, project: Project, steps: int, in_full: bool = True
) -> tuple[StartingPoint, list[Finding]]:
    """Choose the newest intact checkpoint for a run of `steps` steps. `in_full` is as in `damage`."""
    run = earlier.run
    start = _newest_intact(earlier, in_full)
    if start.step > steps:
        message = f"{steps} steps end before the checkpoint of step {start.step}"
        raise WorkbenchError(message, where=project.where("train.steps"), fix="Ask for a longer run.")
    findings = [
        Finding("warning", str(run.checkpoint(step)), f"damaged ({cause}): falling back to step {start.step}")
        for step, cause in start.damaged.items()
    ]
    if start.step:
        findings.append(Finding("note", run.name, f"continuing from its checkpoint of step {start.step}"))
    else:
        findings.append(Finding("note", run.name, "continuing from the start, since it saved no checkpoint"))
    return start, findings


def _newest_intact(earlier: RunReader, in_full: bool) -> StartingPoint:
    damaged: dict[int, str] = {}
    for step, folder in reversed(earlier.run.checkpoints().items()):
        cause = damage(folder, in_full)
        if not cause:
            return StartingPoint(step, damaged)
        damaged[step] = cause
    if damaged:
        causes = "; ".join(f"step {step}: {cause}" for step, cause in damaged.items())
        raise WorkbenchError(
            f"every checkpoint is damaged ({causes})",
            where=earlier.run.checkpoint_folder,
            fix=_without_checkpoint_fix(earlier),
        )
    return StartingPoint()


def _without_checkpoint_fix(earlier: RunReader) -> str:
    if earlier.run.model.is_dir():
        return (
            "Restore one from a copy, or train its final weights further in a new run: "
            f"`wb train --model run:{earlier.run.name}`."
        )
    return "Restore one from a copy, or train from the start under a new --name, without --resume."
