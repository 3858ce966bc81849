"""Turns conversations, preference pairs and prompts into tokens with a loss mask."""

import json
from array import array
from bisect import bisect_left
from collections import Counter
from typing import Any

from workbench.config.project import Project
from workbench.data import template_kwargs
from workbench.data.prompted import EARLIER_FAULTS, PromptedRenderer, Rendering
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Row
from workbench.data.shapes import Chat
from workbench.data.store import LastTurn, MaskedTokens, StoreWriter, digest_of
from workbench.data.template import Template, special_token_pattern
from workbench.data.thoughts import without_empty_thought
from workbench.data.tool_format import tool_format_for
from workbench.data.tool_schemas import tool_schemas, with_own_tools
from workbench.objectives import DataKind, learning_from

_MAX_RENDERERS = 64


class ChatEncoder:
    """Writes one example for each row that holds a `Chat`, or several under `data.split_turns`.

    `encoding.Encoder` calls `render` on a row, tokenizes the texts, and passes the result to `write`.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        kind: DataKind,
        project: Project,
        block_size: int,
        report: ReadingReport,
        writer: StoreWriter,
    ) -> None:
        self._template = template
        self._kind = kind
        self._settings = project.settings.data
        self._splits = self._settings.split_turns and kind == "conversations"
        self._as_prompted = project.as_prompted or self._splits
        self._is_scored = project.settings.spec.head == "score"
        self._block_size = block_size
        self._report = report
        self._writer = writer
        self._renderer = PromptedRenderer(template, self._as_prompted, self._is_scored)
        self._renderers: dict[str, PromptedRenderer] = {}
        """Those for rows that have variables of their own, by the JSON of the variables."""
        self._stops_of_rows: dict[str, None] = {}
        self._label_counts: Counter[bool] = Counter()
        self._added_token_lengths = {token_id: len(token) for token, token_id in template.token_ids.items()}
        # Such a tokenizer would escape a special token in a turn, where its backend, used here, would not.
        self._escapes_special_tokens = getattr(tokenizer, "sanitize_control_tokens", False)
        self._special = special_token_pattern(tokenizer, without=project.settings.data.add_tokens)
        self._tools = tool_schemas(project) if kind == "prompts" else []
        if self._tools:  # this refuses a template that cannot serve, and adds the stop token of a call
            tool_format_for(project, tokenizer, template)
        report.fixes |= self._fixes()
        self._warn_of_variables(template.kwargs, template_kwargs.SETTING)

    def render(self, row: Row) -> tuple[list[str], list[Rendering]]:
        """Return the text of each sequence of a row, and each one's rendering, which has its completions."""
        chat: Chat = row.content
        renderer = self._renderer_for(chat)
        if self._tools:
            chat.tools = with_own_tools(chat.tools, self._tools)
        renderings: list[Rendering]
        if self._kind == "prompts":
            renderings = [renderer.prompt(chat.sides[0], chat.tools)]
        elif self._splits:
            renderings = renderer.split(chat.sides[0], chat.tools)
        else:
            renderings = [renderer.whole(side, chat.tools) for side in chat.sides]
        if renderer is not self._renderer:
            self._stops_of_rows |= dict.fromkeys(renderer.template.stops)
        chat.template_kwargs = renderer.template.kwargs

        messages = [message for side in chat.sides for message in side.messages]
        if any(self._special.search(message["content"]) for message in messages):
            if self._escapes_special_tokens:
                raise BadRow(
                    "spells out a special token, which this model's tokenizer does not allow in a turn"
                )
            self._report.count("special", row)
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self._report.count("blank_turn", row)
        for rendering in renderings:
            for _, fault in rendering.faults:
                self._report.count(fault, row)
            if rendering.is_amended:
                message = "its generation prompt differs from a finished turn, so answers follow the prompt"
                self._report.note("data.chat_template", message)
        return [each.text for each in renderings], renderings

    def write(self, row: Row, encodings: list[Any], renderings: list[Rendering]) -> None:
        """Mask and store a row, given a `tokenizers.Encoding` for each text from `render`; or drop it."""
        sequences = [
            self._mask(row, encoding, rendering, is_rejected=index > 0 and self._kind == "pairs")
            for index, (encoding, rendering) in enumerate(zip(encodings, renderings, strict=True))
        ]
        digest = digest_of(*(each.ids for each in sequences))  # before truncation, to count true duplicates
        self._writer.add_row(digest)
        if self._splits:
            for sequence in sequences:
                self._add_example(row, [sequence], digest_of(sequence.ids))
        else:
            self._add_example(row, sequences, digest)

    def finish(self) -> list[int]:
        """Return the ids of the tokens that generation should stop at."""
        if self._label_counts:
            self._report_labels()
        stops = dict.fromkeys(self._template.stops) | self._stops_of_rows
        return [self._template.token_ids[token] for token in stops]

    def _report_labels(self) -> None:
        good, bad = self._label_counts[True], self._label_counts[False]
        message = f"has {good:,} good and {bad:,} bad completions"
        if good and bad:
            self._report.note(self._report.name, message)
        else:
            self._report.note(self._report.name, message, "warning", "Check the labels, or add the others.")

    def _add_example(self, row: Row, sides: list[MaskedTokens], digest: int) -> None:
        if reason_to_drop := self._fit_block(row, sides):
            self._report.count(reason_to_drop, row)
        elif self._kind == "prompts":
            chat: Chat = row.content
            prompt: dict[str, Any] = {
                "reference": chat.reference,
                "messages": chat.sides[0].messages,
                "tools": chat.tools,
            }
            if chat.template_kwargs:
                prompt["template_kwargs"] = chat.template_kwargs
            self._writer.add_example(row, row.line, sides, digest, prompt)
        elif self._kind == "feedback":
            self._label_counts[row.content.is_good] += 1
            self._writer.add_example(row, row.line, sides, digest, {"is_good": row.content.is_good})
        else:
            self._writer.add_example(row, row.line, sides, digest)

    def _renderer_for(self, chat: Chat) -> PromptedRenderer:
        """Return the renderer that has the row's own variables, or raise `BadRow`."""
        if chat.template_kwargs is None or not self._as_prompted:
            return self._renderer
        kwargs = template_kwargs.of_row(chat.template_kwargs)
        key = json.dumps(kwargs, default=str)
        if key not in self._renderers:
            if len(self._renderers) == _MAX_RENDERERS:
                self._renderers.clear()
            self._warn_of_variables(kwargs, self._report.name)
            template = self._template.with_kwargs(kwargs)
            self._renderers[key] = PromptedRenderer(template, self._as_prompted, self._is_scored)
        return self._renderers[key]

    def _warn_of_variables(self, kwargs: template_kwargs.TemplateKwargs, where: str) -> None:
        for name, value in kwargs.items():
            if not self._template.reads(name):
                message = f"{self._template.name} has no variable {name[:40]!r}, so it has no effect"
                self._report.note(where, message, "warning", "Correct the name, or take it out.")
            elif template_kwargs.is_switch_as_text(value) and not self._template.knows_value(value):
                message = f"{name[:40]} is the text {value.strip()!r}, and a template takes any text for true"
                self._report.note(where, message, "warning", "Write true or false, without quotes.")

    def _fixes(self) -> dict[str, str]:
        """Say what cures each warning about the template, for this kind of data."""
        if not self._as_prompted:
            fix = "The run keeps the tokens that it began with. A new run can train on the true prompts."
            return dict.fromkeys(("prompt", "earlier_prompt", "rewritten"), fix)
        other_template = "Set data.chat_template to a template that"
        fixes = {
            "labelled_bad": (
                f"objective: {learning_from('feedback')[0].name} learns from the bad ones too. "
                "If the column does not judge the completions, set data.columns.label: null."
            ),
            "reasoning": f"{other_template} writes it, or make it part of the answer's text.",
            "prompt": f"{other_template} prompts as it writes these turns.",
            "moved_text": "Take that text out of the rows.",
        }
        if self._template.reads("enable_thinking"):
            switch = (
                f"Set enable_thinking in {template_kwargs.SETTING}, or in a row's own: "
                "true for answers with reasoning, and false for those without."
            )
            fixes |= dict.fromkeys(("prompt", "merged"), switch)
            fixes["reasoning"] += f" This one may need enable_thinking: true in {template_kwargs.SETTING}."
        of_several_turns = (*EARLIER_FAULTS, "rewritten")
        if self._kind == "pairs":
            return fixes | dict.fromkeys(of_several_turns, "End each pair at the first turn that differs.")
        if self._kind == "feedback":  # which is never split
            return fixes
        split = "Set data.split_turns: true, which trains each such turn in an example of its own."
        return fixes | dict.fromkeys(of_several_turns, split)

    def _mask(self, row: Row, encoding: Any, rendering: Rendering, is_rejected: bool) -> MaskedTokens:
        """Turn spans of characters into a loss mask over tokens."""
        ids = array("I", encoding.ids)
        mask = bytearray(len(ids))
        offsets_of = encoding.token_to_chars  # from a token's index to its (start, end) in the text
        indices = range(len(ids))
        previous_end = 0
        for span in rendering.spans:
            # Each search finds the first token that starts at or after a character.
            first = bisect_left(indices, (span.start,), previous_end, key=offsets_of)
            while first > previous_end and self._straddles(ids[first - 1], offsets_of(first - 1), span.start):
                first -= 1
                self._report.count("merged", row)
            end = bisect_left(indices, (span.end,), first, key=offsets_of)
            if span.stop and (first == end or ids[end - 1] != self._template.token_ids[span.stop]):
                raise self._template.error(f"ends the answer with {span.stop}, which is not one token here")
            mask[first:end] = b"\1" * (end - first)
            previous_end = end
        if self._settings.train_on_prompt and self._kind == "conversations":
            mask[:] = b"\1" * len(ids)
        if mask:
            mask[0] = 0  # nothing predicts the first token
        tokens = MaskedTokens(ids, mask)
        if rendering.spans and not is_rejected:
            tokens.last_turn = self._last_turn(row.content, rendering, start=first)
        return tokens

    def _last_turn(self, chat: Chat, rendering: Rendering, start: int) -> LastTurn:
        span = rendering.spans[-1]
        messages = chat.sides[0].messages
        reference = messages[span.turn]["content"]
        if chat.reference is not None and span.turn == len(messages) - 1:
            reference = chat.reference
        elif "tool_calls" in messages[span.turn]:  # only the template knows how a model writes them
            written = rendering.text[span.start : span.end].removesuffix(span.stop)
            reference = without_empty_thought(self._special.sub("", written))
        return {"messages": messages[: span.turn], "reference": reference, "start": start}

    def _straddles(self, token_id: int, offsets: tuple[int, int], completion_start: int) -> bool:
        """Tell whether a token that starts in the header also holds the completion's first characters."""
        start, end = offsets
        # An added token may swallow the white space after it. Only its own text counts.
        if token_id in self._added_token_lengths:
            end = min(end, start + self._added_token_lengths[token_id])
        return end > completion_start

    def _fit_block(self, row: Row, sides: list[MaskedTokens]) -> str | None:
        """Truncate the sides to the block size. To drop the row, return a key of `report.WARNINGS`."""
        if self._kind == "prompts":  # never truncated, and must leave room for at least one sampled token
            return "too_long" if len(sides[0].ids) >= self._block_size else None
        if not _all_have_loss(sides):
            return "empty"
        if any(len(side.ids) > self._block_size for side in sides):
            if self._settings.too_long == "drop":
                return "too_long"
            for side in sides:
                side.truncate(self._block_size)
            if not _all_have_loss(sides) or _is_pair_of_equals(sides):
                return "nothing_left"
            self._report.count("truncated", row)
        elif _is_pair_of_equals(sides):
            self._report.count("same_pair", row)
        return None


def _all_have_loss(sides: list[MaskedTokens]) -> bool:
    return all(1 in side.loss_mask for side in sides)


def _is_pair_of_equals(sides: list[MaskedTokens]) -> bool:
    return len(sides) == 2 and sides[0].ids == sides[1].ids
