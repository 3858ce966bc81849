"""Loads Hugging Face data sets, named NAME[:CONFIG][@SPLIT], through the optional `datasets` package."""

import os
import re
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Place

_NAME_CONFIG_SPLIT = re.compile(r"(.+?)(?::([\w.-]+))?(?:@([\w.-]+))?", re.DOTALL)
_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|te?xt|md|gz|zst|bz2|xz|xls[xm]?)$", re.IGNORECASE)
_CARD_WITH_CONFIGS = re.compile(rb"---\s.*^configs:", re.DOTALL | re.MULTILINE)


def _split_name(project: Project, name: str) -> tuple[str, str | None, str | None]:
    """Return the data set, config and split in `name`. A path that exists may hold `:` and `@` itself."""
    match = _NAME_CONFIG_SPLIT.fullmatch(name)
    if match is None or os.path.exists(project.path(name)):
        return name, None, None
    return match[1], match[2], match[3]


def _was_saved_to_disk(folder: Path) -> bool:
    return any(os.path.isfile(folder / marker) for marker in ("state.json", "dataset_dict.json"))


def _has_data_set_card(folder: Path) -> bool:
    """Whether a README's header says which files make which split, so that they must not all be read."""
    card = folder / "README.md"
    return card.is_file() and bool(_CARD_WITH_CONFIGS.match(card.read_bytes()))


def is_data_set(project: Project, name: str) -> bool:
    """Tell, without the network, whether `name` is for `datasets` to load and not a path to plain files."""
    base, _, _ = _split_name(project, name)
    path = project.path(base)
    if os.path.isdir(path):
        names_config_or_split = base != name
        return _has_data_set_card(path) or names_config_or_split or _was_saved_to_disk(path)
    if not _OWNER_AND_NAME.fullmatch(base) or _FILE_SUFFIX.search(base):
        return False
    # `data/trian` is a typo if the folder `data` exists, and OWNER/NAME otherwise.
    return not os.path.exists(path.parent)


def load(project: Project, name: str, where: Place, for_evaluation: bool) -> Any:
    """Return one split of a data set, as a memory-mapped `datasets.Dataset`.

    If `name` gives no split, it is `train`; or, for evaluation, `validation` or else `test`.
    """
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
    base, config, split = _split_name(project, name)
    folder = project.path(base)
    location = str(folder) if folder.is_dir() else base
    try:
        if _was_saved_to_disk(folder):
            splits = datasets.load_from_disk(location, keep_in_memory=False)
        else:
            splits = datasets.load_dataset(location, config, keep_in_memory=False)
    except Exception as error:  # the library's errors share no base class
        raise WorkbenchError(
            f"{name} is not a file, nor a data set that loads: {str(error.__cause__ or error)[:400]}",
            where=where,
            fix="Check the path, or write the data set as OWNER/NAME[:CONFIG][@SPLIT].",
        ) from None
    if not isinstance(splits, dict):  # a single split was saved to disk
        return splits

    if split:
        wanted = [split]
    elif for_evaluation:
        wanted = ["validation", "test"]
    else:
        wanted = ["train"]
    for candidate in wanted:
        if candidate in splits:
            return splits[candidate]
    raise WorkbenchError(
        f"{name} has no split {' or '.join(wanted)}",
        where=where,
        fix=f"End the name with one of {', '.join(f'@{known}' for known in splits)}.",
    )
