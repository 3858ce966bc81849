"""Hugging Face data sets, named NAME[:CONFIG][@SPLIT], through the optional `datasets` package."""

import os
import re
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Place

_PARTS = re.compile(r"(.+?)(?::([\w.-]+))?(?:@([\w.-]+))?", re.DOTALL)
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|te?xt|md|gz|xlsx?)$", re.IGNORECASE)


def _parts(project: Project, name: str) -> tuple[str, str | None, str | None]:
    match = _PARTS.fullmatch(name)
    if match is None or os.path.exists(project.path(name)):
        return name, None, None
    return match[1], match[2], match[3]


def _was_saved_to_disk(project: Project, name: str) -> bool:
    return any(os.path.isfile(project.path(name) / mark) for mark in ("state.json", "dataset_dict.json"))


def is_data_set(project: Project, name: str) -> bool:
    base = _parts(project, name)[0]
    path = project.path(base)
    if os.path.isdir(path):
        card = path / "README.md"
        # A card's header says which files make which split, so the folder is not just a heap of files.
        has_card = card.is_file() and re.match(rb"---\s.*^configs:", card.read_bytes(), re.DOTALL | re.M)
        return bool(has_card) or base != name or _was_saved_to_disk(project, base)
    looks_remote = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base) and not _FILE_ENDING.search(base)
    return bool(looks_remote) and not os.path.exists(path.parent)


def load(project: Project, name: str, where: Place, for_evaluation: bool) -> Any:
    try:
        import datasets
    except ImportError:
        raise WorkbenchError(
            f"{name} is not a file, and reading it as a Hugging Face data set needs the `datasets` package",
            where=where,
            fix="Check the path, or run: pip install datasets",
        ) from None
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    base, config, split = _parts(project, name)
    location = str(project.path(base)) if project.path(base).is_dir() else base
    try:
        if _was_saved_to_disk(project, base):
            splits = datasets.load_from_disk(location, keep_in_memory=False)
        else:
            splits = datasets.load_dataset(location, config, keep_in_memory=False)
    except Exception as error:  # the library's errors share no base class
        raise WorkbenchError(
            f"{name} is not a file, nor a data set that loads: {str(error.__cause__ or error)[:400]}",
            where=where,
            fix="Check the path, or write the data set as OWNER/NAME[:CONFIG][@SPLIT].",
        ) from None
    if not isinstance(splits, dict):
        splits = {split or "train": splits} if not for_evaluation else {split or "test": splits}
    wanted = [split] if split else ["validation", "test"] if for_evaluation else ["train"]
    for candidate in wanted:
        if candidate in splits:
            return splits[candidate]
    raise WorkbenchError(
        f"{name} has no split {' or '.join(wanted)}",
        where=where,
        fix=f"End the name with one of {', '.join(f'@{known}' for known in splits)}.",
    )
