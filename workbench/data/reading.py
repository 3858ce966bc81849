"""Reads a source as batches of good rows that are all of one kind. Bad rows go to its report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from workbench.config.project import Project
from workbench.data import arrow_file, labels, token_encoder
from workbench.data.columns import (
    ANSWER_ROLES,
    AmbiguousColumns,
    ColumnMapping,
    KeyPath,
    find_column,
    list_names,
    recognise,
    suggest_columns,
)
from workbench.data.dialects import Dialects
from workbench.data.formats import RowFormats
from workbench.data.json_file import read_json
from workbench.data.report import ReadingReport
from workbench.data.row_values import row_values, settle_last_turn, write_out_reference
from workbench.data.rows import BadRow, Passage, Row, refuse_bad_cell
from workbench.data.shapes import Chat, add_system_prompt, as_feedback, shape_row
from workbench.data.sources import FORMATS, DataSource
from workbench.data.spreadsheet_file import read_spreadsheet
from workbench.data.table_file import read_table
from workbench.data.text_file import in_passages, read_text
from workbench.data.token_encoder import Tokens
from workbench.errors import WorkbenchError, nearest
from workbench.objectives import DataKind

# A batch ends at whichever of these it reaches first.
BATCH_ROWS = 1024
BATCH_CHARACTERS = 1 << 20
# A source's kind is decided from this much of its start.
SAMPLE_ROWS = 100
SAMPLE_CHARACTERS = 8 << 20
# Once a bad row has doomed the command, reading goes on only this far, to find more errors to show.
MAX_BAD_ROWS = 1000
MAX_CHARACTERS_AFTER_FAILURE = 8 << 20
# One more than `list_names` shows, so that it can tell that there are more.
_MAX_UNUSED_KEYS = 21


class SourceReader:
    """Reads one source, once. Constructing it reads the first rows, to decide the source's `kind`."""

    def __init__(self, project: Project, source: DataSource, report: ReadingReport) -> None:
        self._project = project
        self._source = source
        preferred = "prompts" if source.as_prompts else project.settings.spec.data_kind
        self._preferred: DataKind = preferred
        """`columns.recognise` explains it."""
        self._report = report
        self._formats = RowFormats(source.name, source.columns, report)
        self._formatted_roles = self._formats.roles
        self._dialects = Dialects(report)
        # Rows may differ in their keys, but seldom in many ways.
        self._mapping_for = lru_cache(256)(self._recognise)
        # These are for `describe`. The dicts serve as ordered sets.
        self._roles_read: dict[str, None] = {}
        self._used_keys: set[str] = set()
        self._unused_keys: dict[str, None] = {}

        rows = self._read_files()
        sample = _take_sample(rows)
        self._source = replace(source, columns=self._formats.bind(_keys_of(sample), source.as_prompts))
        sample = [self._formats.apply(row) for row in sample]
        self._formats.warn_if_constant(sample)
        self._used_keys |= self._formats.used_keys
        self._rows = chain(sample, map(self._formats.apply, rows))
        self.is_tokenized = False
        """Whether the rows are token ids. They count as text or as conversations, whichever is wanted."""
        self._row_kind = self._decide_kind(sample)
        self.label_column = self._find_label_column(sample, project.detects_labels)
        """Where a row says whether its completion is good or bad. None: the source has no labels."""
        self._labels = labels.LabelReader()
        self.kind = self._row_kind
        # An objective that imitates conversations is given the good ones, and needs no labels.
        has_labels = self.label_column and preferred != "conversations"
        if has_labels or (self._row_kind == "pairs" and preferred == "feedback"):
            self.kind = "feedback"
        if project.settings.data.system and (self.kind == "text" or self.is_tokenized):
            report.note(source.name, "has no turns, so data.system has no effect on it", "warning")
        if self._formatted_roles and any(isinstance(row.content, Passage) for row in sample):
            report.note(source.name, "has no columns, so data.format has no effect on it", "warning")

    def batches(self) -> Iterator[list[Row]]:
        """Yield the good rows, each with a `Passage`, `Chat` or `Tokens`. The last batch may be empty."""
        batch: list[Row] = []
        size = 0
        for row in self._good_rows():
            batch.append(row)
            size += row.size
            if len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        yield batch

    def describe(self) -> str:
        """Say how the rows read so far were understood, and which columns and files were not used."""
        source = self._source
        description = f"read as {self.kind}"
        if self._roles_read:
            description += f" ({list_names(self._roles_read)})"
        if source.hub_rows is None and len(source.files) > 1:
            names = [file.name for file in source.files]
            description += f" from {len(names):,} files: {list_names(names, 5)}"
        used = self._used_keys | self._formats.used_keys
        if unused := [key for key in self._unused_keys if key not in used]:
            description += f"; columns not used: {list_names(unused)}"
        if source.ignored:
            description += f"; files not read: {list_names(source.ignored, 5)}"
        return description

    def _read_files(self) -> Iterator[Row]:
        source = self._source
        columns = self._formats.header_names
        short_floats = self._project.short_floats
        if source.hub_rows is not None:
            batches = source.hub_rows.with_format("arrow").iter(arrow_file.BATCH_ROWS)
            yield from arrow_file.read_batches(source.name, batches, short_floats)
            return
        for file in source.files:
            match FORMATS[file.suffix]:
                case "json":
                    yield from read_json(file)
                case "parquet":
                    yield from arrow_file.read_parquet(file, short_floats)
                case "text":
                    yield from read_text(file)
                case "table":
                    yield from read_table(file, columns, self._report, fences=self._project.corrects_rows)
                case "spreadsheet":
                    yield from read_spreadsheet(file, columns, self._report)

    def _columns_for(self, keys: Sequence[str]) -> dict[Any, Any]:
        """Return `data.columns` as it applies to rows with these keys."""
        columns = self._source.columns
        if not self._source.as_prompts:
            return columns
        return {
            role: column
            for role, column in columns.items()
            if role not in ANSWER_ROLES or column is None or find_column(column, keys)
        }

    def _recognise(self, keys: tuple[str, ...]) -> ColumnMapping:
        # Feedback is read as conversations are, and `_labelled` then adds the label.
        preferred = "conversations" if self._preferred == "feedback" else self._preferred
        try:
            mapping = recognise(keys, self._columns_for(keys), preferred)
        except BadRow as error:
            if (
                "input_ids" not in keys
                or isinstance(error, AmbiguousColumns)
                or any(self._source.columns.values())
            ):
                raise
            paths: dict[str, KeyPath] = {key: (key,) for key in token_encoder.COLUMNS if key in keys}
            mapping = ColumnMapping("text" if self._preferred == "text" else "conversations", paths)
        if "input_ids" in keys and "input_ids" not in mapping.paths:
            switched_off = ", ".join(f"{role}: null" for role in mapping.paths)
            fix = f"To train on the ids as they are, set data.columns: {{{switched_off}}}."
            message = "its text is tokenized afresh, so its input_ids and their labels are not used"
            self._report.note(self._source.name, message, "warning", fix)
        for role, path in mapping.paths.items():
            self._used_keys.add(path[0])
            self._roles_read[f"{role}: {'.'.join(path)}"] = None
        if len(self._unused_keys) < _MAX_UNUSED_KEYS:
            self._unused_keys |= dict.fromkeys(key for key in keys if key not in self._used_keys)
        return mapping

    def _decide_kind(self, sample: list[Row]) -> DataKind:
        """Return the commonest kind in the sample, or refuse a source whose columns are not understood."""
        source = self._source
        if not sample:
            raise WorkbenchError("has no rows", where=source.name, fix="Is it the right file?")
        records = [row.content for row in sample if isinstance(row.content, dict)]
        keys = _keys_of(sample)
        is_table = any(row.is_of_table for row in sample)
        for role, column in self._columns_for(keys).items():
            if keys and role != "label" and column is not None and not find_column(column, keys):
                raise self._no_column(role, keys, suggest_columns(records[0], is_table))

        kinds: Counter[DataKind] = Counter("text" for row in sample if isinstance(row.content, Passage))
        ambiguity = ""
        for fields in records:
            try:
                mapping = self._mapping_for(_keys_with_values(fields))
                kinds[mapping.kind] += 1
                self.is_tokenized |= "input_ids" in mapping.paths
            except BadRow as error:
                ambiguity = f"{error.message}; " if isinstance(error, AmbiguousColumns) else ""
        if keys and not kinds:
            message = f"cannot tell what to train on: {ambiguity}the columns are {list_names(keys)}"
            raise WorkbenchError(message, where=source.name, fix=suggest_columns(records[0], is_table))
        # A row that has lost its completion looks like a prompt, so any other kind outvotes prompts. If
        # every row so far is bad, the default lets reading go on to report them.
        return max(kinds, key=lambda kind: (kind != "prompts", kinds[kind]), default="conversations")

    def _no_column(self, role: str, keys: list[str], fix: str) -> WorkbenchError:
        """Make the error for a column that `data.columns` names in vain. `fix` is for one that is no typo."""
        column = self._source.columns[role]
        similar = nearest(str(column), keys)
        return WorkbenchError(
            f"has no column {column!r}, which data.columns.{role} names; it has {list_names(keys)}",
            where=self._source.name,
            fix=f"Did you mean {similar}?" if similar else fix,
        )

    def _find_label_column(self, sample: list[Row], detects: bool) -> KeyPath | None:
        """Return the column that `data.columns.label` names, or else the one that is detected."""
        keys = _keys_of(sample)
        if self._row_kind != "conversations" or self.is_tokenized or not keys:
            return None
        path = None
        if (named := self._source.columns.get("label")) is not None:
            if not (path := find_column(named, keys)):
                raise self._no_column("label", keys, "Name the column that says good or bad.")
        elif detects and "label" not in self._source.columns:
            unused = [key for key in keys if key not in self._used_keys]
            rows = list(self._with_completions(sample))
            if key := labels.detect_column(unused, rows, is_needed=self._preferred == "feedback"):
                path = (key,)
        if path:
            self._used_keys.add(path[0])
            self._roles_read[f"label: {'.'.join(path)}"] = None
        return path

    def _with_completions(self, sample: list[Row]) -> Iterator[tuple[dict[str, Any], str]]:
        for row in sample:
            if isinstance(row.content, dict):
                with suppress(BadRow):  # it is reported when its turn comes
                    mapping = self._mapping_for(_keys_with_values(row.content))
                    chat = self._content(row, mapping, Dialects(ReadingReport("", skip_bad_rows=True)))
                    if isinstance(chat, Chat):
                        yield row.content, chat.sides[0].messages[-1]["content"]

    def _good_rows(self) -> Iterator[Row]:
        report = self._report
        size_since_failure = 0
        for row in self._rows:
            continues_document = isinstance(row.content, Passage) and row.content.before
            if not continues_document:
                report.counts["rows"] += 1
            row.number = report.counts["rows"]
            try:
                self._shape(row)
                if not report.failed:
                    yield from self._labelled(row) if isinstance(row.content, Chat) else in_passages(row)
            except BadRow as error:
                report.reject(row, error)
            if report.failed:
                size_since_failure += row.size
                has_seen_enough = report.counts["skipped"] >= MAX_BAD_ROWS
                if has_seen_enough or size_since_failure > MAX_CHARACTERS_AFTER_FAILURE:
                    raise report.error(complete=False)
        if report.failed:
            raise report.error()

    def _shape(self, row: Row) -> None:
        """Replace a row's fields by a `Passage` or `Chat`, or raise `BadRow`."""
        if isinstance(row.content, BadRow):
            raise row.content
        if isinstance(row.content, Passage):
            self._check_kind("text")
            return
        keys = _keys_with_values(row.content)
        mapping = self._mapping_for(keys)
        if mapping.kind == "prompts" and self._row_kind == "conversations":
            raise BadRow(f"has no answer; it has {list_names(keys)}")
        self._check_kind(mapping.kind, "input_ids" in mapping.paths)
        fields = row.content
        row.content = self._content(row, mapping, self._dialects)
        if self.label_column:
            label = None
            with suppress(BadRow):
                label = ColumnMapping("feedback", {"label": self.label_column}).values(fields)["label"]
            row.content.is_good = self._labels.is_good(label)

    def _labelled(self, row: Row) -> Iterator[Row]:
        """Yield what a chat gives, by its label and the source's kind: itself, nothing, or a pair's sides."""
        if self.kind == "feedback":
            yield from (replace(row, content=chat) for chat in as_feedback(row.content))
        elif row.content.is_good is False:
            self._report.count("labelled_bad", row)
        else:
            yield row

    def _content(self, row: Row, mapping: ColumnMapping, dialects: Dialects) -> Passage | Chat | Tokens:
        values = mapping.values(row.content)
        if row.is_of_table:
            for value in values.values():
                refuse_bad_cell(value)
        if self.is_tokenized:
            return token_encoder.read_tokens(values)
        if self._project.corrects_rows:
            dialects.rewrite(values, row, self._formatted_roles)
        is_prompt = mapping.kind == "prompts" and self._project.corrects_rows
        if mapping.kind != "text":
            row.values = row_values(row.content, mapping, values)
            if is_prompt:
                write_out_reference(values, row.values)
        content = shape_row(values, mapping.kind)
        if is_prompt and isinstance(content, Chat):
            settle_last_turn(content, values, row, self._report)
        if isinstance(content, Chat) and (system := self._project.settings.data.system):
            add_system_prompt(content, system)
        return content

    def _check_kind(self, kind: DataKind, is_tokenized: bool = False) -> None:
        if is_tokenized != self.is_tokenized:
            fix = "Give token ids and text each their own entry in data.train."
            raise BadRow("has token ids, among rows of text" if is_tokenized else "has no input_ids", fix)
        if kind != self._row_kind:
            fix = "Correct it, or give each kind of data its own entry in data.train."
            raise BadRow(f"has the shape of {kind}, among rows of {self._row_kind}", fix)


def _take_sample(rows: Iterator[Row]) -> list[Row]:
    sample = []
    size = 0
    for row in islice(rows, SAMPLE_ROWS):
        sample.append(row)
        size += row.size
        if size > SAMPLE_CHARACTERS:
            break
    return sample


def _keys_of(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows if isinstance(row.content, dict) for key in row.content))


def _keys_with_values(fields: dict[str, object]) -> tuple[str, ...]:
    """A null counts as a missing key, since Parquet and pandas give every row the keys of all rows."""
    return tuple(key for key, value in fields.items() if value is not None)
