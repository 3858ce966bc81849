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
from workbench.config.project import FILE_NAME, Override, Project, build, exists_from_here
from workbench.config.root import find_root
from workbench.config.scaffold import RECIPES, refuse_existing, scaffold
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding
from workbench.models.locate import locate_model
from workbench.views.text import literal

app = command_app()

_QUESTIONS = {
    "recipe": ("Recipe: sft (answers), pretrain (text), dpo or rlhf (preferences), grpo (rewards)", "sft"),
    "model": ("Model: a Hugging Face name, a folder, or tiny", Settings().model),
    "dtype": ("Dtype: auto, fp32, bf16 or fp16", "auto"),
    "data": ("Your data file, or Enter for starter data", ""),
}
# The first is the one that is chosen for such data.
_RECIPES_FOR = {
    "text": ["pretrain", "sft"],
    "conversations": ["sft"],
    "pairs": ["dpo", "rlhf"],
    "prompts": ["grpo"],
}


def _check(root: Path, flags: dict[str, str]) -> Project:
    data, recipe = flags.get("data", ""), flags.get("recipe", "sft").strip().lower()
    if recipe not in RECIPES:
        match = nearest(recipe, RECIPES)
        fix = f"Did you mean {match}?" if match else f"Use one of {', '.join(RECIPES)}."
        raise WorkbenchError(f"there is no recipe {recipe!r}", where="--recipe", fix=fix)
    is_hub_name = data.count("/") == 1 and not Path(data).suffix and not Path(data).parent.exists()
    if data and not exists_from_here(data) and not is_hub_name:
        raise WorkbenchError(f"no file {data}", where="--data", fix="Give its path from the current folder.")
    settings = {flag: value for flag, value in flags.items() if flag != "recipe"}
    here = find_root() or Path.cwd()
    if settings.get("model", "").startswith("run:") and here != root:  # the new project has no such run
        current = build(here, Document("", FILE_NAME), options.overrides(model=settings["model"]))
        settings["model"] = os.path.relpath(locate_model(current))
    return build(root, Document("", FILE_NAME), options.overrides(None, **settings))


def _suit(flags: dict[str, str]) -> tuple[str, str | None]:
    """The recipe, and the reward that the data allows. Data that does not suit may only lack a setting."""
    from workbench.data.sniffing import sniff

    data, asked = flags.get("data", ""), flags.get("recipe", "").strip().lower()
    recipe = asked or ("pretrain" if data.lower().endswith(".txt") else "sft")
    if not data or not exists_from_here(data):
        return recipe, None
    try:
        found = sniff(_check(Path.cwd(), flags), "dpo" if recipe == "rlhf" else recipe)
    except WorkbenchError as error:
        print_findings([Finding("warning", error.where, error.message, error.fix)])
        return recipe, None
    suited = _RECIPES_FOR[found.kind]
    if not asked:
        print_findings([Finding("note", data, f"holds {found.kind}, so the recipe is {suited[0]}")])
        return suited[0], found.check
    if asked not in suited:
        fix = (
            f"Name its columns in data.columns, or delete {FILE_NAME} and use --recipe {' or '.join(suited)}."
        )
        print_findings([Finding("warning", data, f"holds {found.kind}, which {asked} cannot train on", fix)])
    return asked, found.check


def _imported(path: Path, flags: dict[str, str]) -> list[Override]:
    from workbench.ds.lint.importing import settings_from

    overrides, findings = settings_from(path.expanduser())
    print_findings(findings)
    return [override for override in overrides if not ("dtype" in flags and override.key == ("dtype",))]


def _ask(root: Path) -> dict[str, str]:
    answers: dict[str, str] = {}
    for flag, (question, default) in _QUESTIONS.items():
        while answer := typer.prompt(question, default=default, show_default=bool(default)).strip():
            try:
                _check(root, answers | {flag: answer})
            except WorkbenchError as error:
                print_error(WorkbenchError(error.message, fix=error.fix))
            else:
                answers[flag] = answer
                break
    return answers


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")] = Path(),
    recipe: Annotated[
        str | None,
        typer.Option(metavar="|".join(RECIPES), help="Default: what suits --data, or sft."),
    ] = None,
    model: options.Model = None,
    dtype: options.Dtype = None,
    data: options.Data = None,
    deepspeed_file: Annotated[
        Path | None,
        typer.Option("--from-deepspeed", metavar="FILE", help="Take over a DeepSpeed JSON's values."),
    ] = None,
) -> None:
    """Scaffold a project that trains as it stands. In a terminal and with no flags, it asks.

    Example: wb init my-project --data chats.jsonl
    """
    root = Path(os.path.abspath(folder))
    refuse_existing(root)
    given = {"recipe": recipe, "model": model, "dtype": dtype, "data": data}
    flags = {flag: value for flag, value in given.items() if value is not None}
    if not (flags or deepspeed_file) and sys.stdin.isatty() and sys.stdout.isatty():
        flags = _ask(root)
    settings = _check(root, flags).settings
    imported = _imported(deepspeed_file, flags) if deepspeed_file else []
    recipe, check = _suit(flags)
    for name, written in scaffold(root, recipe, settings, "data" in flags, check, imported).items():
        advice = "; add runs/ and .wb/ to it" if name == ".gitignore" else "; training will use it"
        line = f"wrote {folder / name}" if written else f"kept {folder / name} as it is{advice}"
        out.print(literal(line), soft_wrap=True)
    change_folder = "" if root == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    out.print(literal("\nNext: ") + literal(f"{change_folder}wb train", "bold"), soft_wrap=True)
