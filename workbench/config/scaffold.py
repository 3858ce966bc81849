"""The files of a new project."""

import json
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from workbench.config import starter
from workbench.config.document import Document
from workbench.config.project import FILE_NAME
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.files import write_text

RECIPES = {
    "sft": ("data/train.jsonl", starter.conversations),
    "pretrain": ("data/train.txt", starter.harbour_log),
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


def scaffold(root: Path, settings: Settings, own_data: bool) -> dict[str, bool]:
    """Returns each file's name, and whether it was written rather than found there."""
    templates = Environment(
        loader=PackageLoader("workbench.templates", "project"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    starter_name, starter_text = RECIPES[settings.objective]
    from_scratch = settings.model == "tiny"
    files = {} if own_data else {starter_name: starter_text()}
    files[".gitignore"] = templates.get_template("gitignore").render()
    files[FILE_NAME] = templates.get_template("wb.yaml.j2").render(
        line=_line,
        recipe=settings.objective,
        model=settings.model,
        dtype=settings.dtype,
        data=settings.data.train if own_data else starter_name,
        epochs=3 if from_scratch and not own_data else 1,
        lr="3.0e-3" if from_scratch else "2.0e-5",
    )
    written = {name: not (root / name).exists() for name in files}
    for name in filter(written.get, files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_text(root / name, files[name])
    return written
