"""Put an evaluation's held-out rows in the order in which they are worth reading, and write one out."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.text import Text

from workbench.scoring.comparison import Comparison, compare
from workbench.scoring.rows import LOSS, ScoredRow, mean_loss, mean_scores, paired
from workbench.views.differences import Span, differences, marked, shared_start
from workbench.views.palette import Palette
from workbench.views.text import counted, cut_note, inline, number

WRONG, PARTLY_RIGHT, RIGHT = "✗ wrong", "~ partly", "✓ right"
LOST, GAINED = "▼ lost", "▲ gained"
MIN_PREAMBLE = 12
"""A shorter start that all prompts share is not worth leaving out."""


@dataclass(frozen=True)
class ListedRow:
    """A held-out row. Two are equal if they are the same row of the data, in whatever evaluation."""

    place: tuple[str, int, int]
    """Its file and line, and how many rows of that line came before it."""
    row: ScoredRow = field(compare=False)
    other: ScoredRow | None = field(compare=False)
    """The same row in the evaluation that it is compared with."""
    gain: float = field(compare=False)
    """By how much it is better than `other`. Without one, it is 0."""


@dataclass(frozen=True)
class RowListing:
    """An evaluation's rows by one measure: the lost ones, the gained ones, then the rest, the worst first."""

    rows: list[ListedRow]
    measures: list[str]
    """The names of the rows' scores, and last the loss."""
    measure: str
    mean: float | None
    is_graded: bool
    """Whether the measure runs from 0 to 1, so that a row can be called right or wrong."""
    comparison: Comparison | None
    preamble: int
    """How many characters all the prompts begin with, such as an instruction. They tell no rows apart."""

    def outcome(self, listed: ListedRow) -> str:
        """Return a mark and a word for how a row did, or "" if its value has to speak for itself."""
        value = listed.row.value(self.measure)
        if listed.gain:
            return GAINED if listed.gain > 0 else LOST
        if not self.is_graded or value is None:
            return ""
        return {0.0: WRONG, 1.0: RIGHT}.get(value, PARTLY_RIGHT)

    def counts(self) -> list[str]:
        """Count the rows, as in `12 of 50 wrong` and `3 cut short`."""
        values = [listed.row.value(self.measure) for listed in self.rows]
        parts = [counted(len(values), "row")]
        if self.is_graded:
            parts = [f"{values.count(0):,} of {len(values):,} wrong"]
            if partly := sum(value not in (None, 0, 1) for value in values):
                parts.append(f"{partly:,} partly")
        if cut := sum(listed.row.cut for listed in self.rows):
            parts.append(f"{cut:,} cut short")
        return parts

    def flips(self) -> str:
        """Describe the comparison, as in `2 lost, 9 gained · +0.14 · better`."""
        comparison = self.comparison
        if comparison is None:
            return "no row in common"
        lost = sum(listed.gain < 0 for listed in self.rows)
        gained = sum(listed.gain > 0 for listed in self.rows)
        text = f"{lost:,} lost, {gained:,} gained"
        if comparison.rows < len(self.rows):
            text += f" of {comparison.rows:,} shared"
        return f"{text} · {comparison.difference:+.3g} · {comparison.verdict}"


def _merit(row: ScoredRow, measure: str) -> float:
    """Return a row's value with the sign that makes higher better. One that is not finite is the worst."""
    value = row.value(measure)
    if value is None:
        return math.inf  # nothing is known against the row, so it comes last
    if not math.isfinite(value):
        return -math.inf
    return -value if measure == LOSS else value


def _gain(row: ScoredRow, other: ScoredRow | None, measure: str) -> float:
    if other is None or _merit(row, measure) == _merit(other, measure):  # inf - inf would be NaN
        return 0.0
    return _merit(row, measure) - _merit(other, measure)


def _shared_rows(
    rows: Sequence[ScoredRow], against: Sequence[ScoredRow], measure: str
) -> list[tuple[ScoredRow, ScoredRow]]:
    """Pair the rows that have a value in both. A file may have been edited, so the texts must match too."""
    return [
        (row, other)
        for row, other in paired(rows, against)
        if (row.prompt, row.reference) == (other.prompt, other.reference)
        and row.value(measure) is not None
        and other.value(measure) is not None
    ]


def _preamble(rows: Sequence[ScoredRow]) -> int:
    prompts = {row.prompt for row in rows}
    if len(prompts) < 2:
        return 0
    first, last = min(prompts), max(prompts)  # what these two share, all that sort between them share too
    shared = first[: shared_start(first, last)]
    # The word in which the prompts part ways stays whole.
    start = max(len(shared) - MIN_PREAMBLE, 0)
    length = start + len(re.sub(r"\S*\Z", "", shared[start:]))
    return length if length >= MIN_PREAMBLE else 0


def list_rows(rows: Sequence[ScoredRow], against: Sequence[ScoredRow], wanted: Sequence[str]) -> RowListing:
    """Order `rows` by the first of the `wanted` measures that they have, or else by their first score."""
    means = mean_scores(rows)
    measures = [*means, LOSS]
    measure = next((name for name in wanted if name in measures), measures[0])
    pairs = _shared_rows(rows, against, measure)
    others = {id(row): other for row, other in pairs}

    seen: Counter[tuple[str, int]] = Counter()
    listed = []
    for row in rows:
        other = others.get(id(row))
        place = row.file, row.line, seen[row.file, row.line]
        listed.append(ListedRow(place, row, other, _gain(row, other, measure)))
        seen[row.file, row.line] += 1
    # Among rows of equal score, the higher loss comes first: the model is further from their reference.
    listed.sort(
        key=lambda each: (
            (each.gain == 0, each.gain > 0, -abs(each.gain)),
            (_merit(each.row, measure), _merit(each.row, LOSS)),
        )
    )
    comparison = None
    if pairs:
        comparison = compare([row for row, _ in pairs], [other for _, other in pairs], measure)
    is_graded = measure != LOSS and all(0 <= row.scores.get(measure, 0) <= 1 for row in rows)
    mean = mean_loss(rows) if measure == LOSS else means[measure]
    return RowListing(listed, measures, measure, mean, is_graded, comparison, _preamble(rows))


def matches(row: ScoredRow, search: str) -> bool:
    """Return whether a row's texts, or its file and line, hold `search` in any case."""
    texts = f"{row.file}:{row.line}", row.prompt, row.reference or "", row.completion or ""
    return any(search.lower() in text.lower() for text in texts)


def values_of_row(row: ScoredRow, first: str) -> list[str]:
    """Write a row's scores and its loss, each as in `exact 0`. The one named `first` leads."""
    values = row.scores | ({} if row.loss is None else {LOSS: row.loss})
    return [f"{name} {number(values[name], 3)}" for name in sorted(values, key=lambda name: name != first)]


def joined_to_fit(parts: Sequence[str], width: int) -> str:
    """Join as many whole parts as fit into `width` cells, since a number that is cut is another number."""
    kept = [inline(part).plain for part in parts]
    text = " · ".join(kept)
    while cell_len(text) > width and kept:
        kept.pop()
        text = " · ".join([*kept, "…"])
    return text


@dataclass(frozen=True)
class RowPart:
    """One labelled text of a row, such as its completion."""

    label: str
    text: str
    colour: str
    spans: list[Span] = field(default_factory=list)
    """Where it differs from the text that it is set against."""
    focus: int = 0
    """The character to keep in view when there is no room for all."""
    is_cut: bool = False
    absence: str = "nothing"
    """What to say in place of an empty text."""

    def written(self, palette: Palette, room: int, one_line: bool = False) -> Text:
        """Write up to `room` characters around the focus, with the differences marked."""
        start = 0
        if self.focus > room * 2 // 3:
            start = max(min(self.focus - room // 3, len(self.text) - room), 0)
        part = start, min(start + room, len(self.text))
        text = marked(self.text, self.spans, f"bold {self.colour}", part, one_line)
        return text or Text(self.absence, f"italic {palette.muted}")

    def in_full(self, palette: Palette, room: int) -> Text:
        """Like `written`, and say what is missing: because there is no room, or because it was cut short."""
        text = Text.assemble(self.written(palette, room))
        if len(self.text) > room:
            text.append(f" ({room:,} of {len(self.text):,} characters)", f"italic {palette.muted}")
        return Text.assemble(text, " ", cut_note(palette.yellow)) if self.is_cut else text


def _against_reference(row: ScoredRow, has_marks: bool) -> tuple[list[Span], list[Span], int]:
    """Return where a row's reference and its completion differ, and the first such character."""
    if not has_marks or row.reference is None or row.completion is None:
        return [], [], 0
    in_reference, in_completion = differences(row.reference, row.completion)
    starts = [spans[0][0] for spans in (in_reference, in_completion) if spans]
    return in_reference, in_completion, min(starts, default=0)


def parts_of(listed: ListedRow, other_name: str, palette: Palette, has_marks: bool) -> Iterator[RowPart]:
    """Yield a row's prompt, its reference, its completion, and the completion that it is compared with."""
    row, other = listed.row, listed.other
    in_reference, in_completion, focus = _against_reference(row, has_marks)
    # A long prompt tends to end with its question, after instructions that all rows share.
    yield RowPart("prompt", row.prompt, "", focus=len(row.prompt))
    if row.reference is not None:
        yield RowPart("reference", row.reference, palette.green, in_reference, focus)
    if row.completion is None:
        yield RowPart("completion", "", "", absence="none is generated without eval.metrics")
        return
    yield RowPart("completion", row.completion, palette.bad, in_completion, focus, row.cut)
    if other and other.completion is not None:
        _, in_other, focus = _against_reference(other, has_marks)
        yield RowPart(other_name, other.completion, palette.bad, in_other, focus, other.cut)


def glimpse(text: str, against: str | None, colour: str, palette: Palette, width: int) -> Text:
    """Write a table's cell of `text`, from just before where it differs from `against`.

    Only the part that the cell can show is matched, so that a page of long rows is quick to draw.
    """
    if against is None:
        return RowPart("", text, colour).written(palette, width, one_line=True)
    shared = shared_start(text, against)
    start = max(shared - 2 * width, 0)
    end = shared + 4 * width
    spans = [(start + a, start + b) for a, b in differences(text[start:end], against[start:end])[0]]
    focus = 0 if text == against else min(shared, spans[0][0] if spans else shared)
    room = max(width - 3, 1)  # three cells are for the brackets and the ellipsis
    # A Chinese character takes two cells, and an escaped control character four.
    if nearby := text[max(focus - room, 0) : focus]:
        room = max(room * len(nearby) // max(inline(nearby).cell_len, len(nearby)), 1)
    return RowPart("", text, colour, spans, focus).written(palette, room, one_line=True)
