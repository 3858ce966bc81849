"""Flags that several commands share, and the functions that load a project with those flags applied.

The settings' schema is slow to import, so only the functions that need it import it. A command that reads no
settings, such as `wb inspect`, can then use these flags and still start quickly.
"""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from workbench.commands.common.output import print_findings
from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError
from workbench.findings import Finding

if TYPE_CHECKING:
    from workbench.config.project import Override, Project


def model_named(name: str | None) -> str | None:
    """Resolve the value of `--model`: the path of a run's folder stands for the model that the run saved.

    A run's bare name is left as it is, because a run may be named after a Hugging Face model. The user is
    then told to write `run:NAME` for the run's model. `tiny` is always wb's small built-in model.
    """
    if not name or name == "tiny":
        return name
    from workbench.runs.layout import lookup_run

    run = lookup_run(name, runs_folder())
    if run is None:
        return name
    if not os.path.isdir(name):
        note = f"read as a Hugging Face name; the run's model is run:{name}"
        print_findings([Finding("note", name, note)])
        return name
    if run.path.samefile(name) and run.model.is_dir():
        return os.path.join(name, run.model.name)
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


def require_utf8(text: str, where: str) -> str:
    """Return `text`, unless it has the surrogates that Python makes of bytes that are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise WorkbenchError("not UTF-8", where=where, fix="Convert the text to UTF-8.") from None
    return text


def _parse_step(text: str) -> int | str:
    if text.strip().lower() == "best":
        return "best"
    try:
        return int(text)
    except ValueError:
        raise BadParameter(f"{text!r:.40} is neither a whole number nor best.") from None


# Typer takes no unions. The value is a `runs.layout.StepChoice`, or None.
Step = Annotated[
    Any,
    Option(
        "--step", metavar="N|best", parser=_parse_step, help="Use a run's weights of this step, or its best."
    ),
]

# The setting that each shorthand flag stands for: `--zero 3` is `--set deepspeed.zero_stage=3`.
_FLAG_KEYS = {
    "model": "model",
    "data": "data.train",
    "dtype": "dtype",
    "zero": "deepspeed.zero_stage",
    "nproc": "launch.nproc",
    "steps": "train.steps",
}


def overrides(assignments: list[str] | None = None, **flags: object) -> "list[Override]":
    """Turn the values of `--set`, and of shorthand flags such as `zero=3`, into changes to the settings.

    The shorthand flags come last, so they win. A flag whose value is None was not given.
    """
    from workbench.config.project import Override

    changes = []
    for assignment in assignments or []:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise WorkbenchError("has no `=`", where=f"--set {assignment}", fix="Write --set KEY=VALUE.")
        changes.append(Override.parse(key, text, "--set"))
    for flag, value in flags.items():
        if value is not None:
            changes.append(Override(tuple(_FLAG_KEYS[flag].split(".")), value, f"--{flag}"))
    return changes


def load_project(
    assignments: list[str] | None = None, *, required: bool = True, stage: str | None = None, **flags: object
) -> "Project":
    """Load the project around the current folder, with the command line's changes applied.

    Unless it is `required`, a missing wb.yaml gives the default settings.
    """
    from workbench.config import project

    return project.load(overrides(assignments, **flags), required=required, stage=stage)


def load_stages(
    assignments: list[str] | None = None, *, required: bool = True, stage: str | None = None, **flags: object
) -> "list[Project]":
    """Load one project for each stage of wb.yaml, or for `stage` alone. Without stages, load the project.

    A model given as `run:STAGE` may not have been trained yet, so it is replaced by STAGE's starting model.
    """
    from workbench.config import project

    return project.load_stages(overrides(assignments, **flags), required=required, stage=stage)
