"""A source as batches of good rows of one kind. Bad rows go to the report."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from workbench.data import arrow_file
from workbench.data.advice import advice
from workbench.data.columns import ColumnMapping, Kind, listed, locate, recognise
from workbench.data.json_file import read_json
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Passage, Row
from workbench.data.shapes import shape
from workbench.data.sources import FORMATS, DataSource
from workbench.data.table_file import read_table
from workbench.data.text_file import in_passages, read_text
from workbench.errors import WorkbenchError, nearest

BATCH_ROWS, BATCH_CHARACTERS = 1024, 1 << 20
SAMPLE_ROWS = 100
# Once the command is bound to fail, it looks only so far for more faults to show.
MOST_BAD_ROWS, MOST_CHARACTERS_AFTER_FAILURE = 1000, 8 << 20
_MOST_UNUSED = 21


class Reader:
    def __init__(
        self, source: DataSource, objective: str, report: ReadingReport, short_floats: bool = True
    ) -> None:
        self._source, self._objective, self._report = source, objective, report
        self._short_floats = short_floats
        self._layout = lru_cache(256)(self._recognise)
        self._used: dict[str, None] = {}
        self._used_keys: set[str] = set()
        self._unused: dict[str, None] = {}
        rows, sample, size = self._read(), [], 0
        for row in islice(rows, SAMPLE_ROWS):
            sample.append(row)
            if (size := size + row.size) > 8 * BATCH_CHARACTERS:
                break
        self._rows = chain(sample, rows)
        self.kind = self._commonest_kind(sample)

    def _read(self) -> Iterator[Row]:
        source = self._source
        if source.hub_rows is not None:
            batches = source.hub_rows.with_format("arrow").iter(arrow_file.BATCH_ROWS)
            yield from arrow_file.read_batches(source.name, batches, self._short_floats)
            return
        read_parquet = partial(arrow_file.read_parquet, short_floats=self._short_floats)
        readers: dict[str, Any] = {"json": read_json, "parquet": read_parquet, "text": read_text}
        for file in source.files:
            reader = readers.get(FORMATS[file.suffix])
            yield from reader(file) if reader else read_table(file, source.columns, self._report)

    def _recognise(self, keys: tuple[str, ...]) -> ColumnMapping:
        layout = recognise(keys, self._source.columns, self._objective)
        self._used_keys |= {path[0] for path in layout.paths.values()}
        if len(self._unused) < _MOST_UNUSED:
            self._unused |= dict.fromkeys(key for key in keys if key not in self._used_keys)
        self._used |= dict.fromkeys(f"{role}: {'.'.join(path)}" for role, path in layout.paths.items())
        return layout

    def _commonest_kind(self, sample: list[Row]) -> Kind:
        name = self._source.name
        if not sample:
            raise WorkbenchError("has no rows", where=name, fix="Is it the right file?")
        mappings = [row.content for row in sample if isinstance(row.content, dict)]
        keys = list(dict.fromkeys(key for fields in mappings for key in fields))
        is_table = any(FORMATS.get(file.suffix) == "table" for file in self._source.files)
        for role, column in self._source.columns.items():
            if keys and column is not None and not locate(column, keys):
                match = nearest(str(column), keys)
                raise WorkbenchError(
                    f"has no column {column!r}, which data.columns.{role} names; it has {listed(keys)}",
                    where=name,
                    fix=f"Did you mean {match}?" if match else advice(mappings[0], is_table),
                )
        kinds: Counter[Kind] = Counter("text" for row in sample if isinstance(row.content, Passage))
        problem = ""
        for fields in mappings:
            try:
                kinds[self._layout(_present(fields)).kind] += 1
            except BadRow as fault:
                problem = f"{fault.message}; " if "could be" in fault.message else ""
        if keys and not kinds:
            message = f"cannot tell what to train on: {problem}the columns are {listed(keys)}"
            raise WorkbenchError(message, where=name, fix=advice(mappings[0], is_table))
        # A row that has lost its answer looks like a prompt, so any answer in the sample settles it.
        return max(kinds, key=lambda kind: (kind != "prompts", kinds[kind]), default="conversations")

    def batches(self) -> Iterator[list[Row]]:
        batch: list[Row] = []
        size = 0
        for row in self._good_rows():
            batch.append(row)
            size += row.size
            if len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _good_rows(self) -> Iterator[Row]:
        report, counts, size_since_failure = self._report, self._report.counts, 0
        for row in self._rows:
            counts["rows"] += not (isinstance(row.content, Passage) and row.content.before)
            row.number = counts["rows"]
            try:
                self._shape(row)
                if not report.failed:
                    yield from in_passages(row)
            except BadRow as fault:
                report.reject(row, fault)
            if report.failed:
                size_since_failure += row.size
                if counts["skipped"] >= MOST_BAD_ROWS or size_since_failure > MOST_CHARACTERS_AFTER_FAILURE:
                    raise report.error(complete=False)
        if report.failed:
            raise report.error()

    def _shape(self, row: Row) -> None:
        if isinstance(row.content, BadRow):
            raise row.content
        layout = None if isinstance(row.content, Passage) else self._layout(_present(row.content))
        kind = layout.kind if layout else "text"
        if (kind, self.kind) == ("prompts", "conversations"):
            raise BadRow(f"has no answer; it has {listed(_present(row.content))}")
        if kind != self.kind:
            fix = "Correct it, or give each kind of data its own entry in data.train."
            raise BadRow(f"has the shape of {kind}, among rows of {self.kind}", fix)
        if layout:
            row.content = shape(row.content, layout)

    def describe(self) -> str:
        """How the source was understood."""
        files = [file.name for file in self._source.files] if self._source.hub_rows is None else []
        parts = [f"read as {self.kind}" + f" ({listed(self._used)})" * bool(self._used)]
        if len(files) > 1:
            parts[0] += f" from {len(files):,} files: {listed(files, 5)}"
        if unused := [key for key in self._unused if key not in self._used_keys]:
            parts.append(f"columns not used: {listed(unused)}")
        if self._source.ignored:
            parts.append(f"files not read: {listed(self._source.ignored, 5)}")
        return "; ".join(parts)


def _present(fields: dict[str, object]) -> tuple[str, ...]:
    return tuple(key for key, value in fields.items() if value is not None)
