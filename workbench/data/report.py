"""Collects the bad rows, warnings and notes that come up while a source is read and tokenized."""

from collections import Counter, defaultdict

from workbench.data.rows import BadRow, Row
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Level

MAX_BAD_ROWS_SHOWN = 10
MAX_PLACES_SHOWN = 3

# What can happen to a good row. Each key is the `code` of its warning, and each text follows
# "3 of 8 rows were".
WARNINGS = {
    "truncated": "truncated to the block size of {block_size}, losing the end",
    "too_long": "dropped for being longer than the block size of {block_size}",
    "nothing_left": "dropped because the block size of {block_size} leaves nothing to learn",
    "labelled_bad": "dropped for being labelled bad, so that only the good ones are learnt",
    "empty": "dropped for having nothing to learn",
    "turns_as_text": "found to have a text that spells out turns, which is trained on as text",
    "common_start": "found to have no prompt, so the common start of the chosen and rejected text is one",
    "special": "found to spell out a special token, which the model sees as that token",
    "merged": "found to have an answer whose first token also holds the end of the header",
    "blank_turn": "found to have a user's turn with no text",
    "same_pair": "found to have the same chosen and rejected answer",
    "reasoning": "found to have reasoning that the chat template leaves out",
    "earlier_reasoning": "found to have reasoning in earlier turns, which the chat template leaves out",
    "prompt": (
        "found to have an answer that the chat template puts after other text than its generation prompt, "
        "so training and prompting differ"
    ),
    "earlier_prompt": (
        "found to have an earlier answer that the chat template puts after other text than its generation "
        "prompt, so training and prompting differ"
    ),
    "rewritten": (
        "found to have earlier turns that the chat template writes otherwise in the last answer's prompt, "
        "so training and prompting differ"
    ),
    "moved_text": (
        "found to have text beside a tool call, which the chat template moves behind the tool's result, "
        "where it is not trained on"
    ),
}
DROPPED = ("too_long", "nothing_left", "empty", "labelled_bad", "skipped")
"""The counts of rows that give no example. `skipped` counts the bad rows."""
BLOCK_SIZE_CODES = ("truncated", "too_long", "nothing_left")
"""The warnings that a larger block size would cure."""


class ReadingReport:
    """What happened to the rows of one source. It ends as either `error()` or `findings()`."""

    def __init__(self, name: str, skip_bad_rows: bool) -> None:
        self.name = name
        self.skip_bad_rows = skip_bad_rows
        self.counts: Counter[str] = Counter()
        """The rows read (`rows`), the bad ones (`skipped`), and those with each key of `WARNINGS`."""
        self.fixes: dict[str, str] = {}
        """What to do about a key of `WARNINGS`, where something can be done."""
        self._first_places: dict[str, list[str]] = defaultdict(list)
        self._last_row_counted: dict[str, int] = {}
        self._bad_rows: list[tuple[int, Finding]] = []
        self._notes: dict[str, Finding] = {}

    def count(self, code: str, row: Row) -> None:
        """Count a row towards one of `WARNINGS`. A row counts once, however often it is reported."""
        if self._last_row_counted.get(code) == row.number:
            return
        self._last_row_counted[code] = row.number
        self.counts[code] += 1
        if self.counts[code] <= MAX_PLACES_SHOWN:
            place = f"line {row.line}" if row.file == self.name else str(row.place)
            self._first_places[code].append(place)

    def note(self, where: str, message: str, level: Level = "note", fix: str = "") -> None:
        """Record a remark about a file. If it is true of several files, only the first is named."""
        self._notes.setdefault(message, Finding(level, where, message, fix))

    def reject(self, row: Row, error: BadRow) -> None:
        """Count a bad row, and keep its error if it is among the first few."""
        self.counts["skipped"] += 1
        if len(self._bad_rows) < MAX_BAD_ROWS_SHOWN:
            finding = Finding.at("error", row.place, error.message, error.fix or "Correct the row.")
            self._bad_rows.append((row.number, finding))
            # Reading runs ahead of tokenizing, so rows are not rejected in the file's order.
            self._bad_rows.sort(key=lambda numbered: numbered[0])

    @property
    def failed(self) -> bool:
        """Whether a bad row has been met, and bad rows may not be skipped."""
        return bool(self._bad_rows) and not self.skip_bad_rows

    def error(self, complete: bool = True) -> WorkbenchError:
        """Make the error that lists the bad rows. `complete` says that the source was read to its end."""
        findings = [finding for _, finding in self._bad_rows]
        fixes = list(dict.fromkeys(finding.fix for finding in findings))
        if not self.skip_bad_rows:
            fixes.append("Or set data.skip_bad_rows: true to leave bad rows out.")
        fix = " ".join(fixes)
        count = self.counts["skipped"]
        if count == 1:
            return WorkbenchError(findings[0].message, where=findings[0].place, fix=fix)
        heading = f"{count:,} bad rows" if complete else f"at least {count:,} bad rows"
        message = heading + self._list_bad_rows(MAX_BAD_ROWS_SHOWN)
        return WorkbenchError(message, where=self.name, fix=fix, findings=findings)

    def findings(self, block_size: int) -> list[Finding]:
        """List the notes, and then one warning for each thing that happened to some rows."""
        findings = list(self._notes.values())
        if self._bad_rows:
            message = f"{self._how_many('skipped')} skipped as bad{self._list_bad_rows(MAX_PLACES_SHOWN)}"
            findings.append(Finding("warning", self.name, message, code="skipped"))
        for code, what in WARNINGS.items():
            if not self.counts[code]:
                continue
            places = ", ".join(self._first_places[code])
            if self.counts[code] > MAX_PLACES_SHOWN:
                places += ", ..."
            message = f"{self._how_many(code)} {what.format(block_size=block_size)} ({places})"
            findings.append(Finding("warning", self.name, message, self.fixes.get(code, ""), code=code))
        return findings

    def _list_bad_rows(self, limit: int) -> str:
        lines = [f"\n  {finding.place}: {finding.message}" for _, finding in self._bad_rows[:limit]]
        if not_shown := self.counts["skipped"] - len(lines):
            lines.append(f"\n  and {not_shown:,} more")
        return "".join(lines)

    def _how_many(self, code: str) -> str:
        count = self.counts[code]
        verb = "was" if count == 1 else "were"
        return f"{count:,} of {self.counts['rows']:,} rows {verb}"
