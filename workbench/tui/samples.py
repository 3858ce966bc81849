"""What the model answered as training went on."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar

from rich.console import Group
from rich.rule import Rule
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.runs import step_files
from workbench.tui.canvas import Line, Pager
from workbench.tui.pane import Pane
from workbench.views.text import literal, number

LONGEST = 4000
SIDE_BY_SIDE = 130
FIRST_RECORDS = 500


def _text(value: object, style: str = "") -> Text:
    text = str(value).strip("\n")
    return literal(text[:LONGEST] + "…" * (len(text) > LONGEST), style)


class _Answers(Pager):
    step: float = math.inf
    """The newest that may be shown."""
    shown: int | None = None
    only_fixed = False

    def stamp(self) -> object:
        return step_files.size_of(self.watched.reader.attempt.samples)

    def wanted(self, records: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        return (record for record in records if record.get("kind") == "fixed" or not self.only_fixed)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        reader, palette = self.watched.reader, self.palette
        self.shown = next(self.wanted(step_files.until(reader, "samples", self.step)), {}).get("step")
        if self.shown is None:
            self.entitle(Text("samples", "bold"))
            message = "No samples" + (" yet" if reader.is_live else " were recorded")
            return self.notice(
                message + ("" if reader.is_external else ". samples.every says how often."), width, height
            )
        about = " the newest first" if self.step == math.inf else f" from step {self.shown:,} back"
        self.entitle(
            Text.assemble(
                ("samples", "bold"), (about + " · fixed prompts only" * self.only_fixed, palette.muted)
            )
        )
        lines: list[Line] = []
        for record in self.wanted(step_files.until(reader, "samples", self.shown)):
            if record["step"] < self.shown and len(lines) >= height:  # earlier ones fill the screen
                break
            lines += self.lines_of(self._table(record, width), width)
        return lines

    def _table(self, record: dict[str, Any], width: int) -> Group:
        palette, is_fixed, first = self.palette, record.get("kind") == "fixed", None
        if is_fixed and width >= SIDE_BY_SIDE:
            earliest = islice(step_files.since(self.watched.reader, "samples", 0), FIRST_RECORDS)
            first = next(
                (each for each in earliest if each.get("kind") == "fixed" and each["step"] < record["step"]),
                None,
            )
        before = {sample["prompt"]: sample["answer"] for sample in first["samples"]} if first else {}
        has_reward = any(sample.get("reward") is not None for sample in record["samples"])
        table = Table(box=None, expand=True, pad_edge=False, padding=(0, 2, 1, 0), show_header=False)
        if has_reward:
            table.add_column(justify="right", width=9)
        for ratio in (2, 3, 3) if first else (2, 3):
            table.add_column(ratio=ratio, overflow="fold")
        previous = None
        for sample in record["samples"]:
            table.add_row(
                *([Text(number(sample.get("reward"), 3), f"bold {palette.orange}")] if has_reward else []),
                _text("" if sample["prompt"] == previous else sample["prompt"], palette.blue),
                *([_text(before.get(sample["prompt"], ""), palette.muted)] if first else []),
                _text(sample["answer"]) or Text("nothing", f"italic {palette.muted}"),
            )
            previous = sample["prompt"]
        about = "fixed prompts" if is_fixed else "answers trained on"
        about += (
            f", beside their answers at step {first['step']:,}" if first else ", with rewards" * has_reward
        )
        title = Text.assemble((f"step {record['step']:,}", "bold"), (f" {about}", palette.muted))
        return Group(Rule(title, align="left", style=palette.line), table, Text())


class SamplesPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right", "later", "step", key_display="←→", priority=True, tooltip="Earlier or later samples"
        ),
        Binding("left", "earlier", show=False, priority=True),
        Binding("f", "fixed", "fixed only", tooltip="Leave out the answers that were trained on"),
        Binding("escape", "newest", "newest", key_display="esc", tooltip="Follow the newest samples"),
    ]

    def compose(self) -> ComposeResult:
        self.answers = _Answers(self.watched, classes="panel")
        yield self.answers

    def _go(self, records: Iterator[dict[str, Any]], otherwise: float) -> None:
        self.answers.step = next(self.answers.wanted(records), {"step": otherwise})["step"]
        self.show()

    def action_earlier(self) -> None:
        if (step := self.answers.shown) is not None:
            self._go(step_files.until(self.watched.reader, "samples", step - 1), step)

    def action_later(self) -> None:
        if (step := self.answers.shown) is not None:
            self._go(step_files.since(self.watched.reader, "samples", step + 1), math.inf)

    def action_newest(self) -> None:
        self._go(iter([]), math.inf)

    def action_fixed(self) -> None:
        self.answers.only_fixed = not self.answers.only_fixed
        self.action_newest()
