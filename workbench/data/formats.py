"""Applies `data.format`: Jinja templates that make a row's prompt, response and so on from its columns.

A cell is a value that a template is given. It is never rendered as a template itself.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workbench.config.sandbox import BudgetedTemplate, OverBudgetError
from workbench.data.columns import (
    ANSWER_ROLES,
    USUAL_NAMES,
    Format,
    as_variable,
    find_column,
    list_names,
    normalized,
)
from workbench.data.json_values import WrittenFloat
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Row, checked, refuse_bad_cell
from workbench.data.turns import as_text
from workbench.errors import WorkbenchError, nearest

_NEVER_BLANK = ("text", "prompt", "response", "chosen", "rejected")
_CONTEXT_ROLES = ("input", "system", "history")
_POSITION_FILTER = "position in a list"


class _Absent(StrictUndefined):
    """What a row lacks. `{% if hint %}` may ask for it, and any other use spoils the row."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Number(WrittenFloat):
    """A JSON number that is joined to text as it was written."""

    def __str__(self) -> str:
        return self.written


def _printed(value: Any) -> str:
    """Write a value as a data file would, and not as Python does."""
    if isinstance(value, Iterator | tuple):
        value = list(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bool | WrittenFloat):
        return as_text(value, "")
    return "" if value is None else str(value)


def _to_float(value: Any, default: Any = None) -> Any:
    """Jinja's own `float` and `int` give 0 for a cell that is no number, which would pick the wrong label."""
    with suppress(InvalidOperation, TypeError, ValueError):
        if (number := Decimal(value)).is_finite():
            return float(number)
    if default is None:
        raise ValueError(f"{str(value)[:40]!r} is not a number")
    return default


def _to_int(value: Any, default: Any = None) -> Any:
    with suppress(TypeError, ValueError, OverflowError):
        return int(value)
    number = _to_float(value, default)
    return int(number) if isinstance(number, float) else number


def _position(index: Any, length: int) -> Any:
    """Check an index into a written list. Many data sets label a row -1 to say that it has no label."""
    if isinstance(index, str):
        raise ValueError(f"the position {index[:40]!r} is text; put `| int` after its column's name")
    if isinstance(index, int) and not 0 <= index < length:
        raise ValueError(f"a list of {length} has no position {index}")
    return index


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(undefined=_Absent, finalize=_printed)
    environment.filters |= {"int": _to_int, "float": _to_float, _POSITION_FILTER: _position}
    del environment.filters["random"]  # the same rows must give the same tokens at a resume
    return environment


class _Cells:
    """The variable `row`, for columns whose names Jinja cannot spell: `row['Review text']`."""

    def __init__(self, fields: dict[str, Any], used_keys: set[str]) -> None:
        self._fields = fields
        self._used_keys = used_keys

    def __getitem__(self, name: object) -> Any:
        key = name if name in self._fields else _key(str(name), list(self._fields))
        if not isinstance(key, str):
            raise KeyError(name)
        self._used_keys.add(key)
        value = self._fields[key]
        refuse_bad_cell(value)
        if value is None:
            return ""  # as the same table has it in a CSV file
        return _Number(value.written) if isinstance(value, WrittenFloat) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)


class _Template(NamedTuple):
    compiled: BudgetedTemplate
    names: list[str]
    """The columns that it reads, as it spells them."""
    optional: set[str]
    """The names that need not be columns: Jinja's own, and those whose absence the template allows for."""


def _variables(tree: nodes.Template) -> set[str]:
    """Return all the names that a template uses, other than `row`."""
    # Jinja's own `meta.find_undeclared_variables` computes constant expressions, with no limit on their work.
    return {name.name for name in tree.find_all(nodes.Name)} - {"row"}


def _names_in_row(tree: nodes.Template) -> Iterator[str]:
    """Yield the columns that are read as `row.name` or `row['name']`."""
    row = nodes.Name("row", "load")
    yield from (node.attr for node in tree.find_all(nodes.Getattr) if node.node == row)
    for item in tree.find_all(nodes.Getitem):
        if item.node == row and isinstance(item.arg, nodes.Const):
            yield str(item.arg.value)


def _names_that_may_be_absent(tree: nodes.Template) -> Iterator[str]:
    """Yield the names that the template defines itself, or whose absence it allows for."""
    yield "loop"
    yield from (name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
    yield from (macro.name for macro in tree.find_all(nodes.Macro))
    checks: list[nodes.Filter | nodes.Test] = [*tree.find_all(nodes.Filter), *tree.find_all(nodes.Test)]
    for check in checks:
        if check.name in ("default", "d", "defined", "undefined") and isinstance(check.node, nodes.Name):
            yield check.node.name


def _check_positions(tree: nodes.Template) -> None:
    """Put `_position` around each index into a list that the template writes out."""
    for item in list(tree.find_all(nodes.Getitem)):
        if isinstance(item.node, nodes.List | nodes.Tuple) and not isinstance(item.arg, nodes.Slice):
            length = nodes.Const(len(item.node.items))
            item.arg = nodes.Filter(item.arg, _POSITION_FILTER, [length], [], None, None, lineno=item.lineno)


def _compile(role: str, source: str) -> _Template:
    environment = _environment()
    try:
        tree = BudgetedTemplate.parse(source, environment)
        names = sorted({*_variables(tree), *_names_in_row(tree)})
        optional = {*environment.globals, *_names_that_may_be_absent(tree)}
        _check_positions(tree)
        return _Template(BudgetedTemplate(tree, environment), names, optional)
    except (TemplateSyntaxError, ValueError, RecursionError, SyntaxError) as error:
        fix = "Write a column as {{ name }}, or as {{ row['Its name'] }}."
        message = f"not a valid Jinja template: {error}"
        raise WorkbenchError(message, where=f"data.format.{role}", fix=fix) from None


class RowFormats:
    """The formats of one source. Each adds a field to a row, which is then read like any named column."""

    def __init__(self, name: str, columns: dict[Any, Any], report: ReadingReport) -> None:
        """`columns` is the source's, with a `Format` for each role that has one."""
        self._name = name
        self._given = columns
        self._report = report
        self._templates = {
            role: _compile(role, column.template)
            for role, column in columns.items()
            if isinstance(column, Format)
        }
        self._answers_are_optional = False
        self.used_keys: set[str] = set()
        """The keys of the rows that the formats have read."""

    @property
    def roles(self) -> set[str]:
        """The roles that are formatted."""
        return set(self._templates)

    @property
    def header_names(self) -> dict[Any, Any]:
        """The source's `columns` with those that formats read, by which a table's header is found."""
        named = {role: column for role, column in self._given.items() if not isinstance(column, Format)}
        return named | {(name,): name for template in self._templates.values() for name in template.names}

    def bind(self, keys: Sequence[str], as_prompts: bool) -> dict[Any, Any]:
        """Check the formats against the first rows' keys. Return `data.columns` for the formatted rows."""
        self._answers_are_optional = as_prompts
        columns = dict(self._given)
        for role, template in list(self._templates.items()):
            missing = [
                name for name in template.names if name not in template.optional and not _key(name, keys)
            ]
            if missing and as_prompts and role in ANSWER_ROLES:
                del self._templates[role], columns[role]
                continue
            if missing and keys:
                similar = nearest(missing[0], keys)
                fix = f"Did you mean {as_variable(similar)}?" if similar else "Write a column as {{ name }}."
                message = (
                    f"has no column {missing[0]!r}, which data.format.{role} reads; it has {list_names(keys)}"
                )
                raise WorkbenchError(message, where=self._name, fix=fix)
            if not template.names and (key := _meant_column(self._given[role].template, keys)):
                fix = f'Write "{{{{ {as_variable(key)} }}}}".'
                raise WorkbenchError("reads no column", where=f"data.format.{role}", fix=fix)
            columns[role] = f"format.{role}"
        # A column that a format has put into the prompt must not be added to the prompt a second time.
        in_prompt = {
            normalized(name) for role in self.roles - ANSWER_ROLES for name in self._templates[role].names
        }
        return {role: None for role in _CONTEXT_ROLES if in_prompt & {*USUAL_NAMES[role]}} | columns

    def apply(self, row: Row) -> Row:
        """Add the formats' fields to a row, or make it a bad row."""
        if not self._templates or not isinstance(row.content, dict):
            return row
        fields = dict(row.content)
        for role in self._templates:
            try:
                fields[f"format.{role}"] = self._render(role, row.content, row.size)
            except BadRow as error:
                if not (self._answers_are_optional and role in ANSWER_ROLES):
                    row.content = error
                    return row
                message = f"data.format.{role} fails on some rows, which so have no reference"
                self._report.note(str(row.place), message)
        row.content = fields
        row.size += sum(len(fields.get(f"format.{role}", "")) for role in self._templates)
        return row

    def warn_if_constant(self, sample: list[Row]) -> None:
        """Warn of a format that reads columns to no effect, as `label == 1` does with the text "1"."""
        records = [row.content for row in sample if isinstance(row.content, dict)]
        for role, template in self._templates.items():
            keys = {_key(name, list(self.used_keys)) for name in template.names}
            results = {fields.get(f"format.{role}") for fields in records}
            cells = {str([fields.get(key) for key in keys]) for fields in records}
            if (
                role in (*_NEVER_BLANK, "reference")
                and len(results) == 1 < len(cells)
                and None not in results
            ):
                message = f"data.format.{role} gives the same text for the first {len(records):,} rows"
                fix = "A table's cells are text: compare one with '1', or put `| int` after its name."
                self._report.note(self._name, message, "warning", fix)

    def _render(self, role: str, fields: dict[str, Any], size: int) -> str:
        template = self._templates[role]
        row = _Cells(fields, self.used_keys)
        cells = {}
        for name in template.names:
            with suppress(KeyError):
                cells[name] = row[name]
        is_blank = all(isinstance(cell, str) and not cell.strip() for cell in cells.values())
        if role in _NEVER_BLANK and cells and is_blank and cells.keys() - template.optional:
            raise BadRow(f"has nothing in {list_names(cells)}, which data.format.{role} reads")
        try:
            return checked(template.compiled.render({"row": row} | cells, size))
        except BadRow:
            raise
        except OverBudgetError as error:  # skipping such rows would spend the budget on each of them
            raise WorkbenchError(str(error), where=f"data.format.{role}", fix="Simplify it.") from None
        except Exception as error:  # a template can raise anything
            fix = "Correct the row or the format."
            if isinstance(error, UndefinedError):
                fix += " `| default('')` allows for a value that only some rows have."
            raise BadRow(f"data.format.{role} fails: {str(error)[:200]}", fix) from None


def _key(name: str, keys: Sequence[str]) -> str | None:
    path = find_column(name, keys)
    return path[0] if path and len(path) == 1 else None


def _meant_column(source: str, keys: Sequence[str]) -> str | None:
    """Return the column that a template names as other tools would: `sentence`, or `{sentence}`."""
    return next(
        filter(None, (_key(name, keys) for name in [source, *re.findall(r"{([^{}]+)}", source)])), None
    )
