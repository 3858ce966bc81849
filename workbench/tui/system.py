"""The system view: where a step's time goes, and the load on the run's nodes and GPUs.

A *reading* is a line of a node's system file, or the part of it for one GPU. `runs.system` writes them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Grid

from workbench.runs.lines import last_lines, parse, size_of
from workbench.tui.canvas import Canvas, Line, ScrollingCanvas
from workbench.tui.pane import Pane
from workbench.tui.watched import WatchedRuns
from workbench.views.bars import bar
from workbench.views.plot import DrawnPlot, Plot, Series, has_room
from workbench.views.text import counted, inline, number

MAX_READINGS = 720
"""An hour's readings of one node. Several nodes share this number, down to `MIN_READINGS` each."""
MIN_READINGS = 30
AVERAGED_STEPS = 50
GIB = 2**30
LABEL_WIDTH = 13
VALUE_WIDTH = 20
NEARLY_FULL = 0.95
_REQUIRED_KEYS = {"time", "cpu", "memory_used", "memory_total"}

Reading = dict[str, Any]


def _share_busy(reading: Reading) -> float:
    """Return the share of a node's processors, or of a GPU, that is in use. NaN means unknown."""
    percent = reading.get("cpu", reading.get("utilization"))
    return np.nan if percent is None else percent / 100


def _share_of_memory(reading: Reading) -> float:
    """Return the share of a node's or a GPU's memory that is in use. NaN means unknown."""
    return reading["memory_used"] / reading["memory_total"] if reading.get("memory_total") else np.nan


def _short_duration(seconds: float) -> str:
    return f"{number(seconds * 1000, 3)} ms" if seconds < 0.999 else f"{seconds:.2f} s"


class LoadChart(Canvas):
    """One kind of load over time, with a line for each GPU or for each node."""

    def __init__(
        self, watched: WatchedRuns, title: str, share_of: Callable[[Reading], float], of_gpus: bool
    ) -> None:
        super().__init__(watched, classes="panel gpu" if of_gpus else "panel host")
        self.title = title
        self.share_of = share_of
        self.of_gpus = of_gpus

    def _series(self, nodes: dict[int, list[Reading]]) -> list[Series]:
        start = min(readings[0]["time"] for readings in nodes.values())
        points: dict[tuple[int, int | None], list[tuple[float, float]]] = {}  # by node and GPU
        for node, readings in nodes.items():
            for reading in readings:
                devices = reading.get("gpus", []) if self.of_gpus else [reading]
                for device in devices:
                    share = self.share_of(device)
                    if not np.isnan(share):
                        point = reading["time"] - start, 100 * share
                        points.setdefault((node, device.get("index")), []).append(point)
        series = []
        for index, device_points in enumerate(points.values()):
            x, y = np.array(device_points).T
            series.append(Series(x, y, self.palette.series(index)))
        return series

    def draw(self, width: int, height: int) -> Iterable[Line]:
        nodes = self.query_ancestor(SystemPane).readings
        self.set_titles(self.title_with_note(self.title, "in percent"))
        if not nodes:
            return self.notice("Not recorded", width, height)
        if not has_room(width, height):
            return []
        series = self._series(nodes)
        seconds = max([10, *(each.x[-1] for each in series)])
        plot = Plot(series, (0, seconds), self.palette, x_is_time=True, y_limits=(0, 100))
        return DrawnPlot(plot, width, height).lines()


class LoadMeters(ScrollingCanvas):
    """Bars for the phases of a step, and for the newest reading of each GPU and node."""

    def change_key(self) -> object:
        return size_of(self.watched.reader.attempt.system(0))

    def _meter(self, label: str, share: float, value: str, colour: str) -> Text:
        bar_width = max(self.text_width - LABEL_WIDTH - VALUE_WIDTH, 4)
        return Text.assemble(
            inline(f"  {label}".ljust(LABEL_WIDTH), self.palette.muted),
            bar(share, bar_width, colour, self.palette),
            value.rjust(VALUE_WIDTH),
        )

    def _memory_meter(self, reading: Reading, colour: str) -> Text:
        share = _share_of_memory(reading)
        value = "-"
        if not np.isnan(share):
            value = f"{reading['memory_used'] / GIB:.1f} of {reading['memory_total'] / GIB:.1f} GiB"
        return self._meter("memory", share, value, self.palette.bad if share > NEARLY_FULL else colour)

    def _busy_meter(self, label: str, reading: Reading, colour: str) -> Text:
        share = _share_busy(reading)
        return self._meter(label, share, "-" if np.isnan(share) else f"{share:.0%}", colour)

    def _phase_lines(self) -> Iterator[Text]:
        recent = [entry for entry in self.watched.reader.metrics[-AVERAGED_STEPS:] if entry.get("phases")]
        names = dict.fromkeys(name for entry in recent for name in entry["phases"])
        seconds = {name: sum(entry["phases"].get(name, 0) for entry in recent) for name in names}
        in_phases = sum(seconds.values())
        total = max(sum(entry.get("seconds", 0) for entry in recent), in_phases)
        if not total:
            return
        if total - in_phases > total / 100:
            seconds["other"] = total - in_phases
        note = f"  {_short_duration(total / len(recent))}, over the last {counted(len(recent), 'step')}"
        yield Text.assemble(("time per step", "bold"), (note, self.palette.muted))
        for name, spent in seconds.items():
            value = f"{_short_duration(spent / len(recent))} {spent / total:4.0%}"
            yield self._meter(name, spent / total, value, self.palette.purple)
        yield Text()

    def _gpu_lines(self, gpu: Reading, colour: str) -> Iterator[Text]:
        facts = []
        if gpu.get("name"):
            facts.append(gpu["name"])
        if gpu.get("power"):
            facts.append(f"{gpu['power']:.0f} W")
        if gpu.get("temperature"):
            facts.append(f"{gpu['temperature']:.0f} °C")
        yield Text.assemble(
            (f"GPU {gpu['index']}", "bold"), inline("  " + " · ".join(facts), self.palette.muted)
        )
        yield self._busy_meter("use", gpu, colour)
        yield self._memory_meter(gpu, colour)

    def _node_lines(self, node: int, reading: Reading) -> Iterator[Text]:
        colour = self.palette.series(node)
        yield Text(f"node {node}", "bold")
        yield self._busy_meter("CPU use", reading, colour)
        yield self._memory_meter(reading, colour)
        for rank in reading.get("ranks", []):
            value = f"{rank['cpu']:.0f}% of a core · {rank['memory'] / GIB:.2f} GiB"
            yield Text.assemble((f"  rank {rank['rank']}".ljust(LABEL_WIDTH), self.palette.muted), value)
        yield Text()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        self.set_titles(Text("load now" if self.watched.reader.is_live else "load at the end", "bold"))
        lines = list(self._phase_lines())
        gpu_count = 0  # over all nodes, so that a GPU has the colour of its line in the charts
        for node, readings in self.query_ancestor(SystemPane).readings.items():
            for gpu in readings[-1].get("gpus", []):
                lines += self._gpu_lines(gpu, self.palette.series(gpu_count))
                gpu_count += 1
            lines += self._node_lines(node, readings[-1])
        if not lines:
            return self.notice("Nothing is recorded of this run's machines", width, height)
        return lines[:-1]  # without the blank line that ends the last section


class SystemPane(Pane):
    """The system view. It reads the nodes' files once for all of its widgets."""

    def __init__(self, watched: WatchedRuns) -> None:
        super().__init__(watched)
        self.readings: dict[int, list[Reading]] = {}
        """The recent readings of each node that has any, oldest first."""

    def compose(self) -> ComposeResult:
        watched = self.watched
        with Container():
            with Grid():
                yield LoadChart(watched, "GPU use", _share_busy, of_gpus=True)
                yield LoadChart(watched, "GPU memory", _share_of_memory, of_gpus=True)
                yield LoadChart(watched, "CPU use", _share_busy, of_gpus=False)
                yield LoadChart(watched, "host memory", _share_of_memory, of_gpus=False)
            yield LoadMeters(watched, classes="panel")

    def on_mount(self) -> None:
        self.show()

    def show(self) -> None:
        reader = self.watched.reader
        count = max(MAX_READINGS // reader.job.nodes, MIN_READINGS)
        self.readings = {}
        for node in range(reader.job.nodes):
            records = map(parse, last_lines(reader.attempt.system(node), count))
            if intact := [record for record in records if record.keys() >= _REQUIRED_KEYS]:
                self.readings[node] = intact
        self.set_class(not self.readings, "-unrecorded")
        self.set_class(any(readings[-1].get("gpus") for readings in self.readings.values()), "-with-gpus")
        super().show()
