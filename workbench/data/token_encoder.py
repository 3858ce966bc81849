"""Stores rows that are tokenized already: `input_ids`, with `labels` or a mask."""

from array import array
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from typing import Any

from workbench.data import python_values
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Row
from workbench.data.store import IGNORED, MaskedTokens, StoreWriter, digest_of

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""The columns that have a 1 for each token that is trained on."""
_PACKING = ("seq_lengths", "position_ids")
COLUMNS = ("input_ids", "labels", "attention_mask", *MASKS, *_PACKING)


@dataclass(slots=True)
class Tokens:
    """A row's token ids, without padding, and which of them are trained on."""

    ids: list[int]
    loss_mask: list[bool]


def read_tokens(values: dict[str, Any]) -> Tokens:
    """Build a row from its value for each of `COLUMNS` that it has, or raise `BadRow`."""
    lists = {name: _whole_numbers(name, value) for name, value in values.items()}
    ids = lists["input_ids"]
    starts_again = (0, 1) in dropwhile(lambda pair: not pair[0], pairwise(lists.pop("position_ids", [])))
    if len(lists.pop("seq_lengths", [])) > 1 or starts_again:
        raise BadRow("packs several examples", "Give each a row of its own; wb packs them itself.")
    for name, numbers in lists.items():
        if len(numbers) != len(ids):
            raise BadRow(f"has {len(ids):,} input_ids, but its {name} has {len(numbers):,} values")
        if name not in ("input_ids", "labels") and not {*numbers} <= {0, 1}:
            raise BadRow(f"its {name} has a value other than 0 or 1")

    labels = lists.get("labels", ids)
    masks = [lists[name] for name in MASKS if name in lists]
    kept = [index for index, is_token in enumerate(lists.get("attention_mask", [1] * len(ids))) if is_token]
    for index in kept:
        if labels[index] not in (ids[index], IGNORED):
            message = f"has the label {labels[index]} at index {index}, where the token is {ids[index]}"
            raise BadRow(message, f"A label is its own token's id, or {IGNORED}. Do not shift the labels.")
    loss_mask = [labels[index] != IGNORED and all(mask[index] for mask in masks) for index in kept]
    return Tokens([ids[index] for index in kept], loss_mask)


def _whole_numbers(name: str, value: Any) -> list[int]:
    if isinstance(value, str):
        try:
            value = python_values.parse(value)
        except BadRow:  # as when NumPy has printed a long list with ... in the middle
            value = None
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise BadRow(f"its {name} is not a list of whole numbers")
    return value


class TokenEncoder:
    """Writes one example for each row that holds `Tokens`. It adds no token, and applies no template."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary_size: int,
        block_size: int,
        truncates: bool,
        report: ReadingReport,
        writer: StoreWriter,
    ) -> None:
        self._vocabulary_size = vocabulary_size
        self._block_size = block_size
        self._truncates = truncates
        self._report = report
        self._writer = writer
        self._special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._eos = tokenizer.eos_token_id
        self._stops: dict[int, None] = {}

    def render(self, row: Row) -> tuple[list[str], None]:
        """Check a row's ids. There is no text to tokenize."""
        ids = row.content.ids
        if ids and not (min(ids) >= 0 and max(ids) < self._vocabulary_size):
            wrong = min(ids) if min(ids) < 0 else max(ids)
            message = (
                f"has the token id {wrong}, and the model's vocabulary is 0 to {self._vocabulary_size - 1}"
            )
            raise BadRow(message, "Tokenize the rows with this model's tokenizer, or give them as text.")
        return [], None

    def write(self, row: Row, _encodings: list[Any], _spans: None) -> None:
        """Store a row, truncated to the block size; or drop it."""
        # Nothing predicts the first token.
        tokens = MaskedTokens(array("I", row.content.ids), bytearray([False, *row.content.loss_mask[1:]]))
        digest = digest_of(tokens.ids)
        self._writer.add_row(digest)
        if 1 not in tokens.loss_mask:
            self._report.count("empty", row)
            return
        if (last_trained := tokens.ids[tokens.loss_mask.rindex(1)]) in self._special:
            self._stops[last_trained] = None
        tokens.truncate(self._block_size)
        if tokens.cut and not self._truncates:
            self._report.count("too_long", row)
        elif 1 not in tokens.loss_mask:
            self._report.count("nothing_left", row)
        else:
            if tokens.cut:
                self._report.count("truncated", row)
            self._writer.add_example(row, row.line, [tokens], digest)

    def finish(self) -> list[int]:
        """Return the special tokens that end the rows' completions, or else EOS."""
        return list(self._stops) or ([] if self._eos is None else [self._eos])
