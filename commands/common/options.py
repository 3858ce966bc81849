"""Flags that several commands share, and the project that they describe."""

import os
from typing import Annotated

from typer import Argument, Option

from workbench.commands.common.output import print_findings
from workbench.config import project
from workbench.config.project import Override, Project
from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding


def model_named(name: str | None) -> str | None:
    """A run's folder stands for its model. Its bare name cannot: a run may be named after a Hub model."""
    from workbench.runs.layout import lookup_run

    run = lookup_run(name, runs_folder()) if name and name != "tiny" else None
    if name is None or run is None:
        return name
    if os.path.isdir(name):
        return os.path.join(name, run.model.name) if run.path.samefile(name) and run.model.is_dir() else name
    print_findings([Finding("note", name, f"read as a Hugging Face name; the run's model is run:{name}")])
    return name


MODEL_HELP = "A Hugging Face name, a folder, run:NAME, or tiny."

Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting for this call only. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV.")]
Model = Annotated[str | None, Option("--model", metavar="MODEL", help=MODEL_HELP, callback=model_named)]
Data = Annotated[
    str | None,
    Option(
        "--data", metavar="FILE", help="The training data: a file, folder, glob or Hugging Face data set."
    ),
]
Dtype = Annotated[str | None, Option("--dtype", metavar="D", help="fp32, bf16, fp16 or auto.")]
Zero = Annotated[int | None, Option("--zero", metavar="N", help="The ZeRO stage, 0 to 3.")]
Stage = Annotated[str | None, Option("--stage", metavar="S", help="One of the stages of wb.yaml.")]
Run = Annotated[str, Argument(metavar="RUN", help="A run's name, the path of its folder, or latest.")]
AnyModel = Annotated[
    str,
    Argument(
        metavar="RUN|MODEL", help="A run, latest, a checkpoint, a folder, a Hugging Face name, or tiny."
    ),
]
Step = Annotated[int | None, Option("--step", metavar="N", help="Use a run's checkpoint of this step.")]

_FLAG_KEYS = {
    "model": "model",
    "data": "data.train",
    "dtype": "dtype",
    "zero": "deepspeed.zero_stage",
    "nproc": "launch.nproc",
    "steps": "train.steps",
}


def overrides(assignments: list[str] | None = None, **flags: object) -> list[Override]:
    found = []
    for assignment in assignments or []:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise WorkbenchError("has no `=`", where=f"--set {assignment}", fix="Write --set KEY=VALUE.")
        found.append(Override.parse(key, text, "--set"))
    for flag, value in flags.items():
        if value is not None:
            found.append(Override(tuple(_FLAG_KEYS[flag].split(".")), value, f"--{flag}"))
    return found


def load_project(
    assignments: list[str] | None = None, *, required: bool = True, stage: str | None = None, **flags: object
) -> Project:
    return project.load(overrides(assignments, **flags), required=required, stage=stage)


def load_stages(
    assignments: list[str] | None = None, *, required: bool = True, stage: str | None = None, **flags: object
) -> list[Project]:
    """Each stage, or the one asked for, or the project alone; `run:STAGE` is what that stage starts from."""
    return project.load_stages(overrides(assignments, **flags), required=required, stage=stage)
