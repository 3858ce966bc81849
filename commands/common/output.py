"""Where commands print: results on stdout, and progress, warnings and errors on stderr."""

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

# Markup and emoji codes are off, so that a user's `[bold]` or `:smile:` prints as it was written.
out = Console(markup=False, highlight=False, emoji=False)
"""The console for results."""
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)
"""The console for progress, warnings and errors."""


def has_terminal() -> bool:
    """Tell whether a full-screen view can open, or a question be asked."""
    streams = sys.stdin, sys.stdout, sys.stderr  # Textual draws on stderr
    return all(stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"


def _nonfinite_as_none(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _nonfinite_as_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_nonfinite_as_none(item) for item in value]
    return value


def print_json(document: Any, indent: int | None = None) -> None:
    """Print `document` on stdout as strict JSON, with `null` for NaN and infinity."""
    print(json.dumps(_nonfinite_as_none(document), indent=indent, allow_nan=False))


def print_findings(findings: Iterable[Finding], console: Console = err) -> None:
    """Print each finding as `level: place: message`, with its fix on the next line."""
    for finding in findings:
        place = literal(f"{finding.place}: " if finding.place else "", "bold")
        level = (f"{finding.level}: ", LEVEL_STYLES[finding.level])
        console.print(Text.assemble(level, place, literal(finding.message)), soft_wrap=True)
        if finding.fix:
            console.print(Text.assemble(("fix: ", "bold green"), literal(finding.fix)), soft_wrap=True)


def print_error(error: WorkbenchError) -> None:
    """Print an error on stderr, in the same form as a finding."""
    print_findings([Finding.at("error", error.place, error.message, error.fix)])
