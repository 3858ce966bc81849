"""A source's tokens on disk: written as a stream, read through memory maps."""

import hashlib
import json
from array import array
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.rows import Row
from workbench.errors import WorkbenchError

IGNORED = -100
_FIELDS = (
    "start", "length", "cut", "rejected_length", "rejected_cut",
    "file", "line", "row", "digest", "reference_start", "reference_length",
)  # fmt: skip
INDEX = np.dtype([(name, "=u8") for name in _FIELDS])
_ARRAYS: dict[str, Any] = {"tokens": "=u4", "trained": "?", "index": INDEX, "rows": "=u8", "references": "u1"}


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, with -100 where there is no loss."""
    file: str
    line: int
    row: int = 0
    cut: int = 0
    """How many tokens were lost from the end."""
    rejected: "Example | None" = None
    """In a preference pair, the other side; this example is the chosen one."""
    reference: str | None = None
    """The answer that a prompt's completions are checked against."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """A prompt's turns, for reward functions and for reward models with tokens of their own."""
    tools: list[dict[str, Any]] | None = None
    """Those that a prompt offers."""


@dataclass(slots=True)
class Tokens:
    ids: "array[int]"
    trained: bytearray
    cut: int = 0


def digest_of(*parts: Any) -> int:
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest())


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._out = {
            name: self.enter_context((folder / f"{name}.bin").open("wb", 1 << 20)) for name in _ARRAYS
        }
        self._content = hashlib.sha256()
        self._files: dict[str, int] = {}
        self.examples = self._tokens = self._supervised = self._reference_bytes = 0

    def add_row(self, digest: int) -> None:
        self._out["rows"].write(array("Q", [digest]))

    def add(
        self, row: Row, line: int, sides: list[Tokens], digest: int, prompt: dict[str, Any] | None = None
    ) -> None:
        """`prompt` holds the `reference`, `messages` and `tools` of an example that is to be answered."""
        first, second = sides[0], sides[1] if len(sides) > 1 else None
        lengths = [len(first.ids), first.cut, len(second.ids) if second else 0, second.cut if second else 0]
        file = self._files.setdefault(row.file, len(self._files))
        answer = json.dumps(prompt, default=str).encode() if prompt else b""
        record = [self._tokens, *lengths, file, line, row.number, digest, self._reference_bytes, len(answer)]
        self._out["index"].write(array("Q", record))
        self._out["references"].write(answer)
        # Tools are in the tokens already. Hashing them too would keep older runs from resuming.
        rest = {key: value for key, value in (prompt or {}).items() if key != "tools"}
        hashed = json.dumps(rest, default=str).encode() if rest else b""
        self._content.update(array("Q", lengths[::2]).tobytes() + hashed)
        for side in sides:
            for name, values in (("tokens", side.ids), ("trained", side.trained)):
                self._out[name].write(values)
                self._content.update(values)
            self._tokens += len(side.ids)
            self._supervised += side.trained.count(1)
        self._reference_bytes += len(answer)
        self.examples += 1

    def facts(self) -> dict[str, Any]:
        return {
            "examples": self.examples,
            "tokens": self._tokens,
            "supervised_tokens": self._supervised,
            "files": list(self._files),
            "fingerprint": self._content.hexdigest(),
            "bytes": {name: file.tell() for name, file in self._out.items()},
        }


def is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "facts.json").read_bytes())["bytes"]
        return all((folder / f"{name}.bin").stat().st_size == sizes[name] for name in _ARRAYS)
    except (OSError, ValueError, KeyError):
        return False


class Store:
    def __init__(self, name: str, folder: Path) -> None:
        if not is_whole(folder):
            fix = "Run the command again; it makes them anew."
            raise WorkbenchError(f"the cached tokens of {name} are missing or damaged", where=folder, fix=fix)
        self.name, self.folder = name, folder
        self.facts: dict[str, Any] = json.loads((folder / "facts.json").read_bytes())
        self._arrays = {
            name: np.memmap(folder / f"{name}.bin", dtype, "r")
            if self.facts["bytes"][name]
            else np.empty(0, dtype)
            for name, dtype in _ARRAYS.items()
        }
        self.index, self.row_digests = self._arrays["index"], self._arrays["rows"]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example:
        entry = dict(zip(_FIELDS, self.index[number].item(), strict=True))
        place = self.facts["files"][entry["file"]], entry["line"], entry["row"]
        middle = entry["start"] + entry["length"]
        rejected = None
        if entry["rejected_length"]:
            rejected = Example(*self._read(middle, entry["rejected_length"]), *place, entry["rejected_cut"])
        answer = self._arrays["references"][entry["reference_start"] :][: entry["reference_length"]].tobytes()
        prompt = json.loads(answer) if answer else {}
        return Example(*self._read(entry["start"], entry["length"]), *place, entry["cut"], rejected, **prompt)

    def _read(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        ids = np.array(self._arrays["tokens"][start : start + length], dtype=np.int64)
        return ids, np.where(np.asarray(self._arrays["trained"][start : start + length]), ids, IGNORED)
