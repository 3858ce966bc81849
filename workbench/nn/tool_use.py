"""Lets a model call the user's tools: it samples a turn, runs the calls in it, and samples the next.

The tokens only ever grow. A sampled turn keeps its ids, and is decoded just to find its calls, so what is
trained is exactly what was sampled.
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.data import template_kwargs
from workbench.data.dataset import IGNORED
from workbench.data.template import Template
from workbench.data.template_kwargs import TemplateKwargs
from workbench.data.tool_format import ToolFormat, tool_format_for
from workbench.data.tool_schemas import tool_functions, tool_schemas
from workbench.data.turns import Message
from workbench.nn.generation import Completion
from workbench.scoring.user_code import CallFailed, UserCode

MAX_RESULT_CHARACTERS = 100_000
"""A longer result is not tokenized. The model is told of its length instead."""
MAX_SHOWN_CHARACTERS = 1000
UNKNOWN_TOOL = "unknown"
"""The name on the answer to a call that is malformed, or that names no tool."""


@dataclass
class Transcript:
    """What came between a prompt and the model's last turn: its calls, and their results."""

    tokens: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    """For each token: itself if it was sampled, and `IGNORED` if it belongs to a result."""
    turns: list[Message] = field(default_factory=list)
    failures: list[bool] = field(default_factory=list)
    """For each call that was answered, whether the answer was an error."""
    is_out_of_turns: bool = False
    """Whether the model still called a tool in the last turn that it was allowed."""

    def messages(self, answer: str) -> list[Message]:
        """Return the whole completion as turns, given the text of its last. A call that is cut has none."""
        if self.turns and self.turns[-1]["role"] == "assistant":
            return self.turns
        return [*self.turns, {"role": "assistant", "content": answer}]

    def shown(self) -> dict[str, Any]:
        """Return what a sample in samples.jsonl holds of it."""
        turns = [turn | {"content": turn["content"][:MAX_SHOWN_CHARACTERS]} for turn in self.turns]
        return ({"turns": turns} if turns else {}) | ({"limit": "turns"} if self.is_out_of_turns else {})


class ToolUse:
    """The tools of a project, for one model. They run in a child process."""

    def __init__(
        self,
        project: Project,
        tokenizer: Any,
        on_any_rank: Callable[[bool], bool] = bool,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_any_rank` is told whether this rank has another turn to sample, and says whether to sample.

        `progress` is told of each call.
        """
        assert project.settings.tool_use
        self._settings = project.settings.tool_use
        self._functions = tool_functions(project)
        self.schemas = tool_schemas(project)
        self._code = UserCode(project)
        self._tokenizer = tokenizer
        self._on_any_rank, self._progress = on_any_rank, progress
        self._template = Template(tokenizer, "the chat template", kwargs=template_kwargs.of_project(project))
        self._formats = {"{}": tool_format_for(project, tokenizer, self._template)}
        self._reported: set[str] = set()

    def import_files(self) -> None:
        """Start the process now, so that a file which cannot be imported is named before any work is done."""
        for function in self._functions.values():
            self._code.parameters(function)

    def _format(self, kwargs: TemplateKwargs) -> ToolFormat:
        """Return the format under a row's template variables, which may change how a turn opens."""
        key = json.dumps(kwargs, default=str)
        if key not in self._formats:
            self._formats[key] = ToolFormat(self._tokenizer, self._template.with_kwargs(kwargs))
        return self._formats[key]

    def sample(
        self,
        completions: Sequence[Completion],
        sample_turn: Callable[[list[Completion]], None],
        kwargs: Sequence[TemplateKwargs | None],
    ) -> list[Transcript]:
        """Sample until every completion has ended, and return what came before each one's last turn.

        Each completion is left as its last turn, with all that came earlier in its prompt. One that reaches
        a limit with a call is left empty and not `stopped`. `kwargs` holds each prompt's template variables.
        """
        transcripts = [Transcript() for _ in completions]
        active = list(range(len(completions)))
        for turn in range(1, self._settings.max_turns + 1):
            if not self._on_any_rank(bool(active)):
                break
            sample_turn([completions[index] for index in active])
            is_last = turn == self._settings.max_turns
            finished, active = [index for index in active if completions[index].stopped], []
            for index in finished:
                if self._answer(
                    completions[index], transcripts[index], self._format(kwargs[index] or {}), is_last
                ):
                    active.append(index)
        return transcripts

    def _answer(
        self, completion: Completion, transcript: Transcript, tool_format: ToolFormat, is_last: bool
    ) -> bool:
        """Run the calls of a finished turn, if it has any. Return whether the model gets another turn."""
        sampled, problem = completion.tokens, None
        try:
            turn = tool_format.parse(completion.prompt.tolist(), sampled, self.schemas)
            if "tool_calls" not in turn:
                return False
        except ValueError as error:
            turn = {"role": "assistant", "content": self._tokenizer.decode(sampled[:-1])}
            problem = f"the call cannot be read: {error!s:.200}"

        room = completion.max_tokens - len(sampled)
        results, context = [], []
        if room and not is_last:
            answers = [(UNKNOWN_TOOL, problem, True)] if problem else []
            for call in turn.get("tool_calls", []):
                self._progress()
                answers.append(self._call(**call["function"]))
            for name, text, has_failed in answers:
                results.append(
                    {"role": "tool", "name": name, "content": f"Error: {text}" if has_failed else text}
                )
                transcript.failures.append(has_failed)
            context = tool_format.result_tokens(results)
        goes_on = bool(results) and len(context) < room
        if not goes_on:  # no token with a loss would follow the results
            results, context = [], []

        transcript.is_out_of_turns = is_last
        transcript.turns += [turn, *results]
        transcript.tokens += sampled + context
        transcript.labels += sampled + [IGNORED] * len(context)
        completion.prompt = np.concatenate([completion.prompt, sampled + context])
        completion.max_tokens = room - len(context)
        completion.tokens, completion.stopped = [], False
        return goes_on

    def _call(self, name: str, arguments: dict[str, Any]) -> tuple[str, str, bool]:
        """Return the name to answer under, the tool's result or what went wrong, and whether it failed."""
        if name not in self._functions:
            return (
                UNKNOWN_TOOL,
                f"there is no tool {name!r:.60}. The tools are {', '.join(self._functions)}.",
                True,
            )
        try:
            text = self._code.call(
                self._functions[name], arguments, self._settings.tool_timeout, as_text=True
            )
        except CallFailed as failure:
            if name not in self._reported:  # the fault may be the tool's, and not the model's
                self._reported.add(name)
                called = f"{self._functions[name]}, called with {arguments!r:.200},"
                print(f"note: {called} {failure.problem}. The model is told so.", file=sys.stderr)
            return name, f"{name} {failure.problem}", True
        if len(text) > MAX_RESULT_CHARACTERS:
            return name, f"{name} returned {len(text):,} characters, which is too many", True
        return name, text, False

    def close(self) -> None:
        """End the tools' process."""
        self._code.close()


def tool_use_of(project: Project, *arguments: Any) -> ToolUse | None:
    """Make a `ToolUse`, if the project has tools."""
    return ToolUse(project, *arguments) if project.settings.tool_use else None


def sample_turns(
    tools: ToolUse | None,
    completions: list[Completion],
    sample_turn: Callable[[list[Completion]], None],
    kwargs: Sequence[TemplateKwargs | None],
) -> list[Transcript]:
    """Fill in the completions as `ToolUse.sample` does. Without tools, each has one turn."""
    if tools:
        return tools.sample(completions, sample_turn, kwargs)
    sample_turn(completions)
    return [Transcript() for _ in completions]
