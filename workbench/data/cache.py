"""The token cache: finds each source's store by a hash of all that it was made from, or makes it once."""

import ast
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from workbench.config.project import Project
from workbench.config.schema import keys_with
from workbench.config.traits import SHAPES_TOKENS
from workbench.data.dataset import cache_folders
from workbench.data.encoding import Encoder, Progress, open_reader
from workbench.data.sources import DataSource
from workbench.data.store import Store, is_intact
from workbench.data.tokenizer import BUILT_IN, built_in_template, chosen_template, tokenizer_files
from workbench.data.tool_schemas import tool_definitions
from workbench.errors import WorkbenchError
from workbench.files import atomic
from workbench.models.config import model_folder
from workbench.models.tiny import CHAT_TEMPLATE as TINY_TEMPLATE

# A source up to this size is read to its end even for a preview, so that training finds its store made.
_LARGE_BYTES = 16 << 20
# The code that decides tokens: this package, and `models`, which finds a model's tokenizer and its limits.
# Settings, and the table of objectives, enter the key by their values.
_CODE_FOLDERS = (Path(__file__).parent, Path(__file__).parent.with_name("models"))


def digest(value: Any) -> str:
    """Hash a value that JSON can hold to 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def digest_file(path: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def code_files() -> list[Path]:
    """List the source files and built-in templates that tokens depend on, those in subfolders included."""
    paths = [path for folder in _CODE_FOLDERS for path in sorted(folder.rglob("*"))]
    return [path for path in paths if path.is_file() and path.parent.name != "__pycache__"]


def load_stores(
    project: Project,
    model: str,
    sources: list[DataSource],
    progress: Progress | None,
    max_examples: int | None,
) -> tuple[list[Store], Path]:
    """Open the sources' stores, tokenizing those that are not cached.

    Also return a tokenizer file, with which the `tokenizers` library decodes them without transformers.
    With `max_examples`, a large source is read only that far, into a store that training never uses.
    """
    model_files = model_folder(project, model)
    source_digests = [_digest_source(source) for source in sources]
    limits = [max_examples if _is_large(source) else None for source in sources]

    def locate() -> tuple[list[Path], Path]:
        shared = _shared_key(project, model_files)
        tokenizer = _digest_tokenizer(model_files)
        folders = []
        for source_digest, limit in zip(source_digests, limits, strict=True):
            key = digest([shared, tokenizer, source_digest, limit])
            folders.append(_find_entry(project, key, is_intact))
        return folders, _find_entry(project, f"{tokenizer}.json", os.path.isfile)

    folders, tokenizer_file = locate()
    if not (tokenizer_file.is_file() and all(map(is_intact, folders))):
        # Most errors show in the first rows, so those are read before the seconds that transformers takes.
        for source in sources:
            reader, _ = open_reader(project, source)
            next(reader.batches())
        encoder = Encoder(project, model)
        folders, tokenizer_file = locate()  # loading may have downloaded the tokenizer's files
        if not tokenizer_file.is_file():
            tokenizer_file.parent.mkdir(parents=True, exist_ok=True)
            with atomic(tokenizer_file) as temporary:
                temporary.write_text(encoder.backend.to_str(), "utf-8")
        for source, folder, source_digest, limit in zip(
            sources, folders, source_digests, limits, strict=True
        ):
            if not is_intact(folder):
                _make_store(encoder, source, source_digest, folder, progress, limit)
    stores = [Store(source.name, folder) for source, folder in zip(sources, folders, strict=True)]
    return stores, tokenizer_file


def _find_entry(project: Project, name: str, is_usable: Callable[[Path], bool]) -> Path:
    """Return the path of a cache entry: where it is, or else where it is to be written."""
    paths = [cache / "tokens" / name for cache in cache_folders(project)]
    return next(filter(is_usable, paths), paths[0])


def _make_store(
    encoder: Encoder,
    source: DataSource,
    source_digest: str,
    folder: Path,
    progress: Progress | None,
    max_examples: int | None,
) -> None:
    """Write a store atomically. Of several processes that want the same one, only the first writes it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if is_intact(folder):
            return
        # A damaged store, and the temporary folders of writers that were killed.
        for leftover in (folder, *folder.parent.glob(f".{folder.name}.*")):
            shutil.rmtree(leftover, ignore_errors=True)
        with atomic(folder) as temporary:
            temporary.mkdir()
            encoder.encode(source, temporary, progress, max_examples)
            if _digest_source(source) != source_digest:
                fix = "Run the command again once it is written."
                raise WorkbenchError("changed while it was being read", where=source.name, fix=fix)


def _is_large(source: DataSource) -> bool:
    return sum(file.path.stat().st_size for file in source.files) > _LARGE_BYTES


def _digest_source(source: DataSource) -> str:
    files = [(file.name, digest_file(file.path)) for file in source.files]
    return digest([source.name, files, source.ignored, source.columns, source.as_prompts])


def _digest_tokenizer(folder: Path) -> str:
    return digest([(path.name, digest_file(path)) for path in tokenizer_files(folder)])


def _shared_key(project: Project, model_files: Path) -> dict[str, Any]:
    """Return all that decides the tokens, besides the source and the tokenizer's files."""
    spec = project.settings.spec
    template = chosen_template(project)
    uses_template = any(kind != "text" for kind in spec.data_kinds)
    depends_on_day = uses_template and _writes_the_date(template, model_files)
    return {
        "code": [digest_file(path) for path in code_files()],
        "libraries": [version("transformers"), version("tokenizers")],
        "settings": {key: project.value(key) for key in keys_with(SHAPES_TOKENS)},
        # Reading knows little else of the objective, so objectives of one kind share their stores.
        "data_kind": spec.data_kind,
        "template": template,
        "tools": [ast.dump(definition) for _, definition in tool_definitions(project)],
        "day": str(project.day) if depends_on_day else None,
        "short_floats": project.short_floats,
        "as_prompted": project.as_prompted,
        "detects_labels": project.detects_labels,
        "corrects_rows": project.corrects_rows,
        # A reward model is never prompted. Under wb's own templates that makes no difference.
        "is_scored": spec.head == "score" and not _is_own_template(template, model_files),
    }


def _is_own_template(template: str | None, model_files: Path) -> bool:
    """Tell whether the chat template is one that comes with wb."""
    path = model_files / "chat_template.jinja"
    if template is None and path.is_file():
        template = path.read_text("utf-8", "replace")
    return template in (TINY_TEMPLATE, *map(built_in_template, BUILT_IN))


def _writes_the_date(template: str | None, model_files: Path) -> bool:
    """Tell whether the chat template asks for today's date, as Llama 3.2's does for its system prompt."""
    if template:
        return "strftime_now" in template
    paths = [*model_files.glob("tokenizer_config.json"), *model_files.glob("chat_template.*")]
    return any(b"strftime_now" in path.read_bytes() for path in paths)
