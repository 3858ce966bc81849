"""From a name in wb.yaml to the files behind it."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.data import hub
from workbench.errors import WorkbenchError, nearest

FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "table", ".tsv": "table",
    ".parquet": "parquet", ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_READS = "wb reads .json, .jsonl, .csv, .tsv, .txt and .md, each also as .gz, and .parquet."


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    encoding: str = "utf-8"

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class DataSource:
    name: str
    files: list[DataFile]
    columns: dict[Any, Any]
    ignored: list[str] = field(default_factory=list)
    hub_rows: Any = None
    """A `datasets.Dataset`, whose Arrow files are then the `files`."""


def find_source(project: Project, key: str, name: str, columns: dict[Any, Any]) -> DataSource:
    path, where = project.path(name), project.where(key)
    if hub.is_data_set(project, name):
        rows = hub.load(project, name, where, for_evaluation=key == "data.eval")
        arrow_files = [DataFile(Path(entry["filename"]), name) for entry in rows.cache_files]
        return DataSource(name, arrow_files, columns, hub_rows=rows)
    if os.path.isfile(path):
        file = DataFile(path, name, project.settings.data.encoding)
        if file.suffix not in FORMATS:
            fix = f"{_READS} Save a spreadsheet as CSV UTF-8; rename a file that is one of these."
            raise WorkbenchError("its ending is not that of a data file", where=name, fix=fix)
        return DataSource(name, [file], columns)
    is_folder = os.path.isdir(path)
    pattern = os.path.join(glob.escape(name), "**") if is_folder else name
    matches = glob.glob(os.path.expanduser(pattern), root_dir=project.root, recursive=True)
    files, ignored = [], []
    for found in sorted(set(matches)):
        file = DataFile(project.root / found, found, project.settings.data.encoding)
        if file.path.is_dir():
            continue
        if file.suffix in FORMATS and not (is_folder and _ABOUT_THE_DATA.match(file.path.name)):
            files.append(file)
        else:
            ignored.append(found)
    if files:
        return DataSource(name, files, columns, ignored)
    if is_folder or matches:
        raise WorkbenchError(f"{name} holds no data files", where=where, fix=_READS)
    if os.path.exists(path):
        raise WorkbenchError(f"{name} is not a regular file", where=where, fix="Save the data to a file.")
    match = nearest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else None
    fix = f"Did you mean {Path(name).with_name(match)}?" if match else ""
    raise WorkbenchError(
        f"there is no file {name}", where=where, fix=fix or "Give a file, folder, glob or Hub data set."
    )
