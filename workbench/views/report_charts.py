"""The charts of `wb runs show`, as plain lines: the lead metric, and under it each evaluation metric."""

from collections.abc import Iterator

from rich.text import Text

from workbench.runs.curves import Curves
from workbench.views import charts, evaluations, metrics
from workbench.views.palette import TERMINAL
from workbench.views.plot import DrawnPlot
from workbench.views.text import inline

MIN_WIDTH = 20
MAIN_HEIGHT = 12
SMALL_HEIGHT = 7
MIN_SMALL_WIDTH = 30
MAX_SIDE_BY_SIDE = 3
INDENT = "  "

# Nothing is smoothed: without colours, the raw and the smoothed line could not be told apart.
_OPTIONS = charts.ChartOptions(smoothing=0)


def _plot_lines(run: Curves, metric: str, width: int, height: int) -> Iterator[Text]:
    plot = charts.chart(metric, [run], run, _OPTIONS, TERMINAL)
    for line in DrawnPlot(plot, width, height).lines():
        yield Text.assemble(*((segment.text, segment.style or "") for segment in line))


def _small_chart(run: Curves, metric: str, width: int) -> list[Text]:
    """Draw an evaluation metric under its name, in lines of exactly this width."""
    lines = [inline(metrics.label(metric), "bold"), *_plot_lines(run, metric, width, SMALL_HEIGHT)]
    for line in lines:
        line.truncate(width, overflow="ellipsis", pad=True)
    return lines


def chart_lines(run: Curves, width: int) -> Iterator[Text]:
    """Yield the charts of a run's report. A metric needs two values to have one."""
    if width < MIN_WIDTH:
        return
    lead = run.reader.lead_metric
    if len(run.values(lead)) >= 2:
        legend = charts.legend(lead, [run], run, _OPTIONS, TERMINAL)
        yield Text.assemble("\n", INDENT, (f"{lead} by step", "bold"), "  ", legend)
        for line in _plot_lines(run, lead, width - len(INDENT), MAIN_HEIGHT):
            yield Text.assemble(INDENT, line)

    names = [
        name
        for name in evaluations.charted(run)
        if evaluations.is_result(name) and len(evaluations.points(run, name, _OPTIONS.axis)[0]) >= 2
    ]
    per_row = max(min(len(names), MAX_SIDE_BY_SIDE, width // (MIN_SMALL_WIDTH + len(INDENT))), 1)
    for start in range(0, len(names), per_row):
        row = [_small_chart(run, name, width // per_row - len(INDENT)) for name in names[start:][:per_row]]
        yield Text()
        for pieces in zip(*row, strict=True):
            yield Text(INDENT).join([Text(), *pieces])
