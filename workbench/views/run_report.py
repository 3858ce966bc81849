"""The report of `wb runs show`: a run's facts, the curve of its lead metric, and its alerts.

This module needs numpy, which `wb runs list` does without, so `views.runs` imports it only on demand.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.views import alerts, charts
from workbench.views.palette import TERMINAL
from workbench.views.plot import DrawnPlot
from workbench.views.raster import BRAILLE

MIN_CHART_WIDTH = 20
MAX_CHART_WIDTH = 100
CHART_HEIGHT = 12
_TO_ASCII = str.maketrans(
    {chr(BRAILLE + bits): "*" for bits in range(256)}
    | dict(zip("│┤└─┬●×◆▲▶━✗·→", "|++-+oxC^>*x->", strict=True))
)


@dataclass(frozen=True)
class RunReport:
    """A Rich renderable, so that it can fit the console's width and encoding."""

    facts: list[Text]
    """The lines above the chart."""
    reader: RunReader

    def _chart(self, curves: Curves, width: int) -> Iterator[Text]:
        metric = self.reader.lead_metric
        if len(curves.values(metric)) < 2 or width < MIN_CHART_WIDTH:
            return
        # It is not smoothed: without colours, the raw and the smoothed line could not be told apart.
        options = charts.ChartOptions(smoothing=0)
        legend = charts.legend(metric, [curves], curves, options, TERMINAL)
        plot = charts.chart(metric, [curves], curves, options, TERMINAL)
        yield Text.assemble("\n  ", (f"{metric} by step", "bold"), "  ", legend)
        for line in DrawnPlot(plot, width - 2, CHART_HEIGHT).lines():
            yield Text.assemble("  ", *((segment.text, segment.style or "") for segment in line))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        curves = Curves(self.reader)
        lines = [*self.facts, *self._chart(curves, min(options.max_width, MAX_CHART_WIDTH))]
        found = [*alerts.curve_alerts(curves), *alerts.self_check_alerts(self.reader)]
        lines += [alerts.as_text(alert, TERMINAL) for alert in found]
        if advice := alerts.doctor_advice(curves):
            lines.append(Text(advice))
        for line in lines:
            line.rstrip()
            if options.ascii_only:
                line.plain = line.plain.translate(_TO_ASCII)
            yield line
