"""Models on Hugging Face: their names, `OWNER/NAME@REVISION`, and fetching their files into its cache."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_NAME = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_REVISION = r"\w[\w.+-]*(?:/\w[\w.+-]*)*"
HUB_NAME = re.compile(rf"(?P<name>{_NAME})(?:@(?P<revision>{_REVISION}))?")
"""NAME or OWNER/NAME, perhaps followed by @ and a branch, a tag or a commit."""
COMMIT = re.compile(r"[0-9a-f]{40}")

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
"""What AutoProcessor reads besides the tokenizer's files."""

Listener = Callable[[str], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def split_revision(model: str) -> tuple[str, str | None]:
    """Return a Hugging Face name and its revision, or None if it has none. A folder is returned whole."""
    match = HUB_NAME.fullmatch(model)
    if match is None or os.path.isdir(model):
        return model, None
    return match["name"], match["revision"]


def at_revision(model: str, revision: str | None) -> str:
    """Return the name of a Hugging Face model at this revision. With None, return `model` as it is."""
    return f"{split_revision(model)[0]}@{revision}" if revision else model


def from_pretrained(kind: Any, model: str, **options: Any) -> Any:
    """Call `kind.from_pretrained`, which takes a revision apart from the name."""
    name, revision = split_revision(model)
    if revision:
        options["revision"] = revision
    return kind.from_pretrained(name, **options)


@contextmanager
def reporting_downloads(listener: Listener) -> Iterator[None]:
    """Within this context, `listener` is given a line of text whenever a download of weights has advanced."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def _progress_class(what: str) -> Any:
    """Return a progress bar for the Hub's client, or None, which keeps its own, if nobody listens."""
    listener = _listener.get()
    return _reporter_class(what, listener) if listener else None


def _reporter_class(what: str, listener: Listener) -> Any:
    from tqdm import tqdm

    bars: list[Any] = []  # the client may keep two for one file: for its transfer, and for writing it

    class Reporter(tqdm):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO())

        def display(self, *_: Any, **__: Any) -> None:
            if not any(bar is self for bar in bars):
                bars.append(self)
            done, total = max(bar.n for bar in bars), bars[0].total
            size = f" of {total / 1e6:,.0f}" if total else ""
            listener(f"Downloading {what}: {min(done, total or done) / 1e6:,.0f}{size} MB")

    return Reporter


def download(model: str, file: str, **options: Any) -> Path:
    """Return the path of one of the model's files in the cache, after fetching it if need be."""
    from huggingface_hub import hf_hub_download

    name, revision = split_revision(model)
    return Path(hf_hub_download(name, file, revision=revision, **options))


def cached_file(model: str, file: str) -> Path | None:
    """Return the path of one of the model's files if it is in the cache. This uses no network."""
    from huggingface_hub import try_to_load_from_cache

    if not HUB_NAME.fullmatch(model):
        return None
    name, revision = split_revision(model)
    cached = try_to_load_from_cache(name, file, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def download_optional(model: str, files: Iterable[str]) -> None:
    """Fetch those of `files` that the model has, if the Hub is within reach."""
    from huggingface_hub import errors, try_to_load_from_cache

    name, revision = split_revision(model)
    with suppress(errors.LocalEntryNotFoundError):
        for file in files:
            if try_to_load_from_cache(name, file, revision=revision) is None:  # it also knows what is absent
                with suppress(errors.RemoteEntryNotFoundError):
                    download(model, file)


def download_weights(model: str, candidates: Iterable[str]) -> Path | None:
    """Fetch the first of `candidates` that the model has and, if that is an index, each of its shards.

    Return its path, or None if the model has none of them. The errors of the Hub's client come through.
    """
    from huggingface_hub import errors

    from workbench.tensors.shards import weight_map

    name, _ = split_revision(model)
    unreachable = None
    for file in candidates:
        is_index = file.endswith(".json")
        progress = None if is_index else _progress_class(name)
        try:
            path = download(model, file, local_files_only=unreachable is not None, tqdm_class=progress)
        except errors.LocalEntryNotFoundError as error:
            unreachable = unreachable or error  # the cache may have the next, and is asked without waiting
            continue
        except errors.EntryNotFoundError:
            continue
        shards = sorted(set(weight_map(path).values())) if is_index else []
        commit = path.parent.name  # so that the shards land beside their index
        for number, shard in enumerate(shards, 1):
            progress = _progress_class(f"{name}, file {number} of {len(shards)}")
            download(at_revision(model, commit), shard, tqdm_class=progress)
        return path
    if unreachable:
        raise unreachable
    return None


def explain(error: Exception, model: str) -> tuple[str, str] | None:
    """Return the cause and the fix of an error of the Hub's client, or None if it is of no known kind."""
    from huggingface_hub import constants, errors

    name, revision = split_revision(model)
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated", "Accept its licence on Hugging Face, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        fix = "After the @, give one of its branches, tags or commits."
        return f"Hugging Face has no revision {revision} of it", fix
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "Hugging Face has no such model", "Check the name. A private model needs `hf auth login`."
    if isinstance(error, errors.LocalEntryNotFoundError):
        why = "while HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "or refused it"
        command = f"hf download {name}" + (f" --revision {revision}" if revision else "")
        return (
            f"Hugging Face cannot be reached {why}, and the cache in {constants.HF_HUB_CACHE} lacks it",
            f"Check the name and the network, or run `{command}` on a machine that shares this cache.",
        )
    return None
