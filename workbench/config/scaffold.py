"""The files of a new project."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from workbench.config import starter
from workbench.config.document import Document
from workbench.config.project import FILE_NAME, Override
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.files import write_text

RECIPES = {
    "sft": ("data/train.jsonl", starter.conversations),
    "pretrain": ("data/train.txt", starter.harbour_log),
    "dpo": ("data/preferences.jsonl", starter.preferences),
    "rlhf": ("data/preferences.jsonl", starter.preferences),
    "grpo": ("data/prompts.jsonl", starter.sums),
}
_COMMENT_COLUMN = 30


def _line(key: str, value: str, comment: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./:-]*\w", value) and Document(value, key).values == value
    return (
        f"{key}: {value if is_plain else json.dumps(value, ensure_ascii=False)} ".ljust(_COMMENT_COLUMN)
        + f"# {comment}"
    )


def refuse_existing(root: Path) -> None:
    if (root / FILE_NAME).exists():
        raise WorkbenchError(
            "already exists, and is never overwritten",
            where=root / FILE_NAME,
            fix="Change it with `wb config set`, or give another folder.",
        )


def scaffold(
    root: Path,
    recipe: str,
    settings: Settings,
    own_data: bool,
    check: str | None = None,
    imported: Sequence[Override] = (),
) -> dict[str, bool]:
    """Returns each file's name, and whether it was written rather than found there.

    `check` is the built-in reward that suits the answers in the user's prompts, if they have any.
    """
    templates = Environment(
        loader=PackageLoader("workbench.templates", "project"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    starter_name, starter_text = RECIPES[recipe]
    files = {} if own_data else {starter_name: starter_text()}
    files[".gitignore"] = templates.get_template("gitignore").render()
    if recipe == "grpo" and own_data and not check:
        files["rewards.py"] = templates.get_template("rewards.py.j2").render()
    template = templates.select_template([f"{recipe}.yaml.j2", "wb.yaml.j2"])
    text = template.render(
        line=_line,
        recipe=recipe,
        model=settings.model,
        dtype=settings.dtype,
        data=settings.data.train if own_data else starter_name,
        tiny=settings.model == "tiny",  # it starts from nothing, so it takes high rates
        starter=not own_data,
        check=check,
        has_overrides=any(override.key[:2] == ("deepspeed", "overrides") for override in imported),
    )
    for override in imported:
        text = Document(text, FILE_NAME).with_value(override.key, override.value)
    files[FILE_NAME] = text
    written = {name: not (root / name).exists() for name in files}
    for name in filter(written.get, files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_text(root / name, files[name])
    return written
