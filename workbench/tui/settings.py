"""The settings, or those in which overlaid runs differ; and what DeepSpeed got."""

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
from workbench.tui.canvas import Line, Pager
from workbench.tui.pane import Searchable
from workbench.views.settings import differing, side_by_side
from workbench.views.text import counted, inline, literal


class _Values(Pager):
    only_differing = True

    def draw(self, width: int, height: int) -> Sequence[Line]:
        runs, palette = self.watched.runs, self.palette
        jobs, search = [run.reader.job for run in runs], self.query_ancestor(Searchable).search.value.lower()
        different = differing(jobs)
        rows = different if len(runs) > 1 and self.only_differing else side_by_side(jobs)
        note = (
            f" {len(different)} differ" + ("" if self.only_differing else ", of all") if len(runs) > 1 else ""
        )
        self.entitle(Text.assemble(("settings", "bold"), (note, palette.muted)))
        rows = {key: values for key, values in rows.items() if search in " ".join([key, *values]).lower()}
        if not rows:
            message = (
                "No setting matches"
                if search
                else f"These {counted(len(runs), 'run')} have the same settings"
            )
            return self.notice(message, width, height)
        table = Table(box=None, pad_edge=False, show_header=len(runs) > 1)
        table.add_column(overflow="fold")
        for index, run in enumerate(runs):
            table.add_column(inline(run.reader.run.name, palette.series(index)), overflow="fold")
        for key, values in rows.items():
            section, dot, name = key.rpartition(".")
            table.add_row(
                Text.assemble(inline(section + dot, palette.muted), inline(name)),
                *(
                    literal(
                        value, palette.series(index) if key in different or len(runs) == 1 else palette.muted
                    )
                    for index, value in enumerate(values)
                ),
            )
        return self.lines_of(table, width)


class _DeepSpeed(Pager):
    def draw(self, width: int, height: int) -> Sequence[Line]:
        run, palette = self.watched.reader.run, self.palette
        self.entitle(Text.assemble(("deepspeed.json", "bold"), inline(f" of {run.name}", palette.muted)))
        try:
            text = literal(read_json(run.deepspeed_json, lambda content: json.dumps(content, indent=2)))
        except (OSError, WorkbenchError):
            return self.notice("This run has no readable deepspeed.json", width, height)
        text.highlight_regex(r'(?m)(?<=": )[^{\[\n]+?(?=,?$)', palette.blue)
        text.highlight_regex(r'[{}\[\]",:]', palette.muted)
        if search := self.query_ancestor(Searchable).search.value:
            text.highlight_words([search], "reverse", case_sensitive=False)
        return self.lines_of(text, width)


class SettingsPane(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right,left",
            "other_side",
            "other side",
            key_display="←→",
            priority=True,
            tooltip="The settings, or DeepSpeed's JSON",
        ),
        Binding(
            "d", "differing", "all/differing", tooltip="All settings of overlaid runs, or those that differ"
        ),
    ]

    def compose(self) -> ComposeResult:
        yield Horizontal(_Values(self.watched, classes="panel"), _DeepSpeed(self.watched, classes="panel"))
        yield self.search

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "other_side":
            return not self.search.has_focus
        return (
            len(self.watched.runs) > 1 if action == "differing" else super().check_action(action, parameters)
        )

    def action_other_side(self) -> None:
        self.toggle_class("-json")
        self.take_focus()

    def take_focus(self) -> None:
        self.screen.set_focus(self.query_one(_DeepSpeed if self.has_class("-json") else _Values), False)

    def action_differing(self) -> None:
        values = self.query_one(_Values)
        values.only_differing = not values.only_differing
        values.show()
