"""The alerts, above the overview's chart."""

from dataclasses import replace

from rich.text import Text

from workbench.runs.curves import Curves
from workbench.tui.canvas import Canvas, clickable, spread
from workbench.views.alerts import alerts, as_text
from workbench.views.palette import Palette

SHARE_OF_SCREEN = 5


def page(run: Curves, palette: Palette) -> Text:
    return Text("\n\n").join(as_text(alert, palette) for alert in alerts(run)) or Text("Nothing looks wrong.")


class Alerts(Canvas):
    """A line each; only the cause of a failure may take more."""

    def _keys(self, keys: str, meaning: str) -> Text:
        return Text.assemble((keys, f"bold {self.palette.orange}"), (f" {meaning}", self.palette.muted))

    def draw(self, width: int, height: int) -> list[Text]:
        room, lines, is_cut = max(self.app.size.height // SHARE_OF_SCREEN, 1), list[Text](), False
        has_keys = False
        for alert in alerts(self.watched.run):
            text = as_text(alert, self.palette)
            if not lines and self.watched.reader.outcome.error:
                lines += text.wrap(self.app.console, width)
                continue
            if alert.has_rows and self.watched.metric == "loss" and not has_keys:
                has_keys = True
                text.append("  ").append_text(self._keys("s ⏎", "its rows"))
            if text.cell_len > width:
                text, is_cut = as_text(replace(alert, advice=""), self.palette), is_cut or bool(alert.advice)
            lines.append(text)
        if is_cut or len(lines) > room or any(line.cell_len > width for line in lines):
            lines = lines[:room]
            lines[-1] = spread(lines[-1], clickable(self._keys("a", "more"), "screen.alerts"), width)
        return lines

    def show(self) -> None:
        lines = self.draw(max(self.app.size.width - self.gutter.width, 1), 0)
        self.display, self.styles.height = bool(lines), len(lines)
        super().show()

    def on_resize(self) -> None:
        self.show()
