"""`wb runs prune` and `wb runs delete`: say what would go and what depends on it, ask, and then do it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from workbench.commands.common.output import err, out, print_findings, print_json
from workbench.commands.common.progress import working
from workbench.config.project import require_root
from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding, without_code
from workbench.launch import unused_tokens
from workbench.launch.dependants import Removal, find_dependants, require_ended
from workbench.launch.pruning import PruningPlan, plan_pruning, prune_run
from workbench.runs.layout import Run, find_run, lookup_run
from workbench.runs.outline import RunOutline
from workbench.runs.removal import delete_runs, erase, leftovers
from workbench.runs.sizes import DiskUsage
from workbench.runs.sweeps import sweep_runs
from workbench.views.text import counted, literal, size_text


def _find_ended(references: Sequence[str]) -> list[Run]:
    """Find each run once. Refuse them all if one is live, or is only a link to a run."""
    folder = runs_folder()
    runs = []
    for reference in references:
        if not reference:  # as from an unset variable in a script. It would mean the current folder
            raise WorkbenchError("a run's name is empty", fix="`wb runs list` shows the runs.")
        if not lookup_run(reference, folder) and (trials := sweep_runs(folder, reference)):
            fix = f"Name its runs: {' '.join(trial.name for trial in trials)}"
            raise WorkbenchError("is a sweep, and not a run", where=reference, fix=fix)
        found = find_run(reference, folder)
        run = Run(found.path.resolve())  # runs/ itself may be a link to another disk
        for path in (found.path, folder / reference, Path(reference)):
            if path.is_symlink() and path.resolve() == run.path:
                fix = f"Remove the link with rm, or give the run's own folder, {run.path}"
                raise WorkbenchError("is a link to a run, and links are not followed", where=path, fix=fix)
        require_ended(run)
        runs.append(run)
    return list(dict.fromkeys(runs))


def _refuse_if_in_use(findings: Sequence[Finding]) -> None:
    if errors := [finding for finding in findings if finding.level == "error"]:
        print_findings(errors[:-1])
        raise WorkbenchError.of(errors[-1])


def _ask(question: str) -> None:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise WorkbenchError("nothing was deleted, since there is no terminal to ask on", fix="Add --yes.")
    err.print(literal(f"{question} [y/N] "), end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        err.print("Nothing was deleted.")
        sys.exit(1)


def _confirm(removals: Sequence[Removal], lines: Sequence[str], question: str, yes: bool) -> list[Finding]:
    """Show what would happen, and return once the user has agreed. Return what depends on the runs."""
    findings = find_dependants(removals)
    _refuse_if_in_use(findings)
    for line in lines:
        err.print(literal(line))
    print_findings(findings)
    jobs = [_identity(removal.run) for removal in removals]
    if not yes:
        _ask(question)
        _refuse_if_in_use(find_dependants(removals))  # the question may have stood for hours
    for removal, job in zip(removals, jobs, strict=True):
        require_ended(removal.run)
        if _identity(removal.run) != job:
            message = "was resumed or replaced meanwhile, so nothing was deleted"
            raise WorkbenchError(message, where=removal.run.name, fix="Repeat the command.")
    return findings


def _identity(run: Run) -> tuple[float, int]:
    return run.created(), len(run.attempts())


def _freed_text(usage: DiskUsage, added: int = 0) -> str:
    freed = usage.unshared_size - added
    text = f"That frees {size_text(freed)}"
    if freed < 0:
        text = f"That frees nothing, and the weights that are kept take another {size_text(-freed)}"
    if shared := usage.size - usage.unshared_size:
        text += f". {size_text(shared)} stays in use through hard links, such as a fork has"
    return f"{text}."


def _conclude(
    verb: str, runs: list[dict[str, object]], freed: int, findings: list[Finding], as_json: bool
) -> None:
    if as_json:
        listed = [asdict(finding, dict_factory=without_code) for finding in findings]
        print_json({"runs": runs, "freed_bytes": freed, "findings": listed})
    elif freed < 0:
        out.print(
            f"{verb} {counted(len(runs), 'run')}. The weights that were kept take {size_text(-freed)} more."
        )
    else:
        out.print(f"{verb} {counted(len(runs), 'run')}, which freed {size_text(freed)}.")


def _kept_names(plan: PruningPlan) -> list[str]:
    return [str(path.relative_to(plan.run.path)) for path in plan.kept]


def _describe(plan: PruningPlan) -> str:
    if not plan.paths:
        return f"{plan.run.name}: has nothing to prune"
    dropped = []
    if plan.checkpoints:
        dropped.append(counted(len(plan.checkpoints), "checkpoint"))
    if plan.spare:
        dropped.append(f"{counted(len(plan.spare), 'leftover')} of damaged or unfinished saves")
    size = size_text(DiskUsage.of(plan.paths).size)
    text = f"{plan.run.name}: drops {' and '.join(dropped)} ({size})"
    return f"{text}; keeps {', '.join(_kept_names(plan))}" if plan.kept else text


def prune(references: Sequence[str], cache: bool, yes: bool, as_json: bool) -> None:
    """Prune the runs that the command line names and, with `cache`, the tokens that no run uses."""
    if not references and not cache:
        fix = "Name the runs, or give --cache to clear the token caches that no run uses."
        raise WorkbenchError("there is nothing to prune", fix=fix)
    unused = unused_tokens.unused_paths(require_root()) if cache else []
    readers = [RunOutline(run) for run in _find_ended(references)]
    with working("Checking the weights that are to be kept"):
        plans = [plan_pruning(reader) for reader in readers]
    findings = [finding for plan in plans for finding in plan.findings]
    print_findings(findings)
    lines = []
    for reader, plan in zip(readers, plans, strict=True):
        lines.append(_describe(plan))
        if plan.checkpoints and reader.status != "finished":
            progress = f"step {reader.step} of {reader.job.steps}"
            lines.append(f"  It is {reader.status} at {progress}, and could then never finish.")

    to_do = [plan for plan in plans if plan.paths]
    usage = DiskUsage.of(path for plan in to_do for path in plan.paths)
    added = sum(plan.added_size for plan in to_do)
    if to_do:
        lines.append(f"{_freed_text(usage, added)} A pruned run can be neither resumed nor forked.")
    removals = [Removal(plan.run, plan.paths) for plan in to_do]
    actions = [f"prune {counted(len(to_do), 'run')}"] if to_do else []
    if unused:
        size = size_text(DiskUsage.of(unused).size)
        lines.append(f".wb/tokens: drops what no run uses ({size}), which can be made again")
        actions.append("clear those tokens")
    elif cache:
        lines.append(".wb/tokens: holds nothing that is unused")
    findings += _confirm(removals, lines, f"{' and '.join(actions).capitalize()}?", yes or not actions)
    with working("Pruning") as say:
        for plan in to_do:
            say(f"Pruning {plan.run.name}")
            require_ended(plan.run)  # those before it may have taken minutes
            prune_run(plan)
    pruned: list[dict[str, object]] = [{"name": plan.run.name, "kept": _kept_names(plan)} for plan in to_do]
    cache_freed = unused_tokens.clear(require_root(), unused) if unused else 0
    if cache and not as_json:
        out.print(f"Cleared {size_text(cache_freed)} of cached tokens.")
    if references or as_json:
        freed = usage.unshared_size - added + (cache_freed if as_json else 0)
        _conclude("Pruned", pruned, freed, findings, as_json)


def delete(references: Sequence[str], yes: bool, as_json: bool) -> None:
    """Delete the runs that the command line names, and finish deletions of theirs that were cut short."""
    folder = runs_folder()
    unfinished: dict[Path, str] = {}
    existing = []
    for reference in references:
        named = Path(reference) if "/" in reference else folder / reference
        own = {path: name for path, name in leftovers(named.parent).items() if name == named.name}
        unfinished |= own
        if not own or lookup_run(reference, folder):
            existing.append(reference)
    runs = _find_ended(existing)

    lines = [f"{name}: what an interrupted deletion left" for name in unfinished.values()]
    findings = []
    for run in runs:
        own_usage = DiskUsage.of([run.path])
        lines.append(f"{run.name}: deletes {os.path.relpath(run.path)} ({size_text(own_usage.size)})")
        findings += [
            Finding("note", os.path.relpath(link), f"a link: it goes, and {os.path.realpath(link)} stays")
            for link in own_usage.links
            if not Path(os.path.realpath(link)).is_relative_to(run.path)
        ]
    print_findings(findings)
    usage = DiskUsage.of([*(run.path for run in runs), *unfinished])
    lines.append(_freed_text(usage))
    names = list(dict.fromkeys([*unfinished.values(), *(run.name for run in runs)]))
    question = f"Delete {counted(len(names), 'run')} for good, models included?"
    findings += _confirm([Removal(run, [run.path]) for run in runs], lines, question, yes)
    with working("Deleting"):
        delete_runs(runs)
        erase(unfinished)
    _conclude("Deleted", [{"name": name} for name in names], usage.unshared_size, findings, as_json)
