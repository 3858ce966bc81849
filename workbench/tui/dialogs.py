"""Screens that open over the dashboard: a question, a form, and a page of text."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from workbench.errors import WorkbenchError
from workbench.tui.canvas import Line, ScrollingCanvas
from workbench.tui.keybar import KeyBar
from workbench.tui.watched import WatchedRuns
from workbench.views.palette import Palette
from workbench.views.text import literal

BACK = Binding("escape,q", "dismiss", "back", key_display="esc")


class ChoiceDialog(ModalScreen[str | None]):
    """Asks a question. Its result is the key of the choice that was made, or None if the user went back."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "dismiss"),
        ("left", "app.focus_previous"),
        ("right", "app.focus_next"),
    ]

    def __init__(self, question: str, choices: Mapping[str, str]) -> None:
        """`choices` maps a key on the keyboard to the label of its button."""
        super().__init__()
        self.question = question
        self.choices = choices

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(literal(self.question, "bold"))
            with Horizontal():
                for key, label in {**self.choices, "esc": "Back"}.items():
                    yield Button(f"{key}  {label}", name=key, compact=True)

    def on_key(self, event: events.Key) -> None:
        if event.key in self.choices:
            event.stop()
            self.dismiss(event.key)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.name if event.button.name in self.choices else None)


class FormDialog(ModalScreen[None]):
    """Asks for some lines of text, and passes them to `accept` as arguments when Enter is pressed.

    If `accept` raises a `WorkbenchError`, the form stays open and shows it.
    """

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss")]

    def __init__(
        self, heading: str, about: str, fields: Mapping[str, Input], accept: Callable[..., object]
    ) -> None:
        """`about` is a sentence under the heading, and `fields` maps each label to its input."""
        super().__init__()
        self.heading = heading
        self.about = about
        self.fields = fields
        self.accept = accept

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_subtitle = "⏎ confirm  esc back"
            yield Static(literal(self.heading, "bold"))
            yield Static(literal(self.about), classes="about")
            for label, field in self.fields.items():
                field.compact = True
                yield Horizontal(Static(label, classes="label"), field)
            yield Static(classes="refusal")

    def on_input_submitted(self) -> None:
        try:
            self.accept(*(field.value.strip() for field in self.fields.values()))
        except WorkbenchError as error:
            refusal = self.query_one(".refusal", Static)
            refusal.update(literal(f"{error.message}. {error.fix}"))
            refusal.display = True
        else:
            self.dismiss()


class _TextBody(ScrollingCanvas):
    def __init__(self, title: str, make_content: Callable[[Palette], RenderableType]) -> None:
        super().__init__(WatchedRuns([]), classes="panel")
        self.make_content = make_content
        self.border_title = Text(title)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self.lines_of(self.make_content(self.palette), width)


class TextScreen(ModalScreen[None]):
    """A full screen of something to read, which `make_content` makes from the theme's palette."""

    BINDINGS: ClassVar[list[BindingType]] = [BACK, Binding("question_mark,enter", "dismiss", show=False)]

    def __init__(self, title: str, make_content: Callable[[Palette], RenderableType]) -> None:
        super().__init__()
        self.body = _TextBody(title, make_content)

    def compose(self) -> ComposeResult:
        yield self.body
        yield KeyBar(self.body.watched)
