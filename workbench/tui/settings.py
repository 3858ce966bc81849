"""The settings view: a run's settings, or those in which overlaid runs differ, beside DeepSpeed's JSON."""

import json
from collections.abc import Sequence
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from workbench.errors import WorkbenchError
from workbench.runs.layout import read_json
from workbench.tui.canvas import Line, ScrollingCanvas
from workbench.tui.pane import SearchablePane
from workbench.views.settings import differing, side_by_side
from workbench.views.text import counted, inline, literal

_JSON_SCALAR = r'(?m)(?<=": )[^{\[\n]+?(?=,?$)'  # what follows a key, unless it opens an object or a list
_JSON_PUNCTUATION = r'[{}\[\]",:]'


class SettingsList(ScrollingCanvas):
    """A line for each setting, with a column of values for each run."""

    only_differing = True
    """Whether overlaid runs leave out the settings that they share."""

    def draw(self, width: int, height: int) -> Sequence[Line]:
        watched = self.watched
        readers = [run.reader for run in watched.runs]
        differences = differing(readers)
        rows = differences if watched.is_overlay and self.only_differing else side_by_side(readers)
        note = ""
        if watched.is_overlay:
            note = "1 differs" if len(differences) == 1 else f"{len(differences)} differ"
            if not self.only_differing:
                note += ", of all"
        self.set_titles(self.title_with_note("settings", note))

        search = self.query_ancestor(SearchablePane).search.value.lower()
        rows = {key: values for key, values in rows.items() if search in " ".join([key, *values]).lower()}
        if rows:
            return self.lines_of(self._table(rows), width)
        if search:
            return self.notice("No setting matches", width, height)
        return self.notice(f"These {counted(len(readers), 'run')} have the same settings", width, height)

    def _table(self, rows: dict[str, list[str]]) -> Table:
        palette = self.palette
        is_overlay = self.watched.is_overlay
        table = Table(box=None, pad_edge=False, show_header=is_overlay)
        table.add_column(overflow="fold")
        for index, run in enumerate(self.watched.runs):
            table.add_column(inline(run.reader.run.name, palette.series(index)), overflow="fold")
        for key, values in rows.items():
            section, dot, name = key.rpartition(".")
            cells = [Text.assemble(inline(section + dot, palette.muted), inline(name))]
            is_shared = is_overlay and len(set(values)) == 1
            for index, value in enumerate(values):
                cells.append(literal(value, palette.muted if is_shared else palette.series(index)))
            table.add_row(*cells)
        return table


class DeepSpeedJson(ScrollingCanvas):
    """The config that DeepSpeed got for the front run. A search highlights its matches and hides nothing."""

    def draw(self, width: int, height: int) -> Sequence[Line]:
        run = self.watched.reader.run
        palette = self.palette
        self.set_titles(Text.assemble(("deepspeed.json", "bold"), inline(f" of {run.name}", palette.muted)))
        try:
            text = literal(read_json(run.deepspeed_json, lambda content: json.dumps(content, indent=2)))
        except (OSError, WorkbenchError):
            return self.notice("This run has no readable deepspeed.json", width, height)
        text.highlight_regex(_JSON_SCALAR, palette.blue)
        text.highlight_regex(_JSON_PUNCTUATION, palette.muted)
        if search := self.query_ancestor(SearchablePane).search.value:
            text.highlight_words([search], "reverse", case_sensitive=False)
        return self.lines_of(text, width)


class SettingsPane(SearchablePane):
    """The settings view. It has the class `-json` while DeepSpeed's side has the focus."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right,left",
            "switch_side",
            "settings/JSON",
            key_display="←→",
            priority=True,
            tooltip="The settings, or DeepSpeed's JSON",
        ),
        Binding(
            "d",
            "toggle_differing",
            "all/differing",
            tooltip="All settings of overlaid runs, or those that differ",
        ),
    ]

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield SettingsList(self.watched, classes="panel")
            yield DeepSpeedJson(self.watched, classes="panel")
        yield self.search

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "switch_side":  # while the user types a search, the arrow keys belong to that
            return not self.search.has_focus
        if action == "toggle_differing":
            return self.watched.is_overlay
        return super().check_action(action, parameters)

    def take_focus(self) -> None:
        side = DeepSpeedJson if self.has_class("-json") else SettingsList
        self.screen.set_focus(self.query_one(side), scroll_visible=False)

    def action_switch_side(self) -> None:
        """Go from the settings to DeepSpeed's JSON, or back."""
        self.toggle_class("-json")
        self.take_focus()

    def action_toggle_differing(self) -> None:
        """Show all settings of the overlaid runs, or again only those that differ."""
        settings = self.query_one(SettingsList)
        settings.only_differing = not settings.only_differing
        settings.show()
