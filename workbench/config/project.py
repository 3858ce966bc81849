"""A project: its folder, and its settings once the command line has had its say."""

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic import ValidationError

from workbench.config.document import Document, Key, dotted, put
from workbench.config.explain import explain, suggest_key
from workbench.config.layers import layered
from workbench.config.links import check_links, with_stand_ins
from workbench.config.origins import place_of
from workbench.config.root import FILE_NAME, find_root
from workbench.config.schema import Settings, keys_with
from workbench.config.stages import within_stage
from workbench.config.traits import PATH
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Place


@dataclass(frozen=True)
class Override:
    key: Key
    value: Any
    flag: str
    typed: bool = True
    """On a command line, where paths start from the current folder."""
    in_file: bool = False
    """As if written in wb.yaml, where a stage's own value beats it."""

    @classmethod
    def parse(cls, key: str, text: str, flag: str) -> "Override":
        parts = tuple(key.strip().split("."))
        # A name such as `2024`, `*.jsonl` or `a #1.json` is not YAML, and must stay as typed.
        is_name = _is_path(parts) and text != "null" and not text.startswith("[")
        return cls(parts, text if is_name else Document(text, flag).values, flag)

    def value_from(self, root: Path) -> Any:
        """The value, with paths made relative to the project."""
        return _rebase(self.value, root) if self.typed and _is_path(self.key) else self.value


def _is_path(key: Key) -> bool:
    return dotted(within_stage(key)) in keys_with(PATH)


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
    origins: dict[Key, Place] = field(default_factory=dict)
    stage: str | None = None
    """The stage of wb.yaml that these settings are for."""
    day: date = field(default_factory=date.today)
    """For a chat template that writes the date. A resumed run keeps the one that it began on."""
    short_floats: bool = True
    """False for a run that began by reading a float32 0.1 as 0.10000000149011612, and must go on so."""

    def where(self, key: str) -> Place:
        """Where a setting got its value, for messages: `wb.yaml:12: train.lr` or `--set: train.lr`."""
        return place_of(self.origins, tuple(key.split(".")))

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

    def changed(self, changes: dict[str, Any]) -> "Project":
        """With other values for these dotted keys."""
        values = self.settings.model_dump()
        for key, value in changes.items():
            put(values, tuple(key.split(".")), value)
        return replace(self, settings=Settings.model_validate(values))

    def links(self, stages: Iterable[str]) -> dict[str, str]:
        """The keys that say `run:STAGE` for one of these stages, each with that stage."""
        by_value = {f"run:{stage}": stage for stage in stages}
        keys = ["model", *self.settings.spec.model_keys]
        return {key: by_value[value] for key in keys if (value := self.value(key)) in by_value}

    def path(self, name: str) -> Path:
        return self.root / os.path.expanduser(name)

    @property
    def cache(self) -> Path:
        """The folder to write what can be made again into: tokens, and the built-in model.

        It is the project's `.wb/`. Outside a project, or where `.wb/` is read-only or cannot be made, it is
        the user's cache folder.
        """
        local = self.root / ".wb"
        folders = [folder for folder in (local, local / "tokens") if os.path.isdir(folder)] or [self.root]
        if (self.root / FILE_NAME).is_file() and all(os.access(folder, os.W_OK) for folder in folders):
            return local
        return user_cache_path("wb")

    @property
    def runs(self) -> Path:
        return self.root / "runs"


def require_root() -> Path:
    root = find_root()
    if root is None:
        below = [path.parent.name for path in sorted(Path.cwd().glob(f"*/{FILE_NAME}"))]
        nearby = f" ({', '.join(below[:5])})" if below else ""
        raise WorkbenchError(
            f"no {FILE_NAME} here or in a folder above",
            where=Path.cwd(),
            fix=f"Change to a project's folder{nearby}, or make one with `wb init`.",
        )
    return root


@lru_cache(1)  # a launch asks for the same text several times
def parsed(text: str) -> Document:
    return Document(text, FILE_NAME)


def read_document(root: Path) -> Document:
    text = read_settings_text(root / FILE_NAME)
    if not text.strip():  # more likely lost than meant, and the defaults would train something else
        raise WorkbenchError("is empty", where=FILE_NAME, fix="Restore it, or delete it and run `wb init`.")
    return parsed(text)


def build(
    root: Path, document: Document, overrides: Sequence[Override] = (), stage: str | None = None
) -> Project:
    rebased = [replace(override, value=override.value_from(root)) for override in overrides]
    values, origins = layered(document, rebased, stage)
    try:
        return Project(root, Settings.model_validate(values), origins, stage)
    except ValidationError as error:
        raise explain(error, values, lambda key: place_of(origins, key)) from None


def build_stages(root: Path, document: Document, overrides: Sequence[Override] = ()) -> dict[str, Project]:
    """Each stage in order, with `run:STAGE` as it is written. Empty if there are none."""
    whole = build(root, document, overrides)
    stages = {name: build(root, document, overrides, name) for name in whole.settings.stages}
    check_links(stages)
    return stages


def file_settings(root: Path, stage: str | None = None) -> Settings | None:
    """What wb.yaml says on its own, if it is right without the command line."""
    try:
        return build(root, read_document(root), stage=stage).settings
    except (WorkbenchError, FileNotFoundError):
        return None


def _source(required: bool) -> tuple[Path, Document]:
    root = require_root() if required else find_root()
    return (root, read_document(root)) if root else (Path.cwd(), Document("", FILE_NAME))


def load(overrides: Sequence[Override] = (), *, required: bool = True, stage: str | None = None) -> Project:
    """The nearest project. If there is none and none is required: defaults, in the current folder."""
    return build(*_source(required), overrides, stage)


def load_stages(
    overrides: Sequence[Override] = (), *, required: bool = True, stage: str | None = None
) -> list[Project]:
    """All that would be trained: each stage, or the one asked for, or the project itself if it has none.

    They can be examined before anything has run, since `run:STAGE` is replaced by a stand-in.
    """
    root, document = _source(required)
    asked = build(root, document, overrides, stage)
    stages = with_stand_ins(build_stages(root, document, overrides))
    return [stages[stage]] if stage else list(stages.values()) or [asked]
