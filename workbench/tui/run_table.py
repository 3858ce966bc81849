"""The table of the run list."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from workbench.runs.curves import Curves
from workbench.tui.banner import status
from workbench.tui.table import Table, TableColumn
from workbench.tui.watched import Watched
from workbench.views import metrics
from workbench.views.bars import sparkline
from workbench.views.runs import model_of, steps_of
from workbench.views.text import inline


def _values(run: Curves) -> dict[str, Any]:
    reader, lead = run.reader, "reward" if metrics.learns_from_rewards(run) else "loss"
    return {
        "name": reader.run.name,
        "status": reader.status,
        "objective": reader.job.settings["objective"],
        "step": reader.step,
        "lead": lead,
        "loss": run.last(lead),
        "eval": run.last(f"eval_{lead}"),
        "dtype": reader.job.plan.get("dtype") or "-",
        "started": reader.created,
        "model": model_of(reader),
    }


class RunTable(Table):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "enter", "choose", "open", key_display="⏎", tooltip="Open this run, or overlay the marked ones"
        ),
        Binding("space", "mark", "mark", tooltip="Mark a run, to compare it"),
        Binding("s", "next_sort", "sort", show=False, tooltip="Sort by start, name, loss or evaluation"),
    ]
    sort, descending = "started", True

    def __init__(self, watched: Watched, open_runs: Callable[[Sequence[Curves]], None]) -> None:
        super().__init__(watched, classes="panel")
        self.open_runs, self.search, self.is_read = open_runs, "", False
        self.runs: dict[Path, Curves] = {}
        self.marked: list[Curves] = []

    def forget(self, path: Path) -> None:
        gone = self.runs.pop(path)
        self.marked = [run for run in self.marked if run is not gone]

    def empty(self) -> str:
        return "No run matches" if self.runs else "No runs yet. N starts one." if self.is_read else "Reading…"

    def draw(self, width: int, height: int) -> Sequence[Curves]:
        self.values = values = {run: _values(run) for run in self.runs.values()}
        about = f" {len(self.marked)} marked: ⏎ overlays them" if self.marked else ""
        self.entitle(Text.assemble(("runs", "bold"), (about, self.palette.muted)))
        words = {
            run: " ".join(text for text in values[run].values() if isinstance(text, str)) for run in values
        }
        rows = [run for run in values if self.search.lower() in words[run].lower()]
        ranked = [run for run in rows if (value := values[run][self.sort]) is not None and value == value]
        ranked.sort(key=lambda run: values[run][self.sort], reverse=self.descending)
        return ranked + [run for run in rows if run not in ranked]

    def columns(self) -> Sequence[TableColumn]:
        name, model = (
            max((len(each[key]) for each in self.values.values()), default=0) for key in ("name", "model")
        )
        lead = "/".join(sorted({each["lead"] for each in self.values.values()}))
        return [
            TableColumn("name", "  name", min(max(name, 5), 22) + 2, widest=name + 2),
            TableColumn("status", "status", 10),
            TableColumn("objective", "objective", 10, need=2),
            TableColumn("step", "step", self.widest("step", 5), True),
            TableColumn("loss", lead, self.widest("loss", len(lead) + 1), True),
            TableColumn("eval", "eval", self.widest("eval", 5), True),
            TableColumn("dtype", "dtype", 6, need=5),
            TableColumn("started", "started", 12, need=1),
            TableColumn("model", "model", min(max(model, 6), 24), need=4, widest=model),
            TableColumn("curve", "", 12, need=3, widest=60),
        ]

    def cell(self, row: Curves, key: str, width: int) -> Text:
        values, palette = self.values[row], self.palette
        colour = palette.series(self.marked.index(row)) if row in self.marked else ""
        match key:
            case "name":
                return inline(f"{'■' if colour else ' '} {values[key]}", f"bold {colour}")
            case "status":
                return status(row.reader, palette)
            case "step":
                return Text(steps_of(row.reader))
            case "loss" | "eval":
                return Text(metrics.written("loss", values[key]))
            case "started":
                return Text(time.strftime("%b %d %H:%M", time.localtime(values[key])), palette.muted)
            case "curve":
                return sparkline(
                    row.values(values["lead"]), width, colour or palette.faded(palette.blue), palette
                )
        return inline(values[key], palette.muted)

    def action_choose(self) -> None:
        if self.marked or self.row:
            self.open_runs(self.marked or [self.row])

    def action_mark(self) -> None:
        if row := self.row:
            self.marked = [run for run in self.marked if run is not row] + [row] * (row not in self.marked)
            self.show()
            self.action_move(1)

    def action_sort(self, key: str) -> None:
        if key != "curve":
            self.sort, self.descending = key, not self.descending if key == self.sort else key == "started"
            self.show()

    def action_next_sort(self) -> None:
        keys = ["started", "name", "loss", "eval"]
        self.action_sort(keys[(keys.index(self.sort) + 1) % len(keys) if self.sort in keys else 0])
