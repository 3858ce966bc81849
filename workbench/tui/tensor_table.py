"""The table of every tensor's newest statistics."""

import fnmatch
import re
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from workbench.runs.step_files import size_of
from workbench.runs.tensor_history import FAULTS
from workbench.tui.table import Table, TableColumn
from workbench.tui.watched import Watched
from workbench.views.bars import sparkline
from workbench.views.tensors.names import shorten
from workbench.views.text import counted, inline, number

STATISTICS = {
    "mean": "mean",
    "std": "std",
    "largest": "largest",
    "grad_norm": "grad norm",
    "update_ratio": "update",
}
MEANINGS = STATISTICS | {"largest": "largest value", "update_ratio": "update / weight"}


def no_statistics(watched: Watched) -> str:
    if not watched.reader.is_external and watched.reader.job.settings["train"]["stats_every"] == 0:
        return "Parameter statistics are off: train.stats_every is 0"
    return "No parameter statistics" + (" yet" if watched.reader.is_live else " were recorded")


class ParameterTable(Table):
    """A row is a tensor's number."""

    def __init__(self, watched: Watched) -> None:
        super().__init__(watched, classes="panel")
        self.search = ""
        self._names: tuple[object, list[str]] = None, []

    def stamp(self) -> object:
        return size_of(self.watched.reader.attempt.parameters)

    def empty(self) -> str:
        return "No tensor matches" if self.search else no_statistics(self.watched)

    @property
    def statistic(self) -> str:
        """The one whose history is drawn."""
        return self.sort if self.sort in STATISTICS else "grad_norm" if self._has("grad_norm") else "std"

    def _has(self, name: str) -> bool:
        return bool(self.tensors.is_known(name).any())

    def draw(self, width: int, height: int) -> Sequence[int]:
        self.tensors = tensors = self.watched.tensors
        self._entitle()
        if not len(tensors.steps):
            return []
        matches = re.compile(fnmatch.translate(f"*{self.search}*"), re.IGNORECASE).match
        rows = [row for row, name in enumerate(tensors.names) if matches(f"{name} {tensors.faults[row]}")]
        if self.sort in STATISTICS:
            values, known = tensors[self.sort][-1], tensors.is_known(self.sort)[-1]
            keys = np.where(np.isnan(values), np.inf, values) * (-1 if self.descending else 1)
            return sorted(rows, key=lambda row: (not known[row], keys[row]))
        return sorted(
            rows[:: -1 if self.descending else 1], key=lambda row: [*FAULTS, ""].index(tensors.faults[row])
        )

    def _entitle(self) -> None:
        tensors, palette = self.tensors, self.palette
        title, verdict = Text.assemble(("parameters", "bold")), Text()
        if len(tensors.steps):
            dtypes = ", ".join(sorted(set(tensors.dtypes)))
            about = f" at step {tensors.steps[-1]:,} · {counted(len(tensors.names), 'tensor')} · {dtypes}"
            title.append_text(inline(about, palette.muted))
            faults = [f"{tensors.faults.count(fault)} {fault}" for fault in FAULTS if fault in tensors.faults]
            verdict = (
                Text(" · ".join(faults), f"bold {palette.bad}")
                if faults
                else Text("all finite", palette.green)
            )
        self.entitle(title, verdict)

    def columns(self) -> Sequence[TableColumn]:
        tensors, needs = self.tensors, {"mean": 3, "std": 2, "largest": 1, self.sort: 0}
        longest, fault = max(map(len, tensors.names), default=0), max(map(len, tensors.faults), default=0)
        shape = max((len("×".join(map(str, shape))) for shape in tensors.shapes), default=0)
        return [
            TableColumn("name", "name", 20 if self.width < 95 else min(longest, 34), widest=longest),
            *([TableColumn("fault", "fault", fault)] if fault else []),
            TableColumn("shape", "shape", max(shape, 5), True, need=5),
            *(
                TableColumn(key, heading, max(len(heading) + 1, 8 + (key == "mean")), True, needs.get(key, 0))
                for key, heading in STATISTICS.items()
                if self._has(key)
            ),
            TableColumn("history", f"{STATISTICS[self.statistic]} history", 17, need=4, widest=120),
        ]

    def cell(self, row: int, key: str, width: int) -> Text:
        tensors, palette = self.tensors, self.palette
        look = {"": "", "dead": palette.orange}.get(tensors.faults[row], palette.bad)
        if key == "name":
            if self._names[0] != (tensors.names, width):
                self._names = (tensors.names, width), shorten(tensors.names, width)
            return Text(self._names[1][row], look)
        if key == "history":
            values = tensors[self.statistic][:, row][tensors.is_known(self.statistic)[:, row]]
            return sparkline(values, width, palette.faded(palette.blue), palette)
        if key in ("fault", "shape"):
            text = tensors.faults[row] if key == "fault" else "×".join(map(str, tensors.shapes[row]))
            return inline(text, look or palette.muted)
        if not tensors.is_known(key)[-1, row]:
            return Text("-", palette.muted)
        return Text(number(tensors[key][-1, row], 3), look)

    def action_sort(self, key: str) -> None:
        if key in STATISTICS or key == "name":
            self.descending = not self.descending if key == self.sort else key != "name"
            self.sort = key
            self.show()
            self.select(0)
