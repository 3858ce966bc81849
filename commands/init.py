"""`wb init`: creates a project, from flags or by asking."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from workbench.commands.common import options
from workbench.commands.common.group import command_app
from workbench.commands.common.output import out, print_error, print_findings
from workbench.config.document import Document
from workbench.config.json_schema import SCHEMA_FILE, write_schema
from workbench.config.project import Override, Project, build, exists_from_here
from workbench.config.recipes import (
    DEFAULT_RECIPE,
    RECIPES,
    Recipe,
    describe_recipes,
    find_recipe,
    recipe_by_file_name,
    recipes_for,
)
from workbench.config.root import FILE_NAME, find_root
from workbench.config.scaffold import refuse_existing, scaffold
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.locate import locate_model
from workbench.views.text import literal

app = command_app()

# For each flag, the question that asks for it and the default answer.
_QUESTIONS = {
    "recipe": (f"Recipe: {describe_recipes()}", DEFAULT_RECIPE.name),
    "model": ("Model: a Hugging Face name, a folder, or tiny", Settings().model),
    "dtype": ("Dtype: auto, fp32, bf16 or fp16", "auto"),
    "data": ("Your data file, or Enter for starter data", ""),
}


def _could_be_hub_name(data: str) -> bool:
    """Return whether `data` has the form OWNER/NAME, and is not a mistyped path in a folder that exists."""
    return data.count("/") == 1 and not Path(data).suffix and not Path(data).parent.exists()


def _project_from(root: Path, flags: dict[str, str]) -> Project:
    """Check the flags, and return the project that they describe, with its paths relative to `root`."""
    values = dict(flags)
    find_recipe(values.pop("recipe", DEFAULT_RECIPE.name))
    data = values.get("data", "")
    if data and not exists_from_here(data) and not _could_be_hub_name(data):
        raise WorkbenchError(f"no file {data}", where="--data", fix="Give its path from the current folder.")
    here = find_root() or Path.cwd()
    if values.get("model", "").startswith("run:") and here != root:
        # The run belongs to the current project, so the new one has to name its model by path.
        current = build(here, Document("", FILE_NAME), options.overrides(model=values["model"]))
        values["model"] = os.path.relpath(locate_model(current))
    return build(root, Document("", FILE_NAME), options.overrides(None, **values))


def _choose_recipe(flags: dict[str, str]) -> tuple[Recipe, str | None, list[Finding]]:
    """Return the recipe that was asked for or suits the data, the built-in reward that does, and findings.

    Data that cannot be read, or does not suit the recipe, is only a warning: it may just lack a setting.
    """
    from workbench.data.sniffing import sniff

    data = flags.get("data", "")
    recipe = find_recipe(flags["recipe"]) if "recipe" in flags else recipe_by_file_name(data)
    if not data or not exists_from_here(data):
        return recipe, None, []
    try:
        contents = sniff(_project_from(Path.cwd(), flags), recipe.objective.name)
    except WorkbenchError as error:
        return recipe, None, [Finding("warning", error.where, error.message, error.fix)]
    suitable = recipes_for(contents.kind)
    findings = []
    if "recipe" not in flags:
        recipe = suitable[0]
        findings.append(Finding("note", data, f"holds {contents.kind}, so the recipe is {recipe.name}"))
    elif recipe not in suitable:
        names = " or ".join(other.name for other in suitable)
        message = f"holds {contents.kind}, which {recipe.name} cannot train on"
        fix = f"Name its columns in data.columns, or delete {FILE_NAME} and use --recipe {names}."
        findings.append(Finding("warning", data, message, fix))
    return recipe, contents.check, findings


def _import_deepspeed_json(path: Path, flags: dict[str, str]) -> list[Override]:
    """Return the settings that stand for a DeepSpeed JSON. `--dtype` wins over the JSON's dtype."""
    from workbench.ds.importing import settings_from

    overrides, findings = settings_from(path.expanduser())
    print_findings(findings)
    if "dtype" in flags:
        return [override for override in overrides if override.key != ("dtype",)]
    return overrides


def _ask_for_flags(root: Path) -> dict[str, str]:
    """Ask each question until its answer is valid. An empty answer leaves the flag out."""
    answers: dict[str, str] = {}
    for flag, (question, default) in _QUESTIONS.items():
        while answer := typer.prompt(question, default=default, show_default=bool(default)).strip():
            try:
                _project_from(root, answers | {flag: answer})
            except WorkbenchError as error:
                print_error(WorkbenchError(error.message, fix=error.fix))  # without the name of the flag
            else:
                answers[flag] = answer
                break
    return answers


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")] = Path(),
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(RECIPES), help=f"Default: what suits --data, or {DEFAULT_RECIPE.name}."
        ),
    ] = None,
    model: options.Model = None,
    dtype: options.Dtype = None,
    data: options.Data = None,
    deepspeed_file: Annotated[
        Path | None,
        typer.Option("--from-deepspeed", metavar="FILE", help="Import the settings of a DeepSpeed JSON."),
    ] = None,
) -> None:
    """Create a project that is ready to train. In a terminal and with no flags, it asks questions.

    Example: wb init my-project --data chats.jsonl
    """
    root = Path(os.path.abspath(folder))
    refuse_existing(root)
    given = {"recipe": recipe, "model": model, "dtype": dtype, "data": data}
    flags = {flag: value for flag, value in given.items() if value is not None}
    if not (flags or deepspeed_file) and sys.stdin.isatty() and sys.stdout.isatty():
        flags = _ask_for_flags(root)
    settings = _project_from(root, flags).settings
    imported = _import_deepspeed_json(deepspeed_file, flags) if deepspeed_file else []
    chosen_recipe, reward_check, findings = _choose_recipe(flags)
    print_findings(findings)
    files = scaffold(root, chosen_recipe, settings, "data" in flags, reward_check, imported)
    write_schema(root)
    for name, was_written in (files | {SCHEMA_FILE: True}).items():
        if was_written:
            line = f"wrote {folder / name}"
        elif name == ".gitignore":
            line = f"kept {folder / name} as it is; add runs/ and .wb/ to it"
        else:
            line = f"kept {folder / name} as it is; training will use it"
        out.print(literal(line), soft_wrap=True)
    change_folder = "" if root == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    lead, command = "Next: ", "wb train"
    if any(finding.level == "warning" for finding in findings):
        lead, command = "Next, mend what the warning names, and then: ", "wb data preview"
    out.print(literal(f"\n{lead}") + literal(change_folder + command, "bold"), soft_wrap=True)
