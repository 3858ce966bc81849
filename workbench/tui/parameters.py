"""The live table of parameter statistics."""

from typing import Any

from rich.text import Text
from textual.widgets import DataTable

from workbench.tui.palette import BAD
from workbench.views.tensor_names import shorten
from workbench.views.text import literal, number, printable

_STATISTICS = ("mean", "std", "min", "max")
_NUMBER_WIDTH = 9  # the longest that three digits get: -0.000123


class Parameters(DataTable[Text]):
    DEFAULT_CSS = """
    Parameters { background: $background; scrollbar-size: 0 1; overflow-y: scroll; }
    Parameters > .datatable--header {
        background: $background; color: $foreground-darken-3; text-style: none;
    }
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(show_cursor=False, **options)
        self.step, self.tensors = 0, list[dict[str, Any]]()

    def show(self, step: int, tensors: list[dict[str, Any]]) -> None:
        self.step, self.tensors = step, tensors
        self._fill()

    def on_resize(self) -> None:
        self._fill()

    def _fill(self) -> None:
        broken = sum(tensor["nonfinite"] > 0 for tensor in self.tensors)
        dtypes = ", ".join(sorted({printable(tensor["dtype"]) for tensor in self.tensors}))
        verdict = f"{broken} not finite" if broken else "all finite"
        details = f" at step {self.step:,} · {len(self.tensors)} tensors · {dtypes} · {verdict}"
        self.border_title = Text("parameters" + (details if self.tensors else ""))
        shapes = {tensor["name"]: "×".join(map(str, tensor["shape"])) for tensor in self.tensors}
        widths = dict.fromkeys(_STATISTICS, _NUMBER_WIDTH) | ({"nonfinite": 13} if broken else {})
        if self.size.width >= 95:
            widths = {"shape": max(map(len, ["shape", *shapes.values()]))} | widths
        name_width = max(self.size.width - sum(widths.values()) - 2 * len(widths) - 3, 12)
        position = self.scroll_y
        self.clear(columns=True)
        self.add_column("name", width=name_width)
        for heading, width in widths.items():
            self.add_column(Text(heading, justify="right"), width=width)
        names = shorten([printable(tensor["name"]) for tensor in self.tensors], name_width)
        for name, tensor in sorted(
            zip(names, self.tensors, strict=True), key=lambda row: not row[1]["nonfinite"]
        ):
            cells = {key: number(tensor[key], 3) for key in _STATISTICS}
            cells |= {"shape": shapes[tensor["name"]], "nonfinite": f"{tensor['nonfinite']:,}"}
            style = BAD if tensor["nonfinite"] else ""
            self.add_row(literal(name, style), *(Text(cells[key], style, justify="right") for key in widths))
        self.scroll_to(y=position, animate=False)
