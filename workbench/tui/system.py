"""The machines under a run, and where a step's time goes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Grid

from workbench.runs.lines import last_lines, parse
from workbench.runs.step_files import size_of
from workbench.tui.canvas import Canvas, Line, Pager
from workbench.tui.chart import SMALLEST
from workbench.tui.pane import Pane
from workbench.views import plot
from workbench.views.bars import bar
from workbench.views.text import counted, inline, number

READINGS = 720
"""An hour's, shared between the nodes."""
RECENT_STEPS = 50
GIB = 2**30
LABEL_WIDTH, VALUE_WIDTH = 13, 20
NEARLY_FULL = 0.95
CHARTS = {"GPU use": "gpu", "GPU memory": "gpu", "CPU use": "host", "memory": "host"}
_KEYS = {"time", "cpu", "memory_used", "memory_total"}


def _share(reading: dict[str, Any], what: str) -> float:
    if what == "use":
        value = reading.get("cpu", reading.get("utilization"))
        return np.nan if value is None else value / 100
    return reading["memory_used"] / reading["memory_total"] if reading.get("memory_total") else np.nan


def _time(seconds: float) -> str:
    return f"{number(seconds * 1000, 3)} ms" if seconds < 0.999 else f"{seconds:.2f} s"


class _History(Canvas):
    def draw(self, width: int, height: int) -> Iterable[Line]:
        nodes, name, palette = self.query_ancestor(System).nodes, self.name or "", self.palette
        self.entitle(Text.assemble((name, "bold"), (" percent", palette.muted)))
        if not nodes or width < SMALLEST[0] or height < SMALLEST[1]:
            return self.notice("" if nodes else "Not recorded", width, height)
        start, series = min(readings[0]["time"] for readings in nodes.values()), dict[object, list[Any]]()
        for node, readings in nodes.items():
            for reading in readings:
                for part in reading.get("gpus", []) if name.startswith("GPU") else [reading]:
                    if not np.isnan(share := _share(part, name.split()[-1])):
                        series.setdefault((node, part.get("index")), []).append(
                            (reading["time"] - start, 100 * share)
                        )
        arrays = (np.array(points).T for points in series.values())
        lines = [plot.Line(x, y, palette.series(index)) for index, (x, y) in enumerate(arrays)]
        window = 0, max([10, *(line.x[-1] for line in lines)])
        return plot.Picture(
            plot.Plot(lines, window, palette, is_clock=True, limits=(0, 100)), width, height
        ).lines()


class _Meters(Pager):
    def stamp(self) -> object:
        return size_of(self.watched.reader.attempt.system(0))

    def _meter(self, label: str, share: float, said: str, colour: str) -> Text:
        name = inline(label.ljust(LABEL_WIDTH), self.palette.muted)
        return Text.assemble(
            name,
            bar(share, max(self.width - LABEL_WIDTH - VALUE_WIDTH, 4), colour, self.palette),
            said.rjust(VALUE_WIDTH),
        )

    def _memory(self, reading: dict[str, Any], colour: str) -> Text:
        share = _share(reading, "memory")
        said = (
            f"{reading['memory_used'] / GIB:.1f} of {reading['memory_total'] / GIB:.1f} GiB"
            if share >= 0
            else "-"
        )
        return self._meter("  memory", share, said, self.palette.bad if share > NEARLY_FULL else colour)

    def _use(self, label: str, reading: dict[str, Any], colour: str) -> Text:
        share = _share(reading, "use")
        return self._meter(label, share, f"{share:.0%}" if share >= 0 else "-", colour)

    def _phases(self) -> Iterator[Text]:
        recent = [entry for entry in self.watched.reader.metrics[-RECENT_STEPS:] if entry.get("phases")]
        names = dict.fromkeys(name for entry in recent for name in entry["phases"])
        seconds = {name: sum(entry["phases"].get(name, 0) for entry in recent) for name in names}
        if total := max(sum(entry.get("seconds", 0) for entry in recent), sum(seconds.values())):
            about = f"  {_time(total / len(recent))}, the mean of the last {counted(len(recent), 'step')}"
            yield Text.assemble(("a step", "bold"), (about, self.palette.muted))
            if (rest := total - sum(seconds.values())) > total / 100:
                seconds["other"] = rest
            for name, spent in seconds.items():
                said = f"{_time(spent / len(recent))} {spent / total:4.0%}"
                yield self._meter(f"  {name}", spent / total, said, self.palette.purple)
            yield Text()

    def _node(self, node: int, reading: dict[str, Any], first_gpu: int) -> Iterator[Text]:
        palette = self.palette
        for index, gpu in enumerate(reading.get("gpus", []), first_gpu):
            facts = [
                f"{gpu[key]:.0f} {unit}"
                for key, unit in (("power", "W"), ("temperature", "°C"))
                if gpu.get(key)
            ]
            yield Text.assemble(
                (f"GPU {gpu['index']}", "bold"),
                inline("  " + " · ".join(filter(None, [gpu.get("name"), *facts])), palette.muted),
            )
            yield self._use("  use", gpu, palette.series(index))
            yield self._memory(gpu, palette.series(index))
        yield Text(f"node {node}", "bold")
        yield self._use("  CPU use", reading, palette.series(node))
        yield self._memory(reading, palette.series(node))
        for rank in reading.get("ranks", []):
            said = f"{rank['cpu']:.0f}% of a core · {rank['memory'] / GIB:.2f} GiB"
            yield Text.assemble((f"  rank {rank['rank']}".ljust(LABEL_WIDTH), palette.muted), said)
        yield Text()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        self.entitle(Text("now" if self.watched.reader.is_live else "at the end", "bold"))
        lines, gpus = list(self._phases()), 0
        for node, readings in self.query_ancestor(System).nodes.items():
            lines += self._node(node, readings[-1], gpus)
            gpus += len(readings[-1].get("gpus", []))
        return lines[:-1] or self.notice("Nothing is recorded of this run's machines", width, height)


class System(Pane):
    nodes: dict[int, list[dict[str, Any]]] = {}  # noqa: RUF012

    def compose(self) -> ComposeResult:
        histories = Grid(
            *(_History(self.watched, name=name, classes=f"panel {kind}") for name, kind in CHARTS.items())
        )
        yield Container(histories, _Meters(self.watched, classes="panel"))

    def on_mount(self) -> None:
        self.show()

    def show(self) -> None:
        reader, self.nodes = self.watched.reader, {}
        for node in range(reader.job.nodes):
            lines = last_lines(reader.attempt.system(node), max(READINGS // reader.job.nodes, 30))
            if readings := [reading for reading in map(parse, lines) if reading.keys() >= _KEYS]:
                self.nodes[node] = readings
        has_gpus = any(readings[-1].get("gpus") for readings in self.nodes.values())
        self.set_class(not self.nodes, "-unrecorded")
        self.set_class(has_gpus, "-with-gpus")
        super().show()
