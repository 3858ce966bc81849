"""All that can be said against a project without loading a model or reading its data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from workbench.config.project import Project
from workbench.data import hub
from workbench.data.sources import find_source
from workbench.data.tokenizer import chosen_template
from workbench.ds.plan import make_plan
from workbench.ds.render import assemble
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import Hardware
from workbench.launch.support import refuse_unsupported
from workbench.models.locate import locate_model
from workbench.models.shape import hidden_size_of

_PLACE = re.compile(r"(?:(?P<file>[^:]+):(?P<line>\d+)(?:: |$)|(?P<flag>--[\w-]+): )?(?P<key>.*)", re.DOTALL)


def _with_line(finding: Finding) -> Finding:
    """`wb.yaml:3: dtype` taken apart."""
    match = _PLACE.fullmatch(finding.where)
    if finding.file or not match:
        return finding
    line = int(match["line"]) if match["line"] else None
    return replace(finding, where=match["key"], file=match["file"] or match["flag"] or "", line=line)


def findings_of(error: WorkbenchError) -> list[Finding]:
    """An error about several settings lists them, one a line, below its heading."""
    found = []
    for line in error.message.split("\n  ")[1:] if not error.where else ():
        inner = _with_line(Finding("error", line, ""))
        key, _, message = inner.where.partition(": ")
        found.append(replace(inner, where=key, message=message))
    return found or [_with_line(Finding("error", error.where, error.message, error.fix))]


def check_project(project: Project, hardware: Hardware, world_size: int | None = None) -> list[Finding]:
    findings: list[Finding] = []

    @contextmanager
    def noting_errors() -> Iterator[None]:
        try:
            yield
        except WorkbenchError as error:
            findings.extend(findings_of(error))

    with noting_errors():
        ranks = project.changed({"launch.nproc": 1}) if world_size else project
        plan, choices = make_plan(ranks, hardware, nodes=world_size or 1)
        findings += [_with_line(replace(choice, where=project.where(choice.where))) for choice in choices]
        findings += assemble(project, plan, hidden_size=hidden_size_of(project))[1]
    with noting_errors():
        refuse_unsupported(project)
    rollouts, models = project.settings.rollouts, ["model"]
    if rollouts and rollouts.reward_model:
        models.append(f"{project.settings.objective}.reward_model")
    for key in models:
        with noting_errors():
            locate_model(project, key)
    with noting_errors():
        chosen_template(project)
    data = project.settings.data
    train = [data.train] if isinstance(data.train, str) else [source.path for source in data.train]
    for key, name in [*(("data.train", name) for name in train), ("data.eval", data.eval)]:
        with noting_errors():
            if name and not hub.is_data_set(project, name):
                find_source(project, key, name, {})
    return findings
