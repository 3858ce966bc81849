"""Finds the files of the model that training began from, and says which are still true of the trained one.

A licence, a processor's settings or a SentencePiece model are. Weights in any format, and whatever describes
those weights or how they were made, are not.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path, PurePath

import huggingface_hub

from workbench.config.root import FILE_NAME
from workbench.data.tokenizer import tokenizer_files
from workbench.models.hub import cached_file, split_revision

_WEIGHTS = (
    "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.gguf", "*.ggml", "*.onnx",
    "*.onnx_data", "*.h5", "*.keras", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.npz", "*.npy", "*.pkl",
    "*.pb", "*.nemo", "*.pte", "*.engine", "*.llamafile", "*.ckpt.*", "*.tfevents.*", FILE_NAME,
)  # fmt: skip
"""Weights, pickles, training logs and the mark of a project. A subfolder that holds any is left out whole."""
_ABOUT_OTHER_WEIGHTS = (
    "*.index.json", "params.json", "adapter_config.json", "*quant*config.json", "recipe.yaml", "*.chk",
    "*.sha256", "*.md5", "sha256sums*", "*.sig", "readme*", "model_card*", "modelcard*", "modelfile",
    "trainer_state.json", "*_results.json", "latest", "zero_to_fp32.py",
    "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.mp4",
    "*.jsonl", "*.csv", "*.parquet", "*.arrow", "*.log",
)  # fmt: skip
"""Indexes, checksums, settings of other formats, scores, the model card's files, data and logs."""
_REWRITTEN = ("config.json", "generation_config.json")
_STANDARD = ("*processor_config.json", "licen[cs]e*", "notice*")
MAX_FILE_BYTES = 100_000_000
"""A larger file is taken for weights in a format that is not listed."""
_HUB_TIMEOUT_SECONDS = 10


def _matches(path: PurePath, patterns: Iterable[str]) -> bool:
    return any(fnmatch(path.name.lower(), pattern) for pattern in patterns)


def still_true(sizes: dict[PurePath, int]) -> list[PurePath]:
    """Of a model's files, given by relative path with their sizes, list those that training leaves true."""
    with_weights = {path.parts[0] for path in sizes if _matches(path, _WEIGHTS)}
    return sorted(
        path
        for path, size in sizes.items()
        if path.parts[0] not in with_weights
        and size <= MAX_FILE_BYTES
        and not _matches(path, _ABOUT_OTHER_WEIGHTS)
        and not any(part.startswith((".", "__pycache__")) for part in path.parts)
    )


@cache
def _download_the_rest(name: str, revision: str) -> None:
    """Fetch the small files that loading a Hub model did not need."""
    # The Hub may be out of reach, as on many compute nodes, and no failure here may cost a trained model.
    with suppress(Exception):
        listing = huggingface_hub.model_info(
            name, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS
        )
        for path in still_true({PurePath(file.rfilename): file.size or 0 for file in listing.siblings or []}):
            with suppress(huggingface_hub.errors.RemoteEntryNotFoundError):  # a mirror may hold only some
                huggingface_hub.hf_hub_download(name, path.as_posix(), revision=revision)


def source_folder(name: str | None) -> Path | None:
    """Return the folder with the files of a local or Hub model, or None if it is gone."""
    if not name:
        return None
    if os.path.isdir(name):
        return Path(name)
    config = cached_file(name, "config.json")
    if config is None:
        return None
    snapshot = config.parent
    _download_the_rest(split_revision(name)[0], revision=snapshot.name)
    return snapshot


def is_own_file(path: Path, folder: Path) -> bool:
    """Whether a file is the model's, and not a link that gives another of the user's files a model's name."""
    real = Path(os.path.realpath(path))
    is_in_hub_cache = real.parent.name == "blobs"
    is_own = real.name == path.name or is_in_hub_cache or real.is_relative_to(folder.resolve())
    return is_own and os.access(real, os.R_OK) and real.is_file()


def _sizes(folder: Path) -> dict[PurePath, int]:
    if (folder / FILE_NAME).exists():  # the other files of a project are its data and its runs
        paths = [path for path in folder.iterdir() if _matches(path, _STANDARD)]
    else:
        paths = list(folder.rglob("*"))
    return {path.relative_to(folder): path.stat().st_size for path in paths if is_own_file(path, folder)}


def copy_file(source: Path, target: Path) -> None:
    """Copy the contents alone: a file in Hugging Face's cache is a link, and may be read-only."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def copy_unchanged(source: Path, folder: Path) -> None:
    """Copy the files of `source` that are still true, except its configs and its tokenizer."""
    rewritten = {*tokenizer_files(source), *(source / name for name in _REWRITTEN)}
    for path in still_true(_sizes(source)):
        if source / path not in rewritten:
            copy_file(source / path, folder / path)
