"""The selected tensor: its figures, and the exact histogram of its magnitudes."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text
from textual import work
from textual.message import Message
from textual.widget import Widget
from textual.worker import get_current_worker

from workbench.errors import WorkbenchError
from workbench.tensors.cast import Cast
from workbench.tensors.checkpoint import Tensor
from workbench.tensors.histogram import Magnitudes, magnitudes
from workbench.tensors.survey import Survey
from workbench.tui.browser.tree import Node
from workbench.views.tensors.columns import figure, shape_text
from workbench.views.tensors.histogram import draw
from workbench.views.tensors.names import one_line
from workbench.views.text import counted

# A larger module is not read again just because the cursor passes over it.
MAX_MODULE_VALUES, MAX_MODULE_TENSORS = 1 << 26, 2000


class Detail(Widget):
    @dataclass
    class Counted(Message):
        node: Node
        result: Magnitudes | str

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.survey, self.cast = survey, survey.cast or Cast.to("fp16")
        self.node: Node | None = None
        self.result: Magnitudes | str = ""

    def show(self, node: Node | None) -> None:
        if node and node is self.node:
            return
        self.node, self.result = node, "Reading…" if node else "No name matches."
        self.border_title = Text(one_line(node.row.name) if node else "")
        self.workers.cancel_node(self)
        if node:
            row = node.row
            if row.tensor or (
                row.members <= MAX_MODULE_TENSORS and row.measures.stats.count <= MAX_MODULE_VALUES
            ):
                self._count(node, [part.tensor for part in row.parts or (row,) if part.tensor])
            else:
                self.result = "Choose a tensor, or a smaller module, to see its histogram."
        self.refresh()

    @work(thread=True, description="histogram")
    def _count(self, node: Node, tensors: Sequence[Tensor]) -> None:
        worker = get_current_worker()
        try:
            result: Magnitudes | str = magnitudes(tensors, self.cast, lambda: worker.is_cancelled)
        except (WorkbenchError, OSError) as error:  # a live run can delete the checkpoint
            result = one_line(str(error))
        if not worker.is_cancelled:
            self.post_message(self.Counted(node, result))

    def on_detail_counted(self, message: Counted) -> None:
        if message.node is self.node:
            self.result = message.result
            self.refresh()

    def _facts(self, node: Node) -> Text:
        row, stats = node.row, node.row.measures.stats
        what = shape_text(row) if row.tensor else counted(row.members, "tensor")
        tallies = [
            f"{count:,} {name}"
            for name, count in (("zero", stats.zeros), ("NaN", stats.nan), ("inf", stats.inf))
            if count
        ]
        facts = Text(" · ".join([f"{what} {row.dtype}", counted(stats.count, "value"), *tallies]))
        if row.tied_to:
            facts.append(f" · tied to {one_line(row.tied_to)}")
        for finding in self.survey.findings:
            if finding.where == row.name:
                facts.append(
                    f" · {one_line(finding.message)}", "red" if finding.level == "error" else "yellow"
                )
        figures = [
            (f"{name} ", "dim", figure(getattr(stats, name), 7)) for name in ("mean", "std", "min", "max")
        ]
        return facts.append("\n") + Text("  ").join(Text.assemble(each[:2], each[2]) for each in figures)

    def render(self) -> Text:
        width, height = self.content_size
        lines = [self._facts(self.node)] if self.node else []
        if isinstance(self.result, str):
            lines.append(Text(f"\n{self.result}", "dim"))
        else:
            lines += draw(self.result, self.cast, width, height - 2)
        return Text("\n").join(lines)
