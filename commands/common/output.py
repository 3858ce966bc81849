"""Where commands print: results on stdout, everything else on stderr."""

import json
import math
import os
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.views.text import LEVEL_STYLES, literal

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def has_terminal() -> bool:
    streams = sys.stdin, sys.stdout, sys.stderr  # Textual draws on the last
    return all(stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def print_json(document: Any, indent: int | None = None) -> None:
    print(json.dumps(_finite(document), indent=indent, allow_nan=False))


def print_findings(findings: Iterable[Finding], console: Console = err) -> None:
    for finding in findings:
        place = literal(f"{finding.place}: " if finding.place else "", "bold")
        level = (f"{finding.level}: ", LEVEL_STYLES[finding.level])
        console.print(Text.assemble(level, place, literal(finding.message)), soft_wrap=True)
        if finding.fix:
            console.print(Text.assemble(("fix: ", "bold green"), literal(finding.fix)), soft_wrap=True)


def print_error(error: WorkbenchError) -> None:
    print_findings([Finding.at("error", error.place, error.message, error.fix)])
