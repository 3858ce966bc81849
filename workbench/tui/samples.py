"""The samples view: the completions that the model wrote as training went on.

A record of samples.jsonl is of the kind `fixed`, for prompts that are the same all through the run, or
`rollout`, for completions that were trained on. A sample's completion is stored under the key `answer`,
and `cut` is true if it hit the token limit. A sample may hold its whole `group`.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from workbench.runs import step_files
from workbench.runs.lines import size_of
from workbench.tui.canvas import Line, ScrollingCanvas
from workbench.tui.pane import Pane
from workbench.views.groups import group_grid, tool_lines
from workbench.views.text import cut_note, literal, number

MAX_CHARACTERS = 4000
MIN_WIDTH_TO_COMPARE = 130
"""From this width, the completion of a fixed prompt is shown beside its earliest one."""
MAX_RECORDS_SEARCHED = 500
"""How far into the file the earliest fixed samples are looked for."""
_CAUSES = {
    "tokens": "at the token limit",
    "turns": "at the limit of turns",
    "time": "to save time; see samples.every",
}

SampleRecord = dict[str, Any]


def _is_fixed(record: SampleRecord) -> bool:
    return record.get("kind") == "fixed"


def _excerpt(value: object, style: str = "") -> Text:
    text = str(value).strip("\n")
    if len(text) > MAX_CHARACTERS:
        rest = f"… ({len(text) - MAX_CHARACTERS:,} more characters are not shown)"
        return literal(text[:MAX_CHARACTERS], style).append(rest, "italic")
    return literal(text, style)


class SampleList(ScrollingCanvas):
    """The samples of one step, followed by as many earlier ones as fill the screen."""

    max_step: float = math.inf
    """The newest step that may be shown. At infinity, the list follows the run."""
    top_step: int | None = None
    """The step at the top of the list, or None if there are no samples."""
    only_fixed = False

    def change_key(self) -> object:
        return size_of(self.watched.reader.attempt.samples)

    def _filtered(self, records: Iterator[SampleRecord]) -> Iterator[SampleRecord]:
        return filter(_is_fixed, records) if self.only_fixed else records

    def step_until(self, step: float) -> int | None:
        """Return the last step up to `step` that has samples to show."""
        records = self._filtered(step_files.until(self.watched.reader, "samples", step))
        return next((record["step"] for record in records), None)

    def step_since(self, step: int) -> int | None:
        """Return the first step from `step` on that has samples to show."""
        records = self._filtered(step_files.since(self.watched.reader, "samples", step))
        return next((record["step"] for record in records), None)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        reader = self.watched.reader
        self.top_step = self.step_until(self.max_step)
        if self.top_step is None:
            self.set_titles(Text("samples", "bold"))
            message = "No samples yet" if reader.is_live else "No samples were recorded"
            if not reader.is_external:
                message += ". samples.every says how often."
            return self.notice(message, width, height)

        note = "the newest first" if self.max_step == math.inf else f"from step {self.top_step:,} back"
        if self.only_fixed:
            note += " · fixed prompts only"
        self.set_titles(self.title_with_note("samples", note))
        lines: list[Line] = []
        for record in self._filtered(step_files.until(reader, "samples", self.top_step)):
            if record["step"] < self.top_step and len(lines) >= height:
                break
            lines += self.lines_of(self._section(record, width), width)
        return lines

    def _earliest_fixed(self, before_step: int) -> SampleRecord | None:
        for record in islice(step_files.since(self.watched.reader, "samples", 0), MAX_RECORDS_SEARCHED):
            if _is_fixed(record) and record["step"] < before_step:
                return record
        return None

    def _section(self, record: SampleRecord, width: int) -> Group:
        """Lay out one record: a rule that says what it is, any group, then the table of its other samples."""
        earliest = None
        if _is_fixed(record) and width >= MIN_WIDTH_TO_COMPARE:
            earliest = self._earliest_fixed(record["step"])
        has_rewards = any(sample.get("reward") is not None for sample in record["samples"])

        note = "fixed prompts" if _is_fixed(record) else "completions trained on"
        if earliest:
            note += f", beside their completions at step {earliest['step']:,}"
        elif has_rewards:
            note += ", with rewards"
        title = self.title_with_note(f"step {record['step']:,}", note)
        rule = Rule(title, align="left", style=self.palette.line)
        parts: list[RenderableType] = [rule]
        for sample in record["samples"]:
            if sample.get("group"):
                grid = group_grid(sample["group"], self._completion, self.palette, width)
                parts += [_excerpt(sample["prompt"], self.palette.blue), grid, Text()]
        if single := [sample for sample in record["samples"] if not sample.get("group")]:
            parts += [self._table(single, earliest, has_rewards), Text()]
        return Group(*parts)

    def _completion(self, sample: dict[str, Any], style: str = "") -> Text:
        text = _excerpt(sample["answer"], style) or Text("nothing", f"italic {self.palette.muted}")
        if sample.get("cut"):
            cause = _CAUSES.get(sample.get("limit", "tokens"), _CAUSES["tokens"])
            text = Text.assemble(text, " ", cut_note(self.palette.yellow, cause))
        return Text("\n").join([*tool_lines(sample, self.palette), text])

    def _table(
        self, samples: list[dict[str, Any]], earliest: SampleRecord | None, has_rewards: bool
    ) -> Table:
        """Make a row for each sample: any reward, the prompt, any earliest completion, and its own."""
        palette = self.palette
        table = Table(box=None, expand=True, pad_edge=False, padding=(0, 2, 1, 0), show_header=False)
        if has_rewards:
            table.add_column(justify="right", width=9)
        table.add_column(ratio=2, overflow="fold")
        earliest_completions = {}
        if earliest:
            earliest_completions = {sample["prompt"]: sample for sample in earliest["samples"]}
            table.add_column(ratio=3, overflow="fold")
        table.add_column(ratio=3, overflow="fold")

        previous_prompt = None
        for sample in samples:
            prompt = sample["prompt"]
            cells = []
            if has_rewards:
                cells.append(Text(number(sample.get("reward"), 3), f"bold {palette.orange}"))
            # A group of completions to one prompt shows it once.
            cells.append(_excerpt("" if prompt == previous_prompt else prompt, palette.blue))
            if earliest:
                first = earliest_completions.get(prompt)
                cells.append(self._completion(first, palette.muted) if first else Text())
            cells.append(self._completion(sample))
            table.add_row(*cells)
            previous_prompt = prompt
        return table


class SamplesPane(Pane):
    """The samples view."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "right", "later", "step", key_display="←→", priority=True, tooltip="Earlier or later samples"
        ),
        Binding("left", "earlier", show=False, priority=True),
        Binding("f", "toggle_fixed", "fixed only", tooltip="Leave out the completions that were trained on"),
        Binding("escape", "newest", "newest", key_display="esc", tooltip="Follow the newest samples"),
    ]

    def compose(self) -> ComposeResult:
        self.samples = SampleList(self.watched, classes="panel")
        yield self.samples

    def _show_until(self, step: float) -> None:
        self.samples.max_step = step
        self.show()

    def action_earlier(self) -> None:
        """Go back to the previous step that has samples, if there is one."""
        current = self.samples.top_step
        if current is not None:
            earlier = self.samples.step_until(current - 1)
            self._show_until(current if earlier is None else earlier)

    def action_later(self) -> None:
        """Go on to the next step that has samples, and after the last follow the run again."""
        current = self.samples.top_step
        if current is not None:
            later = self.samples.step_since(current + 1)
            self._show_until(math.inf if later is None else later)

    def action_newest(self) -> None:
        """Follow the newest samples."""
        self._show_until(math.inf)

    def action_toggle_fixed(self) -> None:
        """Leave out the rollouts, or show them again."""
        self.samples.only_fixed = not self.samples.only_fixed
        self.action_newest()
