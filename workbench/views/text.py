"""Show users' text safely, and write numbers as people read them.

Names, paths and data may hold Rich markup or a terminal's escape codes. Anything that wb did not write itself
goes through `literal`, `inline` or `printable` before it is printed.
"""

import math
import re

from rich.text import Text

LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
"""The style of each level of finding, the gravest first."""
CUT = "✂"
"""The mark of a completion that was cut short."""
# C0 and C1 controls but tab and newline, bidirectional overrides, and surrogates, which cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` with whatever a terminal would act on spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def literal(text: object, style: str = "") -> Text:
    """Make a renderable of `text` in which neither markup nor escape codes take effect."""
    return Text(printable(str(text)), style=style)


def inline(text: object, style: str = "") -> Text:
    """Like `literal`, but on one line: a line break is shown as `↵`."""
    return literal(str(text).replace("\n", "↵").replace("\t", " "), style)


def cut_note(colour: str, cause: str = "at the token limit") -> Text:
    """Write the note that follows a completion which the model did not get to finish."""
    return Text(f"{CUT} cut short {cause}", f"italic {colour}")


def number(value: float | None, digits: int = 4) -> str:
    """Write a value to `digits` significant digits, with a short exponent as in `1e-5`. None is `-`."""
    if value is None:
        return "-"
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value:.{digits}g}")


def compact(count: float) -> str:
    """Write a count to three significant digits with a suffix: 1234567 is `1.23M`."""
    if not math.isfinite(count):
        return str(count)
    for suffix in ("", "k", "M", "B"):
        if abs(count) < 999.5:
            return f"{count:.3g}{suffix}"
        count /= 1000
    return f"{count:.3g}T"


def size_text(size: float) -> str:
    """Write a number of bytes in binary units, as in `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def duration(seconds: float) -> str:
    """Write a length of time in its two largest units, as in `2h 05m`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def counted(count: int, noun: str) -> str:
    """Write a count with a noun whose plural ends in s, as in `1 step` and `1,200 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
