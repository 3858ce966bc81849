"""Finds the files behind a name in `data.train` or `data.eval`."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.data import hub
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Place

FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "table", ".tsv": "table",
    ".parquet": "parquet", ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip
"""The format of the files with each suffix."""
# In a folder, these describe the data and are not part of it, though they have a data file's suffix.
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_SUPPORTED_FORMATS = "wb reads .json, .jsonl, .csv, .tsv, .txt and .md, each also as .gz, and .parquet."


@dataclass(frozen=True)
class DataFile:
    """One file of a source."""

    path: Path
    name: str
    """The path as the user wrote it or a glob found it. Messages and examples carry this."""
    encoding: str = "utf-8"

    @property
    def suffix(self) -> str:
        """The suffix that tells the format, in lower case: `.csv` for `a.CSV.gz`."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class DataSource:
    """One entry of `data.train` or `data.eval`: a file, folder, glob or Hugging Face data set."""

    name: str
    files: list[DataFile]
    columns: dict[Any, Any]
    """Its `data.columns`: for a role, a column's name or number, or None to switch the role off."""
    ignored: list[str] = field(default_factory=list)
    """The files that the folder or glob also holds, but that are not data."""
    hub_rows: Any = None
    """The `datasets.Dataset`, if the source is one. `files` are then its Arrow files."""
    as_prompts: bool = False
    """Whether it is read as prompts whatever the objective, and may lack the columns of their answers."""


def find_source(project: Project, key: str, name: str, columns: dict[Any, Any]) -> DataSource:
    """Find what `name` refers to. `key` is the setting that gave it, which errors point at.

    A Hugging Face data set is downloaded here. No other file is opened.
    """
    path = project.path(name)
    where = project.where(key)
    if hub.is_data_set(project, name):
        rows = hub.load(project, name, where, for_evaluation=key == "data.eval")
        arrow_files = [DataFile(Path(entry["filename"]), name) for entry in rows.cache_files]
        return DataSource(name, arrow_files, columns, hub_rows=rows)
    if os.path.isfile(path):
        file = DataFile(path, name, project.settings.data.encoding)
        if file.suffix not in FORMATS:
            fix = f"{_SUPPORTED_FORMATS} Save a spreadsheet as CSV UTF-8; rename a file that is one of these."
            raise WorkbenchError("its ending is not that of a data file", where=name, fix=fix)
        return DataSource(name, [file], columns)

    is_folder = os.path.isdir(path)
    pattern = os.path.join(glob.escape(name), "**") if is_folder else name
    matches = glob.glob(os.path.expanduser(pattern), root_dir=project.root, recursive=True)
    files, ignored = [], []
    for match in sorted(set(matches)):
        file = DataFile(project.root / match, match, project.settings.data.encoding)
        if file.path.is_dir():
            continue
        is_documentation = is_folder and _DOCUMENTATION.match(file.path.name)
        if file.suffix in FORMATS and not is_documentation:
            files.append(file)
        else:
            ignored.append(match)
    if files:
        return DataSource(name, files, columns, ignored)
    if is_folder or matches:
        raise WorkbenchError(f"{name} holds no data files", where=where, fix=_SUPPORTED_FORMATS)
    if os.path.exists(path):
        raise WorkbenchError(f"{name} is not a regular file", where=where, fix="Save the data to a file.")
    raise _no_such_file(name, path, where)


def _no_such_file(name: str, path: Path, where: Place) -> WorkbenchError:
    fix = "Give a file, folder, glob or Hub data set."
    if os.path.isdir(path.parent) and (similar := nearest(path.name, os.listdir(path.parent))):
        fix = f"Did you mean {Path(name).with_name(similar)}?"
    return WorkbenchError(f"there is no file {name}", where=where, fix=fix)
