"""Finds what would stop scorers, or make them score 0 whatever the model writes, before any model is run."""

import ast
import symtable
from collections.abc import Callable, Iterable, Sequence
from importlib.util import decode_source, find_spec

from workbench.config.project import Project
from workbench.config.scorer_settings import Reward
from workbench.errors import WorkbenchError, nearest
from workbench.findings import Finding, Place
from workbench.scoring.cases import Scorable
from workbench.scoring.forms import form_of, needed_columns
from workbench.scoring.functions import ScoringFunction
from workbench.scoring.json_answers import find_json
from workbench.scoring.math_answers import INSTALL_FIX
from workbench.scoring.number_answers import final_number
from workbench.scoring.scorers import missing_reference

MISSING_COLUMN = "missing_column"

_NO_JSON = (find_json, "is not JSON", "Write it as JSON, or use another scorer.")
_READERS: dict[str | None, tuple[Callable[[str], object], str, str]] = {
    "number": (final_number, "has no number", "Write it in digits, or use another scorer."),
    "json": _NO_JSON,
    "json_fields": _NO_JSON,
}
"""For a check: how it reads a reference, what is wrong if that gives None, and the fix."""


def check_scorers(project: Project, entries: Iterable[Reward], where: object) -> None:
    """Refuse an entry whose function or package is not there. `where` is the setting's place, or the flag."""
    for entry in entries:
        if entry.function:
            check_function(project, entry.function, where)
        if entry.check == "math" and not find_spec("math_verify"):
            raise WorkbenchError(
                "math needs math-verify, which is not installed", where=where, fix=INSTALL_FIX
            )


def check_function(project: Project, function: str, where: object) -> None:
    """Check `file.py:name` by parsing the file, which runs none of its code."""
    file, _, name = function.rpartition(":")
    if not project.path(file).is_file():
        start = "the current folder" if where == "--metric" else "wb.yaml's folder"
        fix = f"Give its path from {start}."
        raise WorkbenchError(f"there is no file {file}", where=where, fix=fix)
    try:
        source = decode_source(project.path(file).read_bytes())
        symbols = symtable.symtable(source, file, "exec").get_symbols()
    except (SyntaxError, ValueError, RecursionError) as error:
        place = Place(file=file, line=getattr(error, "lineno", None) or 1)
        raise WorkbenchError(getattr(error, "msg", str(error)), where=place, fix="Correct it.") from None

    # A function may also be imported, or made by a factory and assigned.
    defined = [each.get_name() for each in symbols if each.is_assigned() or each.is_imported()]
    imports_all = any(
        isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(ast.parse(source))
    )
    if name not in defined and not imports_all:
        meant = nearest(name, defined)
        fix = f"Did you mean {meant}?" if meant else f"Write `def {name}(...):` at the file's top level."
        raise WorkbenchError(f"{file} defines no function {name}", where=where, fix=fix)


def require_columns(functions: Iterable[ScoringFunction], cases: Iterable[Scorable]) -> None:
    """Refuse a function with a required parameter that is neither of its form nor a column of these rows."""
    columns = dict.fromkeys(name for case in cases for name in case.row_values.get("columns", ()))
    for function in functions:
        for name in needed_columns(function.parameters):
            if name in columns:
                continue
            known = ", ".join(form_of(function.parameters).names[:4])
            fix = f"It may take {known}, and the data's other columns ({', '.join(columns)[:200] or 'none'})."
            if meant := nearest(name, columns):
                fix = f"Did you mean {meant}? {fix}"
            message = f"is given no `{name}`, since the data has no such column"
            raise WorkbenchError(message, where=function.name, fix=fix, code=MISSING_COLUMN)


def require_references(entries: Iterable[Reward], cases: Iterable[Scorable]) -> None:
    """Refuse the first row with no reference that an entry's check can compare completions with."""
    checks = [str(entry.check) for entry in entries if entry.needs_reference]
    of_text = [check for check in checks if not check.startswith("json")]
    for case in cases if checks else ():
        if case.reference is None:
            raise missing_reference(checks[0], case)
        if of_text and case.row_values.get("is_structured"):
            raise WorkbenchError(
                f"its reference is a list or an object, which the {of_text[0]} check cannot compare with",
                where=f"{case.file}:{case.line}",
                fix="Use json or a function, or name one part in data.columns.reference, as in answers.0.",
            )


def reference_warnings(entries: Iterable[Reward], cases: Sequence[Scorable]) -> list[Finding]:
    """Warn of references that no completion can match, which would look like a bad model."""
    findings = []
    for read, problem, fix in dict.fromkeys(
        _READERS[entry.check] for entry in entries if entry.check in _READERS
    ):
        places = [f"{case.file}:{case.line}" for case in cases if read(case.reference or "") is None]
        if places:
            rows = f"{len(places):,} of {len(cases):,} rows"
            message = f"the reference {problem}, so no completion can pass, in {rows}"
            findings.append(Finding("warning", places[0], message, fix))
    return findings
