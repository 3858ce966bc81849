"""A project: its folder, and its settings once the command line has had its say."""

import copy
import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic import ValidationError

from workbench.config.document import Document, Key, dotted, put
from workbench.config.explain import explain, suggest_key
from workbench.config.schema import PATH_KEYS, Settings
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text

FILE_NAME = "wb.yaml"


@dataclass(frozen=True)
class Override:
    key: Key
    value: Any
    flag: str
    typed: bool = True
    """On a command line, where paths start from the current folder."""

    @classmethod
    def parse(cls, key: str, text: str, flag: str) -> "Override":
        key = key.strip()
        # A name such as `2024`, `*.jsonl` or `a #1.json` is not YAML, and must stay as typed.
        is_name = key in PATH_KEYS and text != "null" and not text.startswith("[")
        return cls(tuple(key.split(".")), text if is_name else Document(text, flag).values, flag)

    def value_from(self, root: Path) -> Any:
        """The value, with paths made relative to the project."""
        return _rebase(self.value, root) if self.typed and dotted(self.key) in PATH_KEYS else self.value


def exists_from_here(name: str) -> bool:
    """Whether a path or glob finds something from the current folder."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _rebase(value: Any, root: Path) -> Any:
    if isinstance(value, list):
        return [_rebase(item, root) for item in value]
    if isinstance(value, dict):
        return {key: _rebase(item, root) if key == "path" else item for key, item in value.items()}
    if not isinstance(value, str) or value == "tiny":
        return value
    if not exists_from_here(value):
        return value
    path = os.path.expanduser(value)
    absolute = Path(os.path.abspath(path))
    if absolute.is_relative_to(root):
        return str(absolute.relative_to(root))
    return path if os.path.isabs(path) else os.path.relpath(absolute, root)


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings = field(default_factory=Settings)
    origins: dict[Key, str] = field(default_factory=dict)

    def where(self, key: str) -> str:
        """Where a setting got its value, for messages: `wb.yaml:12: train.lr` or `--set: train.lr`."""
        return _where(self.origins, tuple(key.split(".")))

    def value(self, key: str) -> Any:
        """A setting by its dotted key, as plain data."""
        value: Any = self.settings.model_dump()
        parts = tuple(key.split("."))
        for depth, part in enumerate(parts, 1):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            if not isinstance(value, dict) or part not in value:
                raise WorkbenchError("unknown key", where=key, fix=suggest_key(parts[:depth]))
            value = value[part]
        return value

    def path(self, name: str) -> Path:
        return self.root / os.path.expanduser(name)

    @property
    def cache(self) -> Path:
        """For what can be made again: tokens, and the built-in model."""
        return self.root / ".wb" if (self.root / FILE_NAME).is_file() else user_cache_path("wb")

    @property
    def runs(self) -> Path:
        return self.root / "runs"


def _where(origins: dict[Key, str], key: Key) -> str:
    for length in range(len(key), 0, -1):
        origin = origins.get(key[:length])
        # A key that the file leaves out has no line, even if its section has one.
        if origin and (length == len(key) or not origin.startswith(FILE_NAME)):
            return f"{origin}: {dotted(key)}"
    return dotted(key)


def find_root() -> Path | None:
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / FILE_NAME).is_file()), None)


def runs_folder() -> Path:
    """Found without reading wb.yaml, so that a typo there never hides a run."""
    return Project(find_root() or Path.cwd()).runs


def require_root() -> Path:
    root = find_root()
    if root is None:
        raise WorkbenchError(
            f"no {FILE_NAME} here or in a folder above",
            where=Path.cwd(),
            fix="Change to a project's folder, or make one with `wb init`.",
        )
    return root


def read_document(root: Path) -> Document:
    text = read_settings_text(root / FILE_NAME)
    if not text.strip():  # more likely lost than meant, and the defaults would train something else
        raise WorkbenchError("is empty", where=FILE_NAME, fix="Restore it, or delete it and run `wb init`.")
    return Document(text, FILE_NAME)


def build(root: Path, document: Document, overrides: Sequence[Override] = ()) -> Project:
    values = {} if document.values is None else copy.deepcopy(document.values)
    if not isinstance(values, dict):
        raise WorkbenchError("not a mapping", where=FILE_NAME, fix="Write one `key: value` a line.")
    origins = {key: f"{FILE_NAME}:{line}" for key, line in document.lines.items()}
    for override in overrides:
        put(values, override.key, override.value_from(root))
        origins = {key: at for key, at in origins.items() if key[: len(override.key)] != override.key}
        origins[override.key] = override.flag
        if override.key[0] not in Settings.model_fields:
            origins.setdefault(override.key[:1], override.flag)
    try:
        return Project(root, Settings.model_validate(values), origins)
    except ValidationError as error:
        raise explain(error, values, lambda key: _where(origins, key)) from None


def file_settings(root: Path) -> Settings | None:
    """What wb.yaml says on its own, if it is right without the command line."""
    try:
        return build(root, read_document(root)).settings
    except (WorkbenchError, FileNotFoundError):
        return None


def load(overrides: Sequence[Override] = (), *, required: bool = True) -> Project:
    """The nearest project. If there is none and none is required: defaults, in the current folder."""
    root = require_root() if required else find_root()
    if root is None:
        return build(Path.cwd(), Document("", FILE_NAME), overrides)
    return build(root, read_document(root), overrides)
