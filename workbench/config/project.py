"""Loads a project: the folder that holds wb.yaml, and its validated settings.

The command line wins over the stage, and the stage wins over the rest of the file. Commands call `load` or
`load_stages`. Code that already has the folder and the text calls `build`.
"""

import glob
import os
import re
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
from workbench.config.layers import LayeredValues, place_of
from workbench.config.links import check_links, find_links
from workbench.config.root import FILE_NAME, find_root
from workbench.config.schema import Settings, keys_with, within_stage
from workbench.config.traits import PATH
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Place

_QUOTED = re.compile(r""""([^"\\]|\\.)*"|'([^']|'')*'""", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """A value that replaces the one in wb.yaml. Pipelines store these as JSON, under the fields' names."""

    key: Key
    value: Any
    flag: str
    """What errors name as the value's origin, such as `--set`."""
    typed: bool = True
    """Whether a path in `value` starts from the current folder, as when typed, and not from the project's."""
    in_file: bool = False
    """Whether it counts as written in wb.yaml, as for `wb config set`. A stage's value then wins over it."""

    @classmethod
    def parse(cls, key: str, text: str, flag: str) -> "Override":
        """Make an override from a dotted key and a value written in YAML, as in `--set KEY=TEXT`."""
        parts = tuple(key.strip().split("."))
        # A path such as `*.jsonl` or `a #1.json` is not YAML, and must stay as typed.
        if _is_path(parts) and text != "null" and not text.startswith("["):
            return cls(parts, text, flag)
        # Nor is a sentence such as `Review: {{ sentence }}`, unless it is quoted as a whole.
        if _is_prose(parts) and text != "null" and not _QUOTED.fullmatch(text):
            return cls(parts, text, flag)
        return cls(parts, Document(text, flag, at=parts).values, flag)

    def value_from(self, root: Path) -> Any:
        """Return the value, with any typed path made relative to the project's folder."""
        if self.typed and _is_path(self.key):
            return _relative_to_project(self.value, root)
        return self.value


def _is_path(key: Key) -> bool:
    return dotted(within_stage(key)) in keys_with(PATH)


def _is_prose(key: Key) -> bool:
    key = within_stage(key)
    return key == ("data", "system") or key[:-1] == ("data", "format")


def exists_from_here(name: str) -> bool:
    """Return whether a path or glob finds something from the current folder."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _relative_to_project(value: Any, root: Path) -> Any:
    """Rewrite the paths in `value`, which start from the current folder, to start from `root`."""
    if isinstance(value, list):
        return [_relative_to_project(item, root) for item in value]
    if isinstance(value, dict) and "path" in value:  # a data source, written with its options
        return value | {"path": _relative_to_project(value["path"], root)}
    # A value that names no file is left alone, since it may be a Hugging Face name or run:NAME. So is `tiny`,
    # which means wb's small built-in model even if a folder has that name.
    if not isinstance(value, str) or value == "tiny" or not exists_from_here(value):
        return value
    path = os.path.expanduser(value)
    absolute = Path(os.path.abspath(path))
    if absolute.is_relative_to(root):
        return str(absolute.relative_to(root))
    return path if os.path.isabs(path) else os.path.relpath(absolute, root)


@dataclass(frozen=True)
class Project:
    """A project's folder with one set of validated settings: the file's, or one stage's."""

    root: Path
    """The folder that holds wb.yaml. Outside any project, the current folder."""
    settings: Settings = field(default_factory=Settings)
    origins: dict[Key, Place] = field(default_factory=dict)
    """The line or flag that set each key. A key that has its default is absent."""
    stage: str | None = None
    """The name of the entry under `stages:` that these settings are for, if any."""
    day: date = field(default_factory=date.today)
    """The date for a chat template that writes one. A resumed run keeps the date on which it began."""
    short_floats: bool = True
    """Whether a float32 in a data file is read by its shortest digits: 0.1, not 0.10000000149011612.
    It is False only to resume a run that began with the long digits."""
    as_prompted: bool = True
    """Whether a chat is tokenized as the model is prompted, with its row's `chat_template_kwargs`.
    It is False only for a run that began on the text that the template writes for finished turns."""
    detects_labels: bool = True
    """Whether a column that labels completions as good or bad is found without being named.
    It is False only for a run that began on all the rows of such a file."""
    corrects_rows: bool = True
    """Whether rows go through `data/dialects.py`, and links, Markdown fences and a text's own EOS are heeded.
    It is False only for a run that began without that."""

    def where(self, key: str) -> Place:
        """Return where a setting got its value: `wb.yaml:12: train.lr` or `--set: train.lr`."""
        return place_of(self.origins, tuple(key.split(".")))

    def value(self, key: str) -> Any:
        """Return the setting with this dotted key, as plain data. A number in the key indexes a list."""
        value: Any = self.settings.model_dump()
        parts = tuple(key.split("."))
        for depth, part in enumerate(parts, 1):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            if not isinstance(value, dict) or part not in value:
                fix = suggest_key(parts[:depth], self.settings.objective)
                raise WorkbenchError("unknown key", where=key, fix=fix)
            value = value[part]
        return value

    def changed(self, changes: dict[str, Any]) -> "Project":
        """Return a copy with other values for these dotted keys. The values must be valid."""
        values = self.settings.model_dump()
        for key, value in changes.items():
            put(values, tuple(key.split(".")), value)
        return replace(self, settings=Settings.model_validate(values))

    def with_tokens_of(self, earlier: "Project | None") -> "Project":
        """Also add the tokens that an earlier stage adds, whose starting model stands in for its result."""
        if earlier is None or not earlier.settings.data.add_tokens:
            return self
        tokens = [*earlier.settings.data.add_tokens, *self.settings.data.add_tokens]
        return self.changed({"data.add_tokens": list(dict.fromkeys(tokens))})

    def links(self, stages: Iterable[str]) -> dict[str, str]:
        """Map each dotted key whose value is `run:STAGE`, for one of these stages, to that stage."""
        return find_links(self.settings, stages)

    def path(self, name: str) -> Path:
        """Resolve a path from the settings, which is relative to the project's folder unless absolute."""
        return self.root / os.path.expanduser(name)

    @property
    def cache(self) -> Path:
        """The folder for what can be made again: tokens, and the built-in model.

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
        """The folder that holds one folder for each run."""
        return self.root / "runs"


def require_root() -> Path:
    """Return the nearest project's folder, or raise an error that names any projects just below here."""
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
def parse_cached(text: str) -> Document:
    """Parse the text of a wb.yaml. The result is shared between callers, so it must not be changed."""
    return Document(text, FILE_NAME)


def read_document(root: Path) -> Document:
    """Read and parse the wb.yaml in `root`, without validating it."""
    text = read_settings_text(root / FILE_NAME)
    if not text.strip():  # an empty file is probably an accident, so do not train with the defaults
        raise WorkbenchError("is empty", where=FILE_NAME, fix="Restore it, or delete it and run `wb init`.")
    return parse_cached(text)


def build(
    root: Path, document: Document, overrides: Sequence[Override] = (), stage: str | None = None
) -> Project:
    """Apply a stage, if one is given, and the overrides to `document`, and validate the result."""
    layered = LayeredValues(document)
    after_stage = []
    for override in overrides:
        key = override.key
        if override.in_file:
            layered.set(key, override.value_from(root), override.flag)
        elif key[0] == "stages":
            if len(key) > 2 and isinstance(layered.values.get("stages"), dict):
                layered.require_stage(str(key[1]), override.flag)  # or a typo would add a stage
            layered.set(key, override.value_from(root), override.flag)
        else:
            after_stage.append(override)
    layered.check_stages()
    if stage is not None:
        layered.apply_stage(stage)
    for override in after_stage:
        layered.set(override.key, override.value_from(root), override.flag)
    try:
        return Project(root, Settings.model_validate(layered.values), layered.origins, stage)
    except ValidationError as error:
        raise explain(error, layered.values, layered.where) from None


def build_stages(root: Path, document: Document, overrides: Sequence[Override] = ()) -> dict[str, Project]:
    """Build every stage, in order, so that each can be examined before any has run. Empty if there are none.

    The model that `run:STAGE` names does not exist yet, so the link is replaced by a stand-in: the model that
    STAGE starts from, which has the same shape and tokenizer but for the tokens that STAGE adds.
    """
    names = build(root, document, overrides).settings.stages
    as_written = {name: build(root, document, overrides, name) for name in names}
    check_links(as_written)
    stages: dict[str, Project] = {}
    for name, project in as_written.items():
        stand_ins = {key: stages[linked].settings.model for key, linked in project.links(stages).items()}
        linked = project.links(stages).get("model")
        stages[name] = project.changed(stand_ins).with_tokens_of(stages[linked] if linked else None)
    return stages


def file_settings(root: Path, stage: str | None = None) -> Settings | None:
    """Return what wb.yaml says without any command line, or None if the file is missing or invalid."""
    try:
        return build(root, read_document(root), stage=stage).settings
    except (WorkbenchError, FileNotFoundError):
        return None


def _nearest_project(required: bool) -> tuple[Path, Document]:
    root = require_root() if required else find_root()
    if root is None:
        return Path.cwd(), Document("", FILE_NAME)
    return root, read_document(root)


def load(overrides: Sequence[Override] = (), *, required: bool = True, stage: str | None = None) -> Project:
    """Load the nearest project. If there is none and none is required, use defaults in the current folder."""
    root, document = _nearest_project(required)
    return build(root, document, overrides, stage)


def load_stages(
    overrides: Sequence[Override] = (), *, required: bool = True, stage: str | None = None
) -> list[Project]:
    """Load all that would be trained: the given stage, else every stage, else the project itself.

    Each `run:STAGE` is replaced by a stand-in, as in `build_stages`.
    """
    root, document = _nearest_project(required)
    project = build(root, document, overrides, stage)  # this also refuses a stage that does not exist
    stages = build_stages(root, document, overrides)
    if stage:
        return [stages[stage]]
    return list(stages.values()) or [project]
