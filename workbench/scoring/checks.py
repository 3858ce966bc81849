"""Finds what would stop scorers, or make them score 0 whatever the model writes, before any model is run."""

import ast
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec

from workbench.config.project import Project
from workbench.config.scorer_settings import REWARD_ARGUMENTS, Reward
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place
from workbench.scoring.json_answers import find_json
from workbench.scoring.math_answers import INSTALL_FIX
from workbench.scoring.number_answers import final_number
from workbench.scoring.scorers import Scorable, missing_reference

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
            _check_function(project, entry.function, where)
        if entry.check == "math" and not find_spec("math_verify"):
            raise WorkbenchError(
                "math needs math-verify, which is not installed", where=where, fix=INSTALL_FIX
            )


def _check_function(project: Project, function: str, where: object) -> None:
    """Check `file.py:name` by parsing the file. Only scoring may run the user's code."""
    file, _, name = function.rpartition(":")
    if not project.path(file).is_file():
        start = "the current folder" if where == "--metric" else "wb.yaml's folder"
        fix = f"Give its path from {start}."
        raise WorkbenchError(f"there is no file {file}", where=where, fix=fix)
    try:
        tree = ast.parse(project.path(file).read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        place = Place(file=file, line=getattr(error, "lineno", None) or 1)
        raise WorkbenchError(getattr(error, "msg", str(error)), where=place, fix="Correct it.") from None

    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    fix = f"Write `def {name}({', '.join(REWARD_ARGUMENTS)}):`, with any of those arguments."
    if name not in functions:
        raise WorkbenchError(f"{file} defines no function {name}", where=where, fix=fix)
    arguments = functions[name].args
    required = arguments.args[: len(arguments.args) - len(arguments.defaults)]
    by_keyword = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    required += [argument for argument, default in by_keyword if default is None]
    for argument in required:
        if argument.arg not in REWARD_ARGUMENTS:
            place = Place(file=file, line=argument.lineno)
            raise WorkbenchError(f"{name} is given no `{argument.arg}`", where=place, fix=fix)


def require_references(entries: Iterable[Reward], cases: Iterable[Scorable]) -> None:
    """Refuse the first row that has no reference, if an entry compares completions with one."""
    if check := next((entry.check for entry in entries if entry.needs_reference), None):
        for case in cases:
            if case.reference is None:
                raise missing_reference(check, case)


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
