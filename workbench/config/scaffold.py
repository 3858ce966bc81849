"""Writes the files of a new project, from a recipe and the templates in templates/project/."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from workbench.config.document import Document
from workbench.config.project import Override
from workbench.config.recipes import Recipe
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.objectives import OBJECTIVES

_COMMENT_COLUMN = 30


def _setting_line(key: str, value: str, comment: str) -> str:
    """Format `key: value  # comment`, quoting a value that YAML would not read back as the same text."""
    is_plain = re.fullmatch(r"[\w./][\w./:-]*\w", value) and Document(value, key).values == value
    written = value if is_plain else json.dumps(value, ensure_ascii=False)
    return f"{key}: {written} ".ljust(_COMMENT_COLUMN) + f"# {comment}"


def refuse_existing(root: Path) -> None:
    """Raise an error if `root` is a project already."""
    if (root / FILE_NAME).exists():
        raise WorkbenchError(
            "already exists, and is never overwritten",
            where=root / FILE_NAME,
            fix="Change it with `wb config set`, or give another folder.",
        )


def scaffold(
    root: Path,
    recipe: Recipe,
    settings: Settings,
    has_user_data: bool,
    reward_check: str | None = None,
    imported: Sequence[Override] = (),
) -> dict[str, bool]:
    """Write a project in `root`. Return each file's name with True, or False if it existed and was kept.

    `settings` gives the model, the dtype and the user's data file. `reward_check` is the built-in reward that
    suits the reference answers in that file, if it has any. `imported` holds settings taken from a DeepSpeed
    JSON.
    """
    templates = Environment(
        loader=PackageLoader("workbench.templates", "project"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    files = {}
    if not has_user_data:
        files[recipe.starter_file] = recipe.starter_text()
        files |= {name: generate() for name, generate in recipe.more_starter_files.items()}
    files[".gitignore"] = templates.get_template("gitignore").render()
    if recipe.needs_reward_rule and has_user_data and not reward_check:
        files["rewards.py"] = templates.get_template("rewards.py.j2").render()
    tiny = settings.model == "tiny"  # it starts from random weights, so it needs high learning rates
    for name in recipe.more_templates:
        if content := templates.get_template(name).render(tiny=tiny, starter=not has_user_data):
            files[name.removesuffix(".j2")] = content

    text = templates.get_template(recipe.template).render(
        line=_setting_line,
        objective=recipe.objective.name,
        objectives=list(OBJECTIVES),
        model=settings.model,
        dtype=settings.dtype,
        data=settings.data.train if has_user_data else recipe.starter_file,
        tiny=tiny,
        starter=not has_user_data,
        check=reward_check,
        has_overrides=any(override.key[:2] == ("deepspeed", "overrides") for override in imported),
    )
    for override in imported:
        text = Document(text, FILE_NAME).with_value(override.key, override.value)
    files[FILE_NAME] = text  # last, so that an interrupted `wb init` can be run again

    written = {}
    for name, content in files.items():
        path = root / name
        written[name] = not path.exists()
        if written[name]:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, content)
    return written
