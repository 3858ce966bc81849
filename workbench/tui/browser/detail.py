"""The browser's lower panel: the statistics of the selection, and the exact histogram of its magnitudes."""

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
from workbench.tensors.rows import TensorRow
from workbench.tensors.survey import Survey
from workbench.tui.browser.tree import Node
from workbench.views.tensors.columns import shape_text, statistic_text
from workbench.views.tensors.histogram import draw
from workbench.views.tensors.names import one_line
from workbench.views.text import counted

# A histogram has to read every value again, so a module above either limit is not given one.
MAX_MODULE_VALUES = 1 << 26
MAX_MODULE_TENSORS = 2000


def _gets_histogram(row: TensorRow) -> bool:
    if row.tensor:
        return True
    return row.tensor_count <= MAX_MODULE_TENSORS and row.measures.stats.count <= MAX_MODULE_VALUES


class Detail(Widget):
    """The panel for the selected tensor or module, whose values it reads again on a thread of its own."""

    @dataclass
    class Counted(Message):
        """The reading thread's message: the magnitudes of `node`, or why they could not be read."""

        node: Node
        result: Magnitudes | str

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.survey = survey
        self.cast = survey.cast_to or Cast.to("fp16")
        self.node: Node | None = None
        self.result: Magnitudes | str = ""
        """The histogram, or the text that is shown in its place."""

    def show(self, node: Node | None) -> None:
        """Switch to `node`, and start to read it. None means that the search matches nothing."""
        if node and node is self.node:
            return
        self.node = node
        self.border_title = Text(one_line(node.row.name) if node else "")
        self.workers.cancel_node(self)
        if node is None:
            self.result = "No name matches."
        elif _gets_histogram(node.row):
            self.result = "Reading…"
            parts = node.row.parts or (node.row,)
            self._count_magnitudes(node, [part.tensor for part in parts if part.tensor])
        else:
            self.result = "Choose a tensor, or a smaller module, to see its histogram."
        self.refresh()

    @work(thread=True, description="histogram")  # the default description is the repr of every tensor
    def _count_magnitudes(self, node: Node, tensors: Sequence[Tensor]) -> None:
        worker = get_current_worker()
        try:
            result: Magnitudes | str = magnitudes(tensors, self.cast, lambda: worker.is_cancelled)
        except (WorkbenchError, OSError) as error:  # a live run can delete the checkpoint
            result = one_line(str(error))
        if not worker.is_cancelled:
            self.post_message(self.Counted(node, result))

    def on_detail_counted(self, message: Counted) -> None:
        if message.node is self.node:  # the cursor may have moved on
            self.result = message.result
            self.refresh()

    def _summary_line(self, row: TensorRow) -> Text:
        """Give the row's shape and dtype, its counts of special values, and its findings."""
        stats = row.measures.stats
        size = shape_text(row) if row.tensor else counted(row.tensor_count, "tensor")
        parts = [f"{size} {row.dtype}", counted(stats.count, "value")]
        for name, count in (("zero", stats.zeros), ("NaN", stats.nan), ("inf", stats.inf)):
            if count:
                parts.append(f"{count:,} {name}")
        if row.tied_to:
            parts.append(f"tied to {one_line(row.tied_to)}")
        line = Text(" · ".join(parts))
        for finding in self.survey.findings:
            if finding.where == row.name:
                colour = "red" if finding.level == "error" else "yellow"
                line.append(f" · {one_line(finding.message)}", colour)
        return line

    def _statistics_line(self, row: TensorRow) -> Text:
        parts = []
        for name in ("mean", "std", "min", "max"):
            value = getattr(row.measures.stats, name)
            parts.append(Text.assemble((f"{name} ", "dim"), statistic_text(value, 7)))
        return Text("  ").join(parts)

    def render(self) -> Text:
        width, height = self.content_size
        lines = []
        if self.node:
            lines += [self._summary_line(self.node.row), self._statistics_line(self.node.row)]
        if isinstance(self.result, str):
            lines.append(Text(f"\n{self.result}", "dim"))
        else:
            lines += draw(self.result, self.cast, width, height - 2)
        return Text("\n").join(lines)
