"""What reading a source met: bad rows, counts and notes."""

from collections import Counter, defaultdict

from workbench.data.rows import BadRow, Row
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Level

MOST_BAD_ROWS_SHOWN = 10
MOST_PLACES_SHOWN = 3

WARNINGS = {
    "truncated": "truncated to the block size of {block_size}, losing the end",
    "too_long": "dropped for being longer than the block size of {block_size}",
    "nothing_left": "dropped because the block size of {block_size} leaves nothing to learn",
    "empty": "dropped for having nothing to learn",
    "special": "found to spell out a special token, which the model sees as that token",
    "merged": "found to have an answer whose first token also holds the end of the header",
    "blank_turn": "found to have a user's turn with no text",
    "same_pair": "found to have the same chosen and rejected answer",
    "reasoning": "found to have reasoning that the chat template leaves out",
}
DROPPED = ("too_long", "nothing_left", "empty", "skipped")


class ReadingReport:
    def __init__(self, name: str, skip_bad_rows: bool) -> None:
        self.name = name
        self.skip_bad_rows = skip_bad_rows
        self.counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = defaultdict(list)
        self._bad: list[tuple[int, str, BadRow]] = []
        self._last_row: dict[str, int] = {}
        self._notes: dict[str, Finding] = {}

    def count(self, event: str, row: Row) -> None:
        """Once a row, however often it happens there."""
        if self._last_row.get(event) == row.number:
            return
        self._last_row[event] = row.number
        self.counts[event] += 1
        if self.counts[event] <= MOST_PLACES_SHOWN:
            self._places[event].append(f"line {row.line}" if row.file == self.name else row.place)

    def note(self, where: str, message: str, level: Level = "note") -> None:
        """Said once, for the first file that it is true of."""
        self._notes.setdefault(message, Finding(level, where, message))

    def reject(self, row: Row, fault: BadRow) -> None:
        self.counts["skipped"] += 1
        if len(self._bad) < MOST_BAD_ROWS_SHOWN:
            self._bad.append((row.number, row.place, fault))
            self._bad.sort(key=lambda bad: bad[0])

    @property
    def failed(self) -> bool:
        return bool(self._bad) and not self.skip_bad_rows

    def error(self, complete: bool = True) -> WorkbenchError:
        fixes = list(dict.fromkeys(fault.fix or "Correct the row." for *_, fault in self._bad))
        if not self.skip_bad_rows:
            fixes.append("Or set data.skip_bad_rows: true to leave bad rows out.")
        count, fix = self.counts["skipped"], " ".join(fixes)
        if count == 1:
            return WorkbenchError(self._bad[0][2].message, where=self._bad[0][1], fix=fix)
        heading = f"{'' if complete else 'at least '}{count:,} bad rows"
        return WorkbenchError(heading + self._bad_lines(MOST_BAD_ROWS_SHOWN), where=self.name, fix=fix)

    def _bad_lines(self, most: int) -> str:
        lines = [f"\n  {place}: {fault.message}" for _, place, fault in self._bad[:most]]
        more = self.counts["skipped"] - len(lines)
        return "".join(lines) + (f"\n  and {more:,} more" if more else "")

    def findings(self, block_size: int) -> list[Finding]:
        messages = []
        if self._bad:
            messages.append(f"{self._share('skipped')} skipped as bad{self._bad_lines(MOST_PLACES_SHOWN)}")
        for event, what in WARNINGS.items():
            if self.counts[event]:
                places = ", ".join(self._places[event]) + ", ..." * (self.counts[event] > MOST_PLACES_SHOWN)
                messages.append(f"{self._share(event)} {what.format(block_size=block_size)} ({places})")
        return [*self._notes.values(), *(Finding("warning", self.name, message) for message in messages)]

    def _share(self, event: str) -> str:
        count = self.counts[event]
        return f"{count:,} of {self.counts['rows']:,} rows {'was' if count == 1 else 'were'}"
