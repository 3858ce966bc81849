"""Questions, and pages that cover the dashboard."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from workbench.errors import WorkbenchError
from workbench.tui.canvas import Line, Pager
from workbench.tui.keybar import KeyBar
from workbench.tui.watched import Watched
from workbench.views.text import literal

BACK = Binding("escape,q", "dismiss", "back", key_display="esc")


class Choice(ModalScreen[str | None]):
    """Returns the key of the answer."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "dismiss"),
        ("left", "app.focus_previous"),
        ("right", "app.focus_next"),
    ]

    def __init__(self, question: str, answers: Mapping[str, str]) -> None:
        super().__init__()
        self.question, self.answers = question, answers

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(literal(self.question, "bold"))
            with Horizontal():
                for key, answer in {**self.answers, "esc": "Back"}.items():
                    yield Button(f"{key}  {answer}", name=key, compact=True)

    def on_key(self, event: events.Key) -> None:
        if event.key in self.answers:
            event.stop()
            self.dismiss(event.key)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.name if event.button.name in self.answers else None)


class Form(ModalScreen[None]):
    """Gives its fields' values to `accept`, and stays open to show what that refuses."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss")]

    def __init__(
        self, heading: str, about: str, fields: Mapping[str, Input], accept: Callable[..., object]
    ) -> None:
        super().__init__()
        self.heading, self.about, self.fields, self.accept = heading, about, fields, accept

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_subtitle = "⏎ do it  esc back"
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


class _Content(Pager):
    def __init__(self, watched: Watched, title: str, content: Callable[[Any], RenderableType]) -> None:
        super().__init__(watched, classes="panel")
        self.content, self.border_title = content, Text(title)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self.lines_of(self.content(self.palette), width)


class Page(ModalScreen[None]):
    """Something to read, made from the theme's palette."""

    BINDINGS: ClassVar[list[BindingType]] = [BACK, Binding("question_mark,enter", "dismiss", show=False)]

    def __init__(self, title: str, content: Callable[[Any], RenderableType]) -> None:
        super().__init__()
        self.content = _Content(Watched([]), title, content)

    def compose(self) -> ComposeResult:
        yield self.content
        yield KeyBar(self.content.watched)
