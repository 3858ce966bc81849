"""`wb config check`: check a project or a DeepSpeed JSON file. commands/config.py registers it."""

import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from workbench.commands.common import options
from workbench.commands.common.output import out, print_findings, print_json
from workbench.config.project import require_root
from workbench.ds.lint.check import check_file
from workbench.errors import WorkbenchError
from workbench.findings import Finding, without_code
from workbench.hardware import detect
from workbench.views.text import counted


def _project_findings(
    assignments: list[str] | None, stage: str | None, world_size: int | None
) -> list[Finding]:
    """Check each stage of the project. An error in wb.yaml is a finding; one in a flag is bad usage."""
    from workbench.launch.preflight import check_project

    require_root()
    options.overrides(assignments)  # raises on a malformed --set
    try:
        stages = options.load_stages(assignments, stage=stage)
    except WorkbenchError as error:
        if error.place.is_flag:
            raise
        return error.findings
    hardware = detect()
    findings: list[Finding] = []
    for project in stages:
        findings += check_project(project, hardware, world_size)
    return list(dict.fromkeys(findings))  # stages share most settings, and so repeat each other's findings


def _summary(findings: list[Finding]) -> str:
    """Count the findings by level, as in "No errors, 2 warnings"."""
    counts = Counter(finding.level for finding in findings)
    phrases = [counted(counts[level], level) for level in ("error", "warning", "note") if counts[level]]
    if not counts["error"]:
        phrases.insert(0, "No errors")
    return ", ".join(phrases)


def check(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A DeepSpeed JSON file. Without it: the project.")
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option("--nproc", "--world-size", metavar="N", min=1, help="Ranks on all nodes."),
    ] = None,
    stage: options.Stage = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Find what DeepSpeed would refuse, ignore or get wrong. Exits with 1 if there is an error.

    Example: wb config check ds_config.json --nproc 8
    """
    if file is None:
        findings = _project_findings(assignments, stage, world_size)
    elif assignments or stage:
        raise WorkbenchError("--set and --stage are for a project, not for a file", fix="Leave out FILE.")
    elif file.lower().endswith((".yaml", ".yml", ".j2")):
        fix = "To check a project with its template, leave out FILE."
        raise WorkbenchError("not a DeepSpeed JSON file", where=file, fix=fix)
    else:
        findings = check_file(Path(os.path.expanduser(file)), world_size)
    if as_json:
        print_json({"findings": [asdict(finding, dict_factory=without_code) for finding in findings]})
    else:
        print_findings(findings, out)
        out.print(_summary(findings), style="bold")
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(1)
