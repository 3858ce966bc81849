"""Makes each completion follow the text that the model is prompted with, or says that it does not.

A template writes a turn in three ways: as a generation prompt, as the last turn, and as an earlier one. They
can differ, mostly in their thought blocks. The last completion of a text is put after its true prompt. An
earlier one cannot be, since it is part of the later prompts; it needs an example of its own.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from workbench.data.rows import BadRow
from workbench.data.shapes import ChatSide
from workbench.data.spans import CompletionSpan, SpanFinder
from workbench.data.template import Template
from workbench.data.thoughts import completion_after, reasoning_in, start_of_cut_tag
from workbench.data.turns import Message

Tools = list[dict[str, Any]] | None

EARLIER_FAULTS = frozenset({"earlier_prompt", "earlier_reasoning"})
"""The faults that a completion has only because later turns follow it."""
_MAX_REMEMBERED = 4096


class Rendering(NamedTuple):
    """The text of one sequence, with its completions."""

    text: str
    spans: list[CompletionSpan]
    faults: list[tuple[int, str]]
    """The index of a trained turn, with a key of `report.WARNINGS`."""
    is_amended: bool = False
    """Whether the last completion was moved to follow its generation prompt."""


class PromptedRenderer:
    """Renders conversations with one template, and compares each completion's context with its prompt."""

    def __init__(self, template: Template, as_prompted: bool, is_scored: bool) -> None:
        """`as_prompted` is the project's. `is_scored` is for a reward model, which is never prompted."""
        self.template = template
        self._finder = SpanFinder(template, as_prompted, is_scored)
        self._amends = as_prompted
        self._is_scored = is_scored
        self._situations = lru_cache(256)(_situations)
        # Rendering every prompt of every row would take time that grows with the square of its turns.
        self._agreeing: set[Hashable] = set()
        self._faults_when_last: dict[Hashable, set[str]] = {}

    def prompt(self, side: ChatSide, tools: Tools) -> Rendering:
        """Render turns that a completion is to be sampled for."""
        text, _ = self._finder.render(side, tools, add_generation_prompt=not side.is_open)
        if side.is_open:
            text = self.template.render(side.messages, tools, continue_final_message=True)
        is_lost = any(reasoning not in text for reasoning in reasoning_in(side.messages[-1]))
        return Rendering(text, [], [(len(side.messages) - 1, "reasoning")] if is_lost else [])

    def whole(self, side: ChatSide, tools: Tools) -> Rendering:
        """Render a conversation as one sequence."""
        return self._render(side, tools, self._prompts(side.messages, tools))

    def split(self, side: ChatSide, tools: Tools) -> list[Rendering]:
        """Render a conversation as the fewest sequences in which later turns spoil no completion."""
        prompt_before = self._prompts(side.messages, tools)
        whole = self._render(side, tools, prompt_before)
        if not whole.faults:
            return [whole]
        renderings = []
        left = side.trained_turns
        while left:
            last = left[-1]
            messages = side.messages[: last + 1]
            rendering = self._render(ChatSide(messages, left), tools, prompt_before)
            if (last, "rewritten") in rendering.faults:
                rendering = self._render(ChatSide(messages, [last]), tools, prompt_before)
            spoilt = {turn for turn, fault in rendering.faults if fault in EARLIER_FAULTS}
            kept = {span.turn: span for span in rendering.spans if span.turn not in spoilt}
            faults = [(turn, fault) for turn, fault in rendering.faults if turn in kept]
            renderings.append(rendering._replace(spans=list(kept.values()), faults=faults))
            left = [turn for turn in left if turn not in kept]
        return renderings[::-1]

    def _prompts(self, messages: list[Message], tools: Tools) -> Callable[[int], str | None]:
        """Return a function from a turn's index to its prompt, or to None if the template gives none."""
        prompts: dict[int, str | None] = {}

        def prompt_before(turn: int) -> str | None:
            if turn not in prompts:
                try:
                    prompts[turn] = self.template.render(messages[:turn], tools, add_generation_prompt=True)
                except BadRow:
                    prompts[turn] = None
            return prompts[turn]

        return prompt_before

    def _render(self, side: ChatSide, tools: Tools, prompt_before: Callable[[int], str | None]) -> Rendering:
        messages = side.messages
        text, spans = self._finder.render(side, tools, add_generation_prompt=False)
        situations = self._situations(tuple(map(self._shape, messages)), bool(tools))
        faults = []
        is_amended = False
        for position, span in enumerate(spans):
            turn = span.turn
            is_last = turn + 1 == len(messages)
            found = []
            # A conversation that the assistant opens has no prompt to compare with.
            if turn and not self._is_scored and situations[turn] not in self._agreeing:
                prompt = prompt_before(turn)
                if prompt is None:
                    found.append("prompt")
                elif len(prompt) == span.start and text.startswith(prompt):
                    self._remember_agreement(situations[turn])
                elif self._amends and _only_start_is_off(text, span, prompt):
                    span = spans[position] = span._replace(start=len(prompt))
                elif is_last and position and not prompt.startswith(text[: spans[position - 1].end]):
                    faults.append((turn, "rewritten"))  # its prompt would not hold the earlier completions
                elif is_last and (amended := self._after_prompt(text, span, prompt, messages[turn])):
                    text, span = amended
                    spans[position] = span
                    is_amended = True
                else:
                    found.append("prompt")
                    if self._amends:
                        spans[position] = span._replace(start=start_of_cut_tag(text, span.start))
            for reasoning in reasoning_in(messages[turn]):
                if text.find(reasoning, span.start, span.end) < 0:
                    found.append("reasoning")
            if span.text_is == "dropped":  # gpt-oss takes the text beside a tool call for reasoning
                found.append("reasoning")
            elif span.text_is == "moved":
                faults.append((turn, "moved_text"))
            if found and not is_last:
                lasting = self._when_last(messages[: turn + 1], tools, prompt_before, situations[turn])
                found = [fault if fault in lasting else f"earlier_{fault}" for fault in found]
            faults += [(turn, fault) for fault in found]
        return Rendering(text, spans, faults, is_amended)

    def _shape(self, message: Message) -> Hashable:
        """Return all that a template is likely to branch on in a turn."""
        content = message["content"]
        sought = self.template.sought.findall(content)
        edges = (content[0].isspace(), content[-1].isspace()) if content else None
        if len(message) == 2 and not sought:
            return message["role"], edges
        keys = frozenset((key, bool(value)) for key, value in message.items())
        return message["role"], edges, keys, frozenset(sought)

    def _remember_agreement(self, situation: Hashable) -> None:
        if len(self._agreeing) < _MAX_REMEMBERED:
            self._agreeing.add(situation)

    def _when_last(
        self,
        messages: list[Message],
        tools: Tools,
        prompt_before: Callable[[int], str | None],
        situation: Hashable,
    ) -> set[str]:
        """Return the faults that the last of these turns has even though nothing follows it."""
        if situation in self._faults_when_last:
            return self._faults_when_last[situation]
        try:
            rendering = self._render(ChatSide(messages, [len(messages) - 1]), tools, prompt_before)
            faults = {fault for _, fault in rendering.faults}
        except BadRow:
            faults = {"prompt", "reasoning"}
        if len(self._faults_when_last) < _MAX_REMEMBERED:
            self._faults_when_last[situation] = faults
        return faults

    def _after_prompt(
        self, text: str, span: CompletionSpan, prompt: str, message: Message
    ) -> tuple[str, CompletionSpan] | None:
        """Return the text with its last completion put after `prompt`, and that span. None: it cannot be."""
        if not (self._amends and self.template.has_generation_prompt()):
            return None
        start = start_of_cut_tag(text, span.start)
        completion = completion_after(prompt, text[start : span.end], message)
        if completion is None:
            return None
        amended = span._replace(start=len(prompt), end=len(prompt) + len(completion))
        return prompt + completion + text[span.end :], amended


def _only_start_is_off(text: str, span: CompletionSpan, prompt: str) -> bool:
    """Tell whether the text begins with the prompt, which ends in the span or just before its white space."""
    if not text.startswith(prompt):
        return False
    return span.start < len(prompt) < span.end or text[len(prompt) : span.start].isspace()


def _situations(shapes: tuple[Hashable, ...], has_tools: bool) -> list[Hashable]:
    """For each turn, return a key that is shared by the turns which a template treats in the same way.

    It holds the shapes of the turn and its neighbours, and which shapes occur before and after it.
    """
    nothing: frozenset[Hashable] = frozenset()
    before = list(accumulate(shapes, lambda seen, shape: seen | {shape}, initial=nothing))
    after = list(accumulate(reversed(shapes), lambda seen, shape: seen | {shape}, initial=nothing))[::-1]
    return [
        (has_tools, min(turn, 4), shapes[max(0, turn - 1) : turn + 2], before[turn], after[turn + 1])
        for turn in range(len(shapes))
    ]
