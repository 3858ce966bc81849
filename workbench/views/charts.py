"""Decide what the chart of a metric shows, for one run or several. `plot` then draws it.

A chart has each run's raw and smoothed curve, its evaluations as dots, and marks on the x-axis for events
such as checkpoints. The chart of an evaluation metric has only the dots, joined by a line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.views import evaluations, metrics, trials
from workbench.views.palette import Palette
from workbench.views.plot import NOT_FINITE, AxisMarks, Plot, Series
from workbench.views.raster import smooth
from workbench.views.text import inline

AXES = ("steps", "tokens", "time")
SMOOTHING = (0, 0.01, 0.03, 0.08, 0.2)
"""The levels of smoothing, each as the share of the steps in view that is averaged."""
EVALUATION = "●"
BEST = "★"
MAX_EVALUATION_DOTS = 40
"""With more evaluations than this in view, they are drawn as a line."""
_BLOWS_UP = ("loss", "eval_loss", "grad_norm")


@dataclass(frozen=True)
class ChartOptions:
    """The user's choices of how curves are shown. All the charts of a screen share them."""

    smoothing: float = SMOOTHING[2]
    log: frozenset[str] = frozenset()
    """The metrics that have a logarithmic y-axis."""
    axis: str = AXES[0]
    """What the x-axis counts."""
    zoom: tuple[float, float] | None = None
    """The part of the x-axis that is in view, or None for all of it."""

    def extent(self, runs: Sequence[Curves]) -> tuple[float, float]:
        """Return the range of the x-axis that holds all of these runs."""
        ends = [float(run.axis(self.axis)[-1]) for run in runs if len(run.steps)]
        return 0.0, max([1.0, *ends])

    def window(self, runs: Sequence[Curves]) -> tuple[float, float]:
        """Return the range of the x-axis that is in view."""
        return self.zoom or self.extent(runs)

    def smoothing_width(self, metric: str, runs: Sequence[Curves]) -> int:
        """Return how many values the smoothed curve averages, the same for every run. 1 means none."""
        if metric in metrics.NEVER_SMOOTHED or evaluations.is_evaluation(metric):
            return 1
        in_view = max(_count_within(run.axis(self.axis), self.window(runs)) for run in runs)
        return int(in_view * self.smoothing + 1) // 2 * 2 + 1  # odd, so that the mean is centred


def _count_within(x: np.ndarray, window: tuple[float, float]) -> int:
    start, end = np.searchsorted(x, window)
    return end - start


@dataclass(frozen=True)
class _Events:
    """The steps at which one kind of thing happened to a run, and how they are marked."""

    label: str
    steps: Sequence[float] | np.ndarray
    glyph: str
    style: str


def _events(run: Curves, palette: Palette) -> list[_Events]:
    """List the kinds of event that the run has had. The rarer ones come last, and so are drawn on top."""
    reader = run.reader
    skipped = run.steps_of("skipped")[run.values("skipped") > 0]
    # wb's checkpoints are marked while they exist. Another trainer keeps its own elsewhere.
    saved = [save["step"] for save in reader.saves] if reader.is_external else list(reader.run.checkpoints())
    requested = [request["step"] for request in reader.requests]
    resumed = [job.start_step for job in reader.jobs.values() if job.start_step]
    kinds = [
        _Events("skipped", skipped, "!", f"bold {palette.bad}"),
        _Events("checkpoint", saved, "◆", palette.green),
        _Events("request", requested, "▲", palette.purple),
        _Events("resumed", resumed, "▶", palette.yellow),
    ]
    return [kind for kind in kinds if len(kind.steps)]


def _evaluation_points(metric: str, run: Curves, axis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the evaluations that belong on a metric's chart, as `evaluations.points` does."""
    # For a run that learns from rewards, the evaluation loss is another quantity than the training loss.
    if metric == "loss" and metrics.leads_with_reward(run):
        return np.empty(0), np.empty(0), np.empty(0)
    return evaluations.points(run, metric if evaluations.is_evaluation(metric) else f"eval_{metric}", axis)


def _is_off_scale(metric: str, run: Curves, runs: Sequence[Curves], front: Curves) -> bool:
    """Return whether this is a sweep's trial whose loss blew up, and would flatten the others' curves."""
    if run is front or metric not in _BLOWS_UP or metrics.leads_with_reward(run):
        return False
    losses = run.cached("finite losses", lambda: run.values("loss")[np.isfinite(run.values("loss"))])
    return bool(len(losses) and losses[-1] > 2 * abs(losses[0]) + 1 and trials.shared_sweep(runs))


def _smoothed(series: Series, width: int, window: tuple[float, float]) -> Series:
    """Smooth only the part of a series that is in view, with the neighbours that its means need."""
    start, end = np.searchsorted(series.x, window)
    part = slice(max(start - width, 0), end + width + 1)
    return replace(series, x=series.x[part], y=smooth(series.y[part], width))


def chart(
    metric: str, runs: Sequence[Curves], front: Curves, options: ChartOptions, palette: Palette
) -> Plot:
    """Lay out a metric's chart. Of `runs`, `front` is drawn on top with its events and best step marked."""
    window = options.window(runs)
    width = options.smoothing_width(metric, runs)
    is_overlay = len(runs) > 1
    faded: list[Series] = []
    curves: list[Series] = []
    dots: list[Series] = []
    for index, run in sorted(enumerate(runs), key=lambda pair: pair[1] is front):
        colour = palette.series(index) if is_overlay else palette.of_metric(metric)
        steps, x, y = _evaluation_points(metric, run, options.axis)
        dot_colour = colour if is_overlay else palette.orange
        marker = EVALUATION if _count_within(x, window) <= MAX_EVALUATION_DOTS else ""
        sets_range = not _is_off_scale(metric, run, runs, front)
        dots.append(Series(x, y, dot_colour, marker, sets_range))
        if run is front:
            is_best = steps == evaluations.starred_step(run)
            dots.append(
                Series(x[is_best], y[is_best], f"bold {colour if is_overlay else palette.green}", BEST)
            )
        if evaluations.is_evaluation(metric):
            curves.append(Series(x, y, colour, sets_range=sets_range))
            continue
        # A faint line joins the dots, but only on a known background, where it can be made faint.
        if marker and not is_overlay and palette.background:
            faded.append(Series(x, y, palette.faded(dot_colour)))

        axis = run.axis(options.axis)
        indices, y = run.column(metric)
        x = axis if len(indices) == len(axis) else axis[indices]  # saves a copy when no step lacks the metric
        curve = Series(x, y, colour, sets_range=sets_range)
        if width > 1 and len(y) > 2:
            faded.append(replace(curve, colour=palette.faded(colour)))
            curve = _smoothed(curve, width, window)
        curves.append(curve)

    marks = []
    if len(front.steps):
        for kind in _events(front, palette):
            x = np.interp(kind.steps, front.steps, front.axis(options.axis))
            marks.append(AxisMarks(x, kind.glyph, kind.style))
    return Plot(
        faded + curves + dots,
        window,
        palette,
        log=metric in options.log,
        x_is_time=options.axis == "time",
        marks=marks,
    )


def _best_key(metric: str, run: Curves, step: int | None, palette: Palette) -> tuple[str, str, str]:
    """Explain the star. One step is the best on all charts, so another metric's chart says what chose it."""
    label = f"best, step {step:,}"
    deciding = run.reader.best_key
    if deciding not in (metric, f"eval_{metric}"):
        label = f"best by {metrics.label(deciding.removeprefix('eval_'))}, step {step:,}"
    return BEST, palette.green, label


def legend(
    metric: str, runs: Sequence[Curves], front: Curves, options: ChartOptions, palette: Palette
) -> Text:
    """Write the legend for the `chart` of the same arguments, on one line."""
    colour = palette.of_metric(metric)
    width = options.smoothing_width(metric, runs)
    keys: list[tuple[str, str, str]] = []  # each a glyph, its style and its label
    heading = ""
    if len(runs) > 1:
        heading, labels = trials.legend_labels(runs)
        for index, (run, label) in enumerate(zip(runs, labels, strict=True)):
            note = " (off scale)" if _is_off_scale(metric, run, runs, front) else ""
            keys.append(("━", palette.series(index), label + note))
    elif width > 1:
        keys += [("━", palette.faded(colour), "raw"), ("━", colour, f"mean of {width:,}")]
    steps, _, _ = _evaluation_points(metric, front, options.axis)
    if len(steps) and not evaluations.is_evaluation(metric):
        keys.append((EVALUATION, palette.orange if len(runs) == 1 else palette.muted, "eval"))
    if (best := evaluations.starred_step(front)) in steps:
        keys.append(
            (BEST, palette.muted, "best") if len(runs) > 1 else _best_key(metric, front, best, palette)
        )
    if any(not np.isfinite(run.values(metric)).all() for run in runs):
        keys.append((NOT_FINITE, palette.bad, "not finite"))
    keys += [(kind.glyph, kind.style, kind.label) for kind in _events(front, palette)]
    space = "" if heading else " "  # a sweep has many trials to fit in
    parts = [
        Text.assemble((glyph, style), space, inline(label, palette.muted)) for glyph, style, label in keys
    ]
    return Text("  ").join([inline(heading, palette.muted), *parts] if heading else parts)
