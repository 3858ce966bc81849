"""A metric of one run or several: raw and smoothed, with evaluations and what was done to the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.text import Text

from workbench.runs.curves import Curves
from workbench.views import metrics
from workbench.views.palette import Palette
from workbench.views.plot import NOT_FINITE, Line, Plot
from workbench.views.raster import smooth
from workbench.views.text import literal

AXES = ("steps", "tokens", "time")
SMOOTHING = (0, 0.01, 0.03, 0.08, 0.2)
"""The shares of the steps in view that are averaged."""
EVALUATION = "●"
MOST_MARKERS = 40


@dataclass(frozen=True)
class Framing:
    smoothing: float = SMOOTHING[2]
    log: frozenset[str] = frozenset()
    """The metrics that have a logarithmic axis."""
    axis: str = AXES[0]
    zoom: tuple[float, float] | None = None

    def extent(self, runs: Sequence[Curves]) -> tuple[float, float]:
        return 0.0, max([1.0, *(float(run.axis(self.axis)[-1]) for run in runs if len(run.steps))])

    def window(self, runs: Sequence[Curves]) -> tuple[float, float]:
        return self.zoom or self.extent(runs)

    def averaged(self, runs: Sequence[Curves]) -> int:
        """How many records the smoothed line averages: odd, and the same for every run."""
        count = max(np.ptp(np.searchsorted(run.axis(self.axis), self.window(runs))) for run in runs)
        return int(count * self.smoothing + 1) // 2 * 2 + 1


def events(run: Curves, palette: Palette) -> list[tuple[str, np.ndarray, str, str]]:
    """Each kind's name, steps, glyph and colour; the rarer kinds last, so that they are drawn on top."""
    reader = run.reader
    saved = [save["step"] for save in reader.saves] if reader.is_external else list(reader.run.checkpoints())
    kinds: list[tuple[str, Any, str, str]] = [
        ("skipped", run.steps_of("skipped")[run.values("skipped") > 0], "!", f"bold {palette.bad}"),
        ("checkpoint", saved, "◆", palette.green),
        ("by hand", [request["step"] for request in reader.requests], "▲", palette.purple),
        ("resumed", [job.start_step for job in reader.jobs.values() if job.start_step], "▶", palette.yellow),
    ]
    return [(name, np.array(steps, float), glyph, look) for name, steps, glyph, look in kinds if len(steps)]


def _smoothed(
    x: np.ndarray, y: np.ndarray, window: int, view: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Only what is in view, with the neighbours that it needs."""
    start, end = np.searchsorted(x, view)
    part = slice(max(start - window, 0), end + window + 1)
    return x[part], smooth(y[part], window)


def chart(name: str, runs: Sequence[Curves], shown: Curves, framing: Framing, palette: Palette) -> Plot:
    """Of `runs`, `shown` is on top and has its marks on the axis."""
    raw, lines, points = [], [], []
    window = 1 if name in metrics.EXACT else framing.averaged(runs)
    for index, run in sorted(enumerate(runs), key=lambda pair: pair[1] is shown):
        colour = palette.series(index) if len(runs) > 1 else palette.of_metric(name)
        x, (at, y) = run.axis(framing.axis), run.column(name)
        own = x if len(at) == len(x) else x[at]
        if window > 1 and len(y) > 2:
            raw.append(Line(own, y, palette.faded(colour)))
            own, y = _smoothed(own, y, window, framing.window(runs))
        lines.append(Line(own, y, colour))
        at, y = run.column(f"eval_{name}")
        if name != "loss" or not metrics.learns_from_rewards(run):  # there it is another quantity
            in_view = np.ptp(np.searchsorted(x[at], framing.window(runs)))
            marker = EVALUATION if in_view <= MOST_MARKERS else ""
            points.append(Line(x[at], y, colour if len(runs) > 1 else palette.orange, marker))
            if marker and len(runs) == 1 and palette.background:
                raw.insert(0, Line(x[at], y, palette.faded(palette.orange)))
    marks = [
        (np.interp(steps, shown.steps, shown.axis(framing.axis)), glyph, colour)
        for _, steps, glyph, colour in (events(shown, palette) if len(shown.steps) else [])
    ]
    return Plot(
        raw + lines + points,
        framing.window(runs),
        palette,
        name in framing.log,
        framing.axis == "time",
        marks,
    )


def legend(name: str, runs: Sequence[Curves], shown: Curves, framing: Framing, palette: Palette) -> Text:
    colour, window = palette.of_metric(name), 1 if name in metrics.EXACT else framing.averaged(runs)
    if len(runs) > 1:
        keys = [("━", palette.series(index), run.reader.run.name) for index, run in enumerate(runs)]
    elif window > 1:
        keys = [("━", palette.faded(colour), "raw"), ("━", colour, f"mean of {window:,}")]
    else:
        keys = []
    if f"eval_{name}" in shown.names and (name != "loss" or not metrics.learns_from_rewards(shown)):
        keys.append((EVALUATION, palette.orange if len(runs) == 1 else palette.muted, "eval"))
    if any(not np.isfinite(run.values(name)).all() for run in runs):
        keys.append((NOT_FINITE, palette.bad, "not finite"))
    keys += [(glyph, look, kind) for kind, _, glyph, look in events(shown, palette)]
    return Text("  ").join(
        Text.assemble((glyph, look), " ", literal(text, palette.muted)) for glyph, look, text in keys
    )
