"""A run's facts, leading curve and alerts, for a plain terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.runs.reader import RunReader
from workbench.views import alerts, charts, metrics
from workbench.views.palette import TERMINAL
from workbench.views.plot import Picture
from workbench.views.raster import BRAILLE

WIDEST, HEIGHT = 100, 12
_ASCII = str.maketrans(
    {chr(BRAILLE + bits): "*" for bits in range(256)}
    | dict(zip("│┤└─┬●×◆▲▶━✗·→", "|++-+oxC^>*x->", strict=True))
)


@dataclass(frozen=True)
class RunReport:
    facts: list[Text]
    reader: RunReader

    def _lines(self, width: int) -> Iterator[Text]:
        run = Curves(self.reader)
        name = metrics.charted(run)[0]
        if len(run.values(name)) > 1 and width >= 20:
            # Not smoothed: without colours, two lines could not be told apart.
            arguments = name, [run], run, charts.Framing(smoothing=0), TERMINAL
            yield Text.assemble("\n  ", (f"{name} by step", "bold"), "  ", charts.legend(*arguments))
            for line in Picture(charts.chart(*arguments), width - 2, HEIGHT).lines():
                yield Text.assemble("  ", *((segment.text, segment.style or "") for segment in line))
        yield from (alerts.as_text(alert, TERMINAL) for alert in alerts.of_curves(run))
        if advice := alerts.doctor_advice(self.reader):
            yield Text(advice)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        for line in [*self.facts, *self._lines(min(options.max_width, WIDEST))]:
            line.rstrip()
            if options.ascii_only:
                line.plain = line.plain.translate(_ASCII)
            yield line
