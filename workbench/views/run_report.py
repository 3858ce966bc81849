"""The report of `wb runs show`: a run's facts, its charts, and its alerts.

This module needs numpy, which `wb runs list` does without, so `views.runs` imports it only on demand.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.views import alerts
from workbench.views.palette import TERMINAL
from workbench.views.raster import BRAILLE
from workbench.views.report_charts import chart_lines

MAX_CHART_WIDTH = 100
_TO_ASCII = str.maketrans(
    {chr(BRAILLE + bits): "*" for bits in range(256)}
    | dict(zip("│┤└─┬●×◆▲▶━✗·→★…", "|++-+oxC^>*x->B.", strict=True))
)


@dataclass(frozen=True)
class RunReport:
    """A Rich renderable, so that it can fit the console's width and encoding."""

    facts: list[Text]
    """The lines above the chart."""
    reader: RunReader

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        curves = Curves(self.reader)
        lines = [*self.facts, *chart_lines(curves, min(options.max_width, MAX_CHART_WIDTH))]
        found = [*alerts.curve_alerts(curves), *alerts.self_check_alerts(self.reader)]
        lines += [alerts.as_text(alert, TERMINAL) for alert in found]
        if advice := alerts.doctor_advice(curves):
            lines.append(Text(advice))
        for line in lines:
            line.rstrip()
            if options.ascii_only:
                line.plain = line.plain.translate(_TO_ASCII)
            yield line
