"""`wb config`: shows, changes and renders a project's settings. `check` and `plan` have their own files."""

import json
import os
from dataclasses import replace
from typing import Annotated, Literal

import typer

from workbench.commands import config_check, config_plan
from workbench.commands.app import COMMANDS
from workbench.commands.common import options
from workbench.commands.common.group import command_app
from workbench.commands.common.output import out, print_findings, print_json
from workbench.config.document import dump
from workbench.config.edit import set_value
from workbench.config.json_schema import SCHEMA_FILE, json_schema, write_schema
from workbench.config.project import Override, Project, require_root
from workbench.ds.plan import Plan, make_plan
from workbench.ds.render import render as render_json
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import detect
from workbench.memory.fit import option_for
from workbench.memory.networks import workload_of
from workbench.models.shape import hidden_size_of
from workbench.views.text import literal

app = command_app(
    name="config",
    no_args_is_help=True,
    help=f"{COMMANDS['config']}\n\nExample: wb config set train.lr 1e-4",
)

KeyArgument = Annotated[str, typer.Argument(metavar="KEY", help="A dotted key, such as train.lr.")]


@app.command()
def show(stage: options.Stage = None, assignments: options.Set = None, as_json: options.Json = False) -> None:
    """Print every setting, defaults included.

    Example: wb config show --json
    """
    settings = options.load_project(assignments, stage=stage).settings.model_dump()
    if as_json:
        print_json(settings, indent=2)
    else:
        out.print(literal(dump(settings)), end="", soft_wrap=True)


@app.command()
def get(
    key: KeyArgument,
    stage: options.Stage = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Print one setting: text as it is, anything else as JSON.

    Example: wb config get train.lr
    """
    value = options.load_project(assignments, stage=stage).value(key)
    if isinstance(value, str) and not as_json:
        out.print(literal(value), soft_wrap=True)
    else:
        print_json(value)


def _check_deepspeed_json(project: Project) -> None:
    """Raise an error if the settings give no valid DeepSpeed JSON on this machine."""
    plan, _ = make_plan(project, detect())
    render_json(project, plan)


@app.command("set", context_settings={"ignore_unknown_options": True})  # so that -1 is a value
def set_(
    key: KeyArgument,
    value: Annotated[
        str | None, typer.Argument(metavar="VALUE", help="Written as in YAML. KEY=VALUE works too.")
    ] = None,
) -> None:
    """Change one setting. Comments are kept, and a wrong value is not written.

    Example: wb config set train.lr 1e-4
    """
    if value is None:
        key, equals, value = key.partition("=")
        if not equals:
            raise WorkbenchError("has no value", where=key, fix="Write wb config set KEY VALUE.")
    root = require_root()
    change = Override.parse(key, value, "config set")
    remaining = set_value(root, change, _check_deepspeed_json)
    out.print(literal(f"{key} = {json.dumps(change.value_from(root), default=str)}"), soft_wrap=True)
    if remaining:
        print_findings([Finding("warning", "still wrong", f"{remaining} {remaining.fix}")])


@app.command()
def schema(
    writes: Annotated[
        bool, typer.Option("--write", help="Save it in the project, and point wb.yaml's first line at it.")
    ] = False,
) -> None:
    """Print the JSON Schema with which editors complete and check wb.yaml.

    Example: wb config schema --write
    """
    if not writes:
        print_json(json_schema(), indent=2)
        return
    root = require_root()
    write_schema(root)
    out.print(literal(f"wrote {os.path.relpath(root / SCHEMA_FILE)}"), soft_wrap=True)


def _with_live_parameters(project: Project, plan: Plan) -> Plan:
    """Size ZeRO-3's limit on gathered weights as `wb config plan` does, if the model's sizes can be read."""
    try:
        fitted = option_for(project, workload_of(project), detect()).plan
    except WorkbenchError:
        return plan
    return replace(plan, live_parameters=fitted.live_parameters)


@app.command()
def render(
    dtype: options.Dtype = None,
    zero: options.Zero = None,
    role: Annotated[
        Literal["train", "eval"], typer.Option(metavar="train|eval", help="eval is for a frozen model.")
    ] = "train",
    stage: options.Stage = None,
    assignments: options.Set = None,
    # The output is always JSON. The flag is accepted because the other commands have it.
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Print the DeepSpeed JSON that training would use on this machine.

    Example: wb config render --dtype bf16 --zero 3
    """
    project = options.load_project(assignments, stage=stage, dtype=dtype, zero=zero)
    plan, plan_findings = make_plan(project, detect())
    if plan.device == "cuda" and plan.zero_stage == 3:
        plan = _with_live_parameters(project, plan)
    config, findings = render_json(project, plan, role, hidden_size=hidden_size_of(project))
    if role == "train":
        print_findings([*plan_findings, *findings])
    print_json(config, indent=2)


app.command()(config_check.check)
app.command()(config_plan.plan)
