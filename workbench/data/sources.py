"""Finds the files behind a name in `data.train` or `data.eval`."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.data import folders, hub
from workbench.data.columns import Format
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Place

FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "table", ".tsv": "table",
    ".parquet": "parquet", ".txt": "text", ".text": "text", ".md": "text",
    ".xlsx": "spreadsheet", ".xlsm": "spreadsheet",
}  # fmt: skip
"""The format of the files with each suffix."""
COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
# In a folder, these describe the data and are not part of it, though they have a data file's suffix.
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_WORKBOOK_AND_SHEET = re.compile(r"(.+\.xls[xm]):(.+)", re.IGNORECASE)
_SUPPORTED_FORMATS = (
    "wb reads .xlsx and .parquet; and .json, .jsonl, .csv, .tsv, .txt and .md, "
    "each also as .gz, .zst, .bz2 or .xz."
)


@dataclass(frozen=True)
class DataFile:
    """One file of a source."""

    path: Path
    name: str
    """The path as the user wrote it or a glob found it. Messages and examples carry this."""
    encoding: str = "utf-8"
    sheet: str | None = None
    """The sheet of a workbook, if the user named one."""

    @property
    def compression(self) -> str:
        """The suffix that tells how it is compressed, such as `.gz`, or else an empty string."""
        suffix = self.path.suffix.lower()
        return suffix if suffix in COMPRESSIONS else ""

    @property
    def suffix(self) -> str:
        """The suffix that tells the format, in lower case: `.csv` for `a.CSV.gz`."""
        return Path(self.path.name.lower().removesuffix(self.compression)).suffix

    @property
    def yields_to_others(self) -> bool:
        """Whether a folder's other data files are read in its place. It is often their original."""
        return FORMATS[self.suffix] == "spreadsheet" or self.compression not in ("", ".gz")


@dataclass(frozen=True)
class DataSource:
    """One entry of `data.train` or `data.eval`: a file, folder, glob or Hugging Face data set."""

    name: str
    files: list[DataFile]
    columns: dict[Any, Any]
    """For a role, a column's name or number, a `Format`, or None to switch the role off. See `columns_of`."""
    ignored: list[str] = field(default_factory=list)
    """The files that the folder or glob also holds, but that are not read."""
    hub_rows: Any = None
    """The `datasets.Dataset`, if the source is one. `files` are then its Arrow files."""
    as_prompts: bool = False
    """Whether it is read as prompts whatever the objective, and may lack the columns of their answers."""


def columns_of(project: Project, train_path: str | None = None) -> dict[Any, Any]:
    """Join `data.columns` and `data.format`, or those that this entry of `data.train` has in their place."""
    data = project.settings.data
    entries = [] if isinstance(data.train, str) else data.train
    own = (entry for entry in entries if entry.path == train_path and (entry.columns or entry.format))
    settings = next(own, data)
    formats = {role: Format(template) for role, template in settings.format.items() if template is not None}
    for role in formats:
        if role in settings.columns:
            raise WorkbenchError(
                f"the {role} has both a column and a format",
                where=project.where(f"data.format.{role}" if settings is data else "data.train"),
                fix=f"Remove one. On the command line, --set data.format.{role}=null takes the format away.",
            )
    return settings.columns | formats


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
    if (named := _WORKBOOK_AND_SHEET.fullmatch(name)) and os.path.isfile(project.path(named[1])):
        return DataSource(name, [DataFile(project.path(named[1]), name, sheet=named[2])], columns)
    if os.path.isfile(path):
        file = DataFile(path, name, project.settings.data.encoding)
        if file.suffix not in FORMATS:
            fix = (
                f"{_SUPPORTED_FORMATS} Save another spreadsheet as .xlsx; rename a file that is one of these."
            )
            raise WorkbenchError("its ending is not that of a data file", where=name, fix=fix)
        return DataSource(name, [file], columns)

    is_folder = os.path.isdir(path)
    pattern = os.path.expanduser(os.path.join(glob.escape(name), "**") if is_folder else name)
    if project.corrects_rows:
        matches = folders.expand(pattern, project.root)
    else:
        matches = sorted(set(glob.glob(pattern, root_dir=project.root, recursive=True)))
    names = [match for match in matches if not os.path.isdir(project.root / match)]
    if files := _data_files(project, names, is_folder):
        read = {file.name for file in files}
        return DataSource(name, files, columns, [match for match in names if match not in read])
    if is_folder or matches:
        raise WorkbenchError(f"{name} holds no data files", where=where, fix=_SUPPORTED_FORMATS)
    if os.path.exists(path):
        raise WorkbenchError(f"{name} is not a regular file", where=where, fix="Save the data to a file.")
    raise _no_such_file(name, path, where)


def _data_files(project: Project, names: list[str], is_folder: bool) -> list[DataFile]:
    """Choose the files to read, of those that a folder holds or a glob matches."""
    files = []
    for name in names:
        file = DataFile(project.root / name, name, project.settings.data.encoding)
        is_documentation = is_folder and _DOCUMENTATION.match(file.path.name)
        is_lock = file.path.name.startswith("~$")  # Excel's, while a workbook is open
        if file.suffix in FORMATS and not is_documentation and not is_lock:
            files.append(file)
    files = [file for file in files if not file.yields_to_others] or files
    repeated = folders.repeated([file.name for file in files], project.root) if project.corrects_rows else ()
    return [file for file in files if file.name not in repeated]


def _no_such_file(name: str, path: Path, where: Place) -> WorkbenchError:
    fix = "Give a file, folder, glob or Hub data set."
    if os.path.isdir(path.parent) and (similar := nearest(path.name, os.listdir(path.parent))):
        fix = f"Did you mean {Path(name).with_name(similar)}?"
    return WorkbenchError(f"there is no file {name}", where=where, fix=fix)
