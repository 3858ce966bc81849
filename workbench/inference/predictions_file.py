"""Writes the output of `wb predict` a batch at a time, so that the same command can continue it.

Each line is a `ScoredRow` with two more keys: `row`, its row's number in the data, and `origin`, a digest of
all that decides the lines. Lines are appended as they are finished, and put in the data's order at the end.
"""

import fcntl
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from workbench.data.cache import digest
from workbench.data.dataset import Examples
from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.findings import Place
from workbench.inference.examples import EvaluationSet
from workbench.inference.stored_model import StoredModel
from workbench.inference.task import Task
from workbench.models.adapters import base_of
from workbench.models.config import model_folder
from workbench.models.identity import weights_digest
from workbench.scoring.rows import ScoredRow

_ANOTHER_OUT = "Give another --out, or delete it to start again."


def refuse_unwritable(path: Path) -> None:
    """Raise now if the file could not be written later, when the work is done."""
    if path.exists() and not path.is_file():
        raise WorkbenchError("is not a regular file", where=path, fix="Give a file's name.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise WorkbenchError("its folder does not exist", where=path, fix="Make the folder first.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise WorkbenchError("cannot be written", where=path, fix="Give a file in a folder of your own.")


def _is_prediction(line: bytes) -> bool:
    """Whether wb wrote this line. It must have every key, since a user's data may have some of them too."""
    try:
        return json.loads(line).keys() >= vars(ScoredRow.from_line(line)).keys()
    except (ValueError, RecursionError, AttributeError):
        return False


def _other_contents(path: Path) -> WorkbenchError:
    message = "exists, and holds something other than predictions"
    return WorkbenchError(message, where=path, fix="Give another file.")


def refuse_other_contents(path: Path) -> None:
    """Raise unless the file can be replaced at no loss but that of earlier predictions."""
    refuse_unwritable(path)
    if path.exists():
        with path.open("rb") as file:
            if not all(_is_prediction(line) for line in file if line.strip()):
                raise _other_contents(path)


def _weights_identity(source: StoredModel) -> list[Any]:
    # A name on Hugging Face has no digest, but its folder in the cache is named after its revision.
    models = source.model, base_of(source.model)
    identity: list[Any] = [weights_digest(name) or str(model_folder(source.project, name)) for name in models]
    if source.checkpoint:
        files = sorted(path for path in source.checkpoint.rglob("*") if path.is_file())
        identity += [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return identity


def origin_of(source: StoredModel, data: EvaluationSet, task: Task, dtype: str, metrics: list[str]) -> str:
    """Hash the weights, the prompts with their places and references, and the settings of generation."""
    assert isinstance(data.examples, Examples)
    ((store, _),) = data.examples.parts
    rows = [store.facts["fingerprint"], store.facts["files"], store.index[["file", "line", "row"]].tolist()]
    settings = [dtype, task.max_new_tokens, metrics]
    return digest([source.name, _weights_identity(source), rows, settings])[:16]


class PredictionsFile(ExitStack):
    """An output file that is open and locked. It is a context manager, which closes it."""

    def __init__(self, path: Path, origin: str) -> None:
        """Open the file, or make it. Raise, and leave it as it is, if any line has another `origin`."""
        super().__init__()
        self._path = path
        self._origin = origin
        self._lines: dict[int, bytes] = {}
        with ExitStack() as opening:
            self._file = opening.enter_context(path.open("a+b"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                fix = "Wait for it, or give another --out."
                raise WorkbenchError("another wb predict is writing it", where=path, fix=fix) from None
            except OSError:
                pass  # some network file systems have no locks
            self._read()
            self.push(opening.pop_all())

    def __contains__(self, row_number: int) -> bool:
        return row_number in self._lines

    def __len__(self) -> int:
        return len(self._lines)

    def _start(self) -> bytes:
        return f'{{"origin": "{self._origin}", '.encode()

    def _read(self) -> None:
        self._file.seek(0)
        size, start = 0, self._start()
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and start.startswith(line[: len(start)]):
                self._file.truncate(size)  # a kill has cut the last line short
                return
            if not line.startswith(start):
                if number == 1 and not _is_prediction(line):  # so nobody is told to delete their data
                    raise _other_contents(self._path)
                message = "exists, and was not written for this model, data and settings"
                raise WorkbenchError(message, where=self._path, fix=_ANOTHER_OUT)
            try:
                ScoredRow.from_line(line)
                self._lines[int(json.loads(line)["row"])] = line
            except (ValueError, KeyError, TypeError, RecursionError):
                place = Place(file=str(self._path), line=number)
                raise WorkbenchError("is damaged", where=place, fix="Delete that line.") from None
            size += len(line)

    def add(self, rows: Mapping[int, ScoredRow]) -> None:
        """Append rows, by their numbers in the data, and wait until they are on disk."""
        lines = {
            number: self._start() + f'"row": {number}, {row.to_line().removeprefix("{")}'.encode()
            for number, row in rows.items()
        }
        self._file.write(b"".join(lines.values()))
        self._file.flush()
        self._lines |= lines
        os.fsync(self._file.fileno())

    def finish(self) -> list[ScoredRow]:
        """Put the lines in the order of the data, and return their rows."""
        lines = [self._lines[number] for number in sorted(self._lines)]
        write_text(self._path, b"".join(lines).decode())
        return [ScoredRow.from_line(line) for line in lines]
