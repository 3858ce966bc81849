"""All that can be said against a project without loading a model or reading its data."""

from collections.abc import Iterator
from contextlib import contextmanager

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


def check_project(project: Project, hardware: Hardware, world_size: int | None = None) -> list[Finding]:
    findings: list[Finding] = []

    @contextmanager
    def noting_errors() -> Iterator[None]:
        try:
            yield
        except WorkbenchError as error:
            findings.extend(error.findings)

    with noting_errors():
        ranks = project.changed({"launch.nproc": 1}) if world_size else project
        plan, choices = make_plan(ranks, hardware, nodes=world_size or 1)
        findings += [Finding.at(x.level, project.where(x.where), x.message, x.fix) for x in choices]
        findings += assemble(project, plan, hidden_size=hidden_size_of(project))[1]
    with noting_errors():
        refuse_unsupported(project)
    for key in ["model", *project.settings.named_models]:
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
