"""A store: the tokens of one source on disk, written as a stream and read through memory maps.

A store is a folder of these files. Runs refer to their stores, so the format has to stay readable.

    tokens.bin      the token ids of all examples, end to end; a pair's rejected side follows its chosen one
    trained.bin     the loss mask, one byte for each token
    index.bin       one `INDEX` record for each example
    rows.bin        a digest of each tokenized row, dropped ones included, for counting duplicates
    references.bin  for each prompt, JSON with its `reference`, `messages`, `tools` and any `template_kwargs`;
                    for each conversation and pair, JSON with its `last_turn`, which older stores lack;
                    for feedback, that and `is_good`; for any of them, the `row_values`
    words.bin       a hash of each word of each row, end to end; older stores lack it and the next
    wording.bin     one `WORDING` record for each row
    facts.json      counts, findings and the files' sizes; see `Store.facts`
"""

import fcntl
import hashlib
import json
import weakref
from array import array
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from workbench.data.rows import Row
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.objectives import DataKind
from workbench.scoring.cases import RowValues

IGNORED = -100
"""The label of a token outside the loss mask, as in torch's cross-entropy."""
FACTS_FILE = "facts.json"

_INDEX_FIELDS = (
    "start",  # of the example in tokens.bin, in tokens
    "length",
    "cut",  # the tokens lost to truncation
    "rejected_length",  # 0 unless the example is a pair
    "rejected_cut",
    "file",  # an index into the list of files in facts.json
    "line",
    "row",  # the row's number in the source, from 1
    "digest",  # of the example's tokens, before truncation
    "reference_start",  # in references.bin, in bytes
    "reference_length",
)
INDEX = np.dtype([(name, "=u8") for name in _INDEX_FIELDS])
_DTYPES: dict[str, Any] = {"tokens": "=u4", "trained": "?", "index": INDEX, "rows": "=u8", "references": "u1"}
WORDING = np.dtype([(name, "=u8") for name in ("row", "file", "line", "words", "question", "answer")])
"""A row's place, how many words it has, and the digests of `wording.Wording`."""
_OPTIONAL_DTYPES: dict[str, Any] = {"words": "=u4", "wording": WORDING}
_MAX_COLUMNS = 256
"""A row that lacks a column is given None for it, for up to this many columns."""
# `json.dumps` would build an encoder for every row. Bytes, such as an image's, are of no use as text.
_to_json = json.JSONEncoder(default=lambda value: None if isinstance(value, bytes) else str(value)).encode


class LastTurn(TypedDict):
    """The last completion that a conversation, or a pair's chosen side, trains, before any truncation."""

    messages: list[dict[str, Any]]
    """The turns before it."""
    reference: str
    """Its text, or the row's own reference."""
    start: int
    """How many tokens come before it."""
    lost_ids: NotRequired[list[int]]
    """Those of these tokens that truncation took from the example."""


@dataclass(frozen=True)
class Example:
    """One conversation, preference pair, labelled completion, prompt or block of text, as tokens."""

    input_ids: np.ndarray
    labels: np.ndarray
    """`input_ids`, not shifted, with `IGNORED` outside the loss mask."""
    file: str
    line: int
    row: int = 0
    """The number of its row in the source, from 1."""
    cut: int = 0
    """How many tokens were lost from the end by truncation."""
    rejected: "Example | None" = None
    """In a preference pair, the rejected side. This example is then the chosen side."""
    reference: str | None = None
    """What a prompt's sampled completions are checked against."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """A prompt's turns, for reward functions and for reward models that have another tokenizer."""
    tools: list[dict[str, Any]] | None = None
    """The tools that a prompt offers."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The variables that the chat template was given for a prompt."""
    last_turn: LastTurn | None = None
    """What a conversation or a pair is prompted with, and checked against, when completions are scored."""
    is_good: bool | None = None
    """In feedback, whether the completion is labelled good. None in all other kinds of data."""
    row_values: RowValues = field(default_factory=RowValues)
    """What the user's scoring functions are told of its row."""


@dataclass(slots=True)
class MaskedTokens:
    """One token sequence on its way into a store."""

    ids: "array[int]"
    loss_mask: bytearray
    """1 for each token that is trained on, and 0 for the others."""
    cut: int = 0
    """How many tokens `truncate` took off."""
    last_turn: LastTurn | None = None

    def truncate(self, max_tokens: int) -> None:
        """Keep at most the first `max_tokens` tokens."""
        self.cut = max(0, len(self.ids) - max_tokens)
        if self.last_turn and self.last_turn["start"] > max_tokens:
            self.last_turn["lost_ids"] = self.ids[max_tokens : self.last_turn["start"]].tolist()
        del self.ids[max_tokens:]
        del self.loss_mask[max_tokens:]


def digest_of(*parts: Any) -> int:
    """Hash buffers, such as arrays of token ids, to a 64-bit integer."""
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest())


class StoreWriter(ExitStack):
    """Writes a store's `.bin` files into a folder. It is a context manager that closes them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._outputs = {
            name: self.enter_context((folder / f"{name}.bin").open("wb", 1 << 20))
            for name in _DTYPES | _OPTIONAL_DTYPES
        }
        self._fingerprint = hashlib.sha256()
        self._file_indices: dict[str, int] = {}
        self._columns: dict[str, None] = {}
        self._tokens = 0
        self._supervised_tokens = 0
        self._reference_bytes = 0
        self.examples = 0
        """How many examples have been added."""

    def add_row(self, digest: int) -> None:
        """Record the digest of a row's tokens, whether or not the row gives an example."""
        self._outputs["rows"].write(array("Q", [digest]))

    def add_wording(self, row: Row, words: "array[int]", question: int, answer: int) -> None:
        """Record what a row says, by which it is compared with the others."""
        file_index = self._file_indices.setdefault(row.file, len(self._file_indices))
        self._outputs["words"].write(words)
        self._outputs["wording"].write(
            array("Q", [row.number, file_index, row.line, len(words), question, answer])
        )

    def add_example(
        self,
        row: Row,
        line: int,
        sides: list[MaskedTokens],
        digest: int,
        prompt: dict[str, Any] | None = None,
    ) -> None:
        """Append an example of one sequence, or of a chosen and a rejected one.

        `line` differs from the row's for a block that starts inside a text file. `prompt` holds the
        `reference`, `messages` and `tools` of an example that completions are sampled for, or the label
        of feedback.
        """
        length, cut = len(sides[0].ids), sides[0].cut
        rejected_length, rejected_cut = 0, 0
        if len(sides) > 1:
            rejected_length, rejected_cut = len(sides[1].ids), sides[1].cut
        file_index = self._file_indices.setdefault(row.file, len(self._file_indices))
        fields = dict(prompt or {})
        if sides[0].last_turn:
            fields["last_turn"] = sides[0].last_turn
        if row.values:
            fields["row_values"] = row.values
            if len(self._columns) < _MAX_COLUMNS:
                self._columns |= dict.fromkeys(row.values.get("columns", ()))
        prompt_json = _to_json(fields).encode() if fields else b""
        record = [  # in the order of _INDEX_FIELDS
            self._tokens, length, cut, rejected_length, rejected_cut,
            file_index, line, row.number, digest, self._reference_bytes, len(prompt_json),
        ]  # fmt: skip
        self._outputs["index"].write(array("Q", record))
        self._outputs["references"].write(prompt_json)
        self._reference_bytes += len(prompt_json)

        # A run resumes only if this fingerprint is unchanged, so what goes into it must never change. It
        # leaves out files and lines, which may move, and what is in the tokens already.
        self._fingerprint.update(array("Q", [length, rejected_length]))
        if prompt:
            kept = {key: value for key, value in prompt.items() if key not in ("tools", "template_kwargs")}
            self._fingerprint.update(json.dumps(kept, default=str).encode())
        for side in sides:
            self._outputs["tokens"].write(side.ids)
            self._outputs["trained"].write(side.loss_mask)
            self._fingerprint.update(side.ids)
            self._fingerprint.update(side.loss_mask)
            self._tokens += len(side.ids)
            self._supervised_tokens += side.loss_mask.count(1)
        self.examples += 1

    def facts(self) -> dict[str, Any]:
        """Return the writer's part of `facts.json`. Call it before the files are closed."""
        return {
            "examples": self.examples,
            "tokens": self._tokens,
            "supervised_tokens": self._supervised_tokens,
            "files": list(self._file_indices),
            "columns": list(self._columns),
            "fingerprint": self._fingerprint.hexdigest(),
            "bytes": {name: file.tell() for name, file in self._outputs.items()},
        }


def is_intact(folder: Path) -> bool:
    """Tell whether a folder holds a store whose files all have the sizes that were recorded."""
    try:
        sizes = json.loads((folder / FACTS_FILE).read_bytes())["bytes"]
        return all((folder / f"{name}.bin").stat().st_size == sizes[name] for name in {*_DTYPES, *sizes})
    except (OSError, ValueError, KeyError):
        return False


class Store:
    """A store opened for reading: a sequence of examples, in the order of the source's rows."""

    name: str
    """The source's name."""
    facts: dict[str, Any]
    """The contents of `facts.json`: what `StoreWriter.facts` returns; the `kind` of data; the counts of
    `rows` that were read, `truncated`, `dropped` and `skipped`; the `block_size`, as `choose_block_size`
    returns it; `stop_token_ids`; and `findings`."""
    index: np.ndarray
    """The `INDEX` record of each example."""
    row_digests: np.ndarray
    """The digest of each tokenized row. For plain text, a row is a document."""

    def __init__(self, name: str, folder: Path) -> None:
        if not is_intact(folder):
            fix = "Run the command again; it tokenizes the data afresh."
            raise WorkbenchError(f"the cached tokens of {name} are missing or damaged", where=folder, fix=fix)
        self.name = name
        self.folder = folder
        facts_file = (folder / FACTS_FILE).open("rb")
        weakref.finalize(self, facts_file.close)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(
                facts_file, fcntl.LOCK_SH | fcntl.LOCK_NB
            )  # so that `wb runs prune --cache` leaves it
        self.facts = json.load(facts_file)
        self._arrays = {array_name: self._map(array_name) for array_name in _DTYPES}
        self.index = self._arrays["index"]
        self.row_digests = self._arrays["rows"]

    @property
    def kind(self) -> DataKind:
        """The kind of data that the source was read as."""
        return self.facts["kind"]

    @property
    def findings(self) -> list[Finding]:
        """The notes and warnings from tokenizing the source. Those in an older store have no `code`."""
        return [Finding(**finding) for finding in self.facts["findings"]]

    def wording(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's `WORDING` record, and all the rows' words. An older store has neither."""
        return np.asarray(self._map("wording")), np.asarray(self._map("words"))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> Example:
        record = dict(zip(_INDEX_FIELDS, self.index[index].item(), strict=True))
        origin = self.facts["files"][record["file"]], record["line"], record["row"]
        rejected = None
        if record["rejected_length"]:
            input_ids, labels = self._read(record["start"] + record["length"], record["rejected_length"])
            rejected = Example(input_ids, labels, *origin, cut=record["rejected_cut"])
        prompt = {}
        if record["reference_length"]:
            start = record["reference_start"]
            prompt_bytes = self._arrays["references"][start : start + record["reference_length"]]
            prompt = json.loads(prompt_bytes.tobytes())
            if names := self.facts.get("columns"):
                values = prompt.setdefault("row_values", {})
                values["columns"] = dict.fromkeys(names) | values.get("columns", {})
        input_ids, labels = self._read(record["start"], record["length"])
        return Example(input_ids, labels, *origin, cut=record["cut"], rejected=rejected, **prompt)

    def _map(self, name: str) -> np.ndarray:
        dtype = (_DTYPES | _OPTIONAL_DTYPES)[name]
        if not self.facts["bytes"].get(name):  # an empty file cannot be mapped
            return np.empty(0, dtype)
        return np.memmap(self.folder / f"{name}.bin", dtype, "r")

    def _read(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the input ids and labels of a sequence, as int64 copies."""
        ids = np.array(self._arrays["tokens"][start : start + length], dtype=np.int64)
        loss_mask = np.asarray(self._arrays["trained"][start : start + length])
        return ids, np.where(loss_mask, ids, IGNORED)
