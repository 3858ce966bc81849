"""Finds each source's store by what it was made from, and makes the missing ones, once."""

import hashlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from workbench.config.project import Project
from workbench.config.schema import keys_with
from workbench.config.traits import SHAPES_TOKENS
from workbench.data.encoding import Encoder, Progress, open_reader
from workbench.data.sources import DataSource
from workbench.data.store import Store, is_whole
from workbench.data.tokenizer import chosen_template, tokenizer_files
from workbench.errors import WorkbenchError
from workbench.files import atomic
from workbench.models.config import model_folder

# A smaller source is read whole even for a preview, so that training finds it done.
_LARGE_BYTES = 16 << 20


def stores_folder(cache: Path) -> Path:
    return cache / "tokens"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_source(source: DataSource) -> str:
    files = [(file.name, digest_file(file.path)) for file in source.files]
    return digest([source.name, files, source.ignored, source.columns])


def _digest_tokenizer(folder: Path) -> str:
    return digest([(path.name, digest_file(path)) for path in tokenizer_files(folder)])


def _writes_the_date(template: str | None, model_files: Path) -> bool:
    """As Llama 3.2's template does, in its system prompt."""
    own = [*model_files.glob("tokenizer_config.json"), *model_files.glob("chat_template.*")]
    texts = [template.encode()] if template else map(Path.read_bytes, own)
    return any(b"strftime_now" in text for text in texts)


def _recipe(project: Project, model_files: Path) -> list[Any]:
    """All that decides the tokens besides the data and the tokenizer, this package's own code included."""
    code = [digest_file(path) for path in sorted(Path(__file__).parent.glob("*.*")) if path.is_file()]
    settings = {key: project.value(key) for key in keys_with(SHAPES_TOKENS)}
    libraries = [version("transformers"), version("tokenizers")]
    objective, template = project.settings.objective, chosen_template(project)
    day = str(project.day) if objective != "pretrain" and _writes_the_date(template, model_files) else None
    return [code, libraries, settings, objective, template, day, project.short_floats]


def load_stores(
    project: Project, model: str, sources: list[DataSource], progress: Progress | None, most: int | None
) -> tuple[list[Store], Path]:
    """The sources' stores, and a tokenizer file that decodes them without transformers."""
    root, model_files = stores_folder(project.cache), model_folder(project, model)
    contents = [_digest_source(source) for source in sources]
    is_large = [sum(file.path.stat().st_size for file in source.files) > _LARGE_BYTES for source in sources]
    limits = [most if large else None for large in is_large]

    def locate() -> tuple[list[Path], Path]:
        recipe, tokenizer = _recipe(project, model_files), _digest_tokenizer(model_files)
        folders = [root / digest([recipe, tokenizer, *key]) for key in zip(contents, limits, strict=True)]
        return folders, root / f"{tokenizer}.json"

    folders, decoder = locate()
    if not (decoder.is_file() and all(map(is_whole, folders))):
        # Most faults show in the first rows, before the seconds that transformers takes.
        for source in sources:
            next(open_reader(project, source)[0].batches())
        encoder = Encoder(project, model)
        folders, decoder = locate()  # loading may have downloaded the tokenizer
        root.mkdir(parents=True, exist_ok=True)
        if not decoder.is_file():
            with atomic(decoder) as temporary:
                temporary.write_text(encoder.backend.to_str(), "utf-8")
        for source, folder, content, limit in zip(sources, folders, contents, limits, strict=True):
            with FileLock(folder.with_suffix(".lock")):
                if is_whole(folder):
                    continue
                for remains in (folder, *root.glob(f".{folder.name}.*")):
                    shutil.rmtree(remains, ignore_errors=True)
                with atomic(folder) as temporary:
                    temporary.mkdir()
                    encoder.encode(source, temporary, progress, limit)
                    if _digest_source(source) != content:
                        fix = "Run the command again once it is written."
                        raise WorkbenchError("changed while it was being read", where=source.name, fix=fix)
    return [Store(source.name, folder) for source, folder in zip(sources, folders, strict=True)], decoder
