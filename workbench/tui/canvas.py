"""The base classes of the dashboard's widgets, which draw their own lines of text.

Textual's ready-made widgets are too slow for long runs. So a widget here implements `draw`, which returns
lines for a given size, and its screen calls `show` when something has changed. A hidden widget is not
drawn, and only lines that look different are sent to the terminal.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget

from workbench.tui.themes import PALETTES
from workbench.tui.watched import WatchedRuns
from workbench.views.palette import DARK, Palette
from workbench.views.plot import style_of

Line = Text | list[Segment]
"""One line of a widget. Segments are quicker, since they need no rendering."""


def clickable(text: Text, action: str) -> Text:
    """Make a click on `text` run a Textual action, and return the text."""
    text.stylize(Style(meta={"@click": action}))
    return text


def left_and_right(left: Text, right: Text, width: int) -> Text:
    """Make a line with one text at each end. If they do not fit, it is `left` that is cut."""
    left = left.copy()
    left.truncate(max(width - right.cell_len - 2, 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, "  ", right)


class DrawnWidget(Widget):
    """A widget that draws something about the watched runs. Subclass `Canvas` or `ScrollingCanvas`."""

    ALLOW_SELECT = False
    IS_BAR = False
    """Whether it has the background of the bars at the top and bottom of the screen."""
    FOLLOWS_CURSOR = False
    """Whether it depends on the charts' cursor or options, and so is drawn again when they change."""
    _drawn_at_size = Size()
    _titles_markup: object = None

    def __init__(self, watched: WatchedRuns, **options: Any) -> None:
        super().__init__(**options)
        self.watched = watched
        self.auto_links = False  # or Textual would underline whatever is clickable

    @property
    def palette(self) -> Palette:
        """The colours of the current theme."""
        return PALETTES.get(self.app.theme, DARK)

    def show(self) -> None:
        """Draw the widget again from the watched runs, unless it is hidden."""
        self._drawn_at_size = self.size
        if self.size.width > 2 and self.size.height:
            self.redraw(*self.size)

    def redraw(self, width: int, height: int) -> None:
        """Make the widget's lines for this size, and have Textual paint those that changed."""
        raise NotImplementedError

    def change_key(self) -> object:
        """Return a value that changes when the widget needs drawing again, such as the size of a file.

        The screen compares it at each poll. It need not cover the runs' metrics and status.
        """

    def on_resize(self) -> None:
        if self.size != self._drawn_at_size:  # the event is also sent when a scroll bar comes or goes
            self.show()

    def set_titles(self, title: Text, subtitle: Text | None = None) -> None:
        """Put titles into the top and bottom border. Setting them repaints all, so equal ones are skipped."""
        markup = title.markup, subtitle.markup if subtitle else ""
        if markup != self._titles_markup:
            self._titles_markup = markup
            self.border_title = title
            self.border_subtitle = subtitle or None

    def title_with_note(self, title: str, note: str) -> Text:
        """Make the usual border title: a name in bold, then a note in the muted colour."""
        return Text.assemble((title, "bold"), (f" {note}" if note else "", self.palette.muted))

    def lines_of(self, renderable: RenderableType, width: int) -> list[list[Segment]]:
        """Render any Rich renderable into lines of this width."""
        console = self.app.console
        return console.render_lines(renderable, console.options.update_width(max(width, 1)).reset_height())

    def notice(self, message: str, width: int, height: int) -> list[Line]:
        """Return lines that put a message in the middle of a widget that has nothing else to show."""
        lines = self.lines_of(Text(message, self.palette.muted, justify="center"), width)
        padding = [Text()] * ((height - len(lines)) // 2)
        return [*padding, *lines]

    def to_strip(self, line: Line, width: int, background: str | None = None) -> Strip:
        """Convert a line to what Textual paints: cut or padded to `width`, in the theme's colours."""
        if isinstance(line, Text):
            text = Text.assemble(line)  # a copy in which the line's own style is a span, as `render` needs
            text.expand_tabs(4)
            text.truncate(width, overflow="ellipsis")
            line = list(text.render(self.app.console))
        palette = self.palette  # quicker than Textual's `rich_style`, which is worked out anew each time
        if not background:
            background = palette.surface if self.IS_BAR else palette.background
        return Strip(line).adjust_cell_length(width).apply_style(style_of(palette.text, background))


class Canvas(DrawnWidget):
    """A widget whose lines fit into its size."""

    _strips: Sequence[Strip] = ()

    def draw(self, width: int, height: int) -> Iterable[Line]:
        """Return the widget's lines from the top. Missing ones are blank."""
        raise NotImplementedError

    def redraw(self, width: int, height: int) -> None:
        old = self._strips
        new = [self.to_strip(line, width) for line in self.draw(width, height)]
        new += [self.to_strip([], width)] * (height - len(new))
        self._strips = new
        shared = min(len(old), len(new))
        changed = [y for y in range(max(len(old), len(new))) if y >= shared or new[y] != old[y]]
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_line(self, y: int) -> Strip:
        return self._strips[y] if y < len(self._strips) else self.to_strip([], self.size.width)


class ScrollingCanvas(DrawnWidget, ScrollView, can_focus=True):
    """A widget with any number of lines, of which it converts and paints only those in view."""

    lines: Sequence[Any] = ()
    """What `draw` last returned."""
    _strips_in_view: Sequence[Strip] = ()

    def draw(self, width: int, height: int) -> Sequence[Any]:
        """Return an item for each line: the `Line` itself, or whatever `line` can make it from."""
        raise NotImplementedError

    def line(self, index: int) -> Line:
        """Return a line that has come into view. Override it to put off work until then."""
        return self.lines[index]

    @property
    def text_width(self) -> int:
        """The width of the lines. It always leaves room for a scroll bar, so that one can come and go."""
        return self.size.width - self.styles.scrollbar_size_vertical - 1

    def redraw(self, width: int, height: int) -> None:
        self.lines = self.draw(self.text_width, height)
        self.repaint(len(self.lines))

    def repaint(self, line_count: int) -> None:
        """Tell Textual of new lines. Nothing is sent to the terminal if those in view look the same."""
        if line_count != self.virtual_size.height:
            self.virtual_size = Size(0, line_count)
            self.refresh(layout=True)
        in_view = [self.render_line(y) for y in range(self.size.height)]
        if in_view != self._strips_in_view:
            self._strips_in_view = in_view
            self.refresh()

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y
        return self.to_strip(self.line(index) if index < len(self.lines) else [], self.size.width)
