"""Asks what should become of a live run when the dashboard closes."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Static

from workbench.views.text import literal


class QuitDialog(ModalScreen[str]):
    DEFAULT_CSS = """
    QuitDialog { align: center middle; }
    QuitDialog > Vertical {
        width: 68; max-width: 100%; height: auto; padding: 1 2; border: round $primary; background: $surface;
    }
    QuitDialog Horizontal { height: auto; margin-top: 1; }
    QuitDialog Button { margin-right: 2; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("l", "dismiss('leave')"),
        ("s", "dismiss('stop')"),
        ("escape", "dismiss('stay')"),
        ("left", "app.focus_previous"),
        ("right", "app.focus_next"),
    ]

    def __init__(self, run_name: str, stopping: bool) -> None:
        super().__init__()
        self.run_name, self.stopping = run_name, stopping

    def compose(self) -> ComposeResult:
        with Vertical():
            state = "will save and stop after this step" if self.stopping else "is still training"
            yield Static(literal(f"{self.run_name} {state}.", "bold"))
            with Horizontal():
                yield Button("l  Leave it running", id="leave", compact=True)
                yield Button(
                    "s  End it unsaved" if self.stopping else "s  Save and stop", id="stop", compact=True
                )
                yield Button("esc  Back", id="stay", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id)
