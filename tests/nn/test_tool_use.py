"""The turns between a model and real tools. The model's turns are scripted."""

import json
import runpy
from contextlib import closing

import numpy as np
import pytest
from transformers.utils import get_json_schema

from tests.projects import project_at, write_project
from workbench.data.dataset import IGNORED
from workbench.data.prepare import prepare
from workbench.data.tokenizer import load_tokenizer
from workbench.data.tool_schemas import tool_schemas
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.nn.generation import Completion
from workbench.nn.tool_use import ToolUse

END, ASSISTANT, TOOL = 256, 259, 260
TOOLS = '''
import asyncio, pathlib, sys, typing
from typing import Literal, Optional

pathlib.Path(__file__).with_name("imported").touch()

async def add(a: int, b: "int | None" = 1) -> int:
    """Add.

    Args:
        a: One.
        b: Another.

    Returns:
        The sum.
    """
    await asyncio.sleep(0)
    return a + b

def act(how: Literal["hang", "exit", "flood", "spell"], *, at: Optional[typing.List[float]] = None) -> object:
    """Misbehave.

    Args:
        how: In which way.
        at: Unused.
    """
    while how == "hang":
        pass
    return sys.exit(3) if how == "exit" else {"flood": "x" * 200_000, "spell": "<|end|>!"}[how]

def unnamed():
    """It is in the file, but not in the settings."""
    return "called"
'''
SETTINGS = {
    "objective": "grpo",
    "grpo": {
        "rewards": ["exact"],
        "tools": ["tools.py:add", "tools.py:act"],
        "tool_timeout": 1,
        "max_turns": 3,
    },
    "data.eval_fraction": 0,
}


def write_tools(root, source=TOOLS, rows=({"prompt": "Hi", "reference": "3"},), **changes):
    write_project(root, list(rows))
    (root / "tools.py").write_text(source)
    return project_at(root, SETTINGS | changes)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    project = write_tools(tmp_path_factory.mktemp("tools"))
    with closing(ToolUse(project, load_tokenizer(project, locate_model(project)))) as tools:
        yield tools


def call(name, **arguments):
    return json.dumps([{"name": name, "arguments": arguments}]).encode()


def play(tools, *turns, max_tokens=999):
    """Have the model write these turns. Return its completion, the transcript, and what it read."""
    completion, left, prompts = Completion(np.array([ASSISTANT]), max_tokens), list(turns), []

    def sample(completions):
        for each in completions:
            prompts.append(each.prompt.tolist())
            each.tokens = [*left.pop(0), END][: each.max_tokens]
            each.stopped = each.tokens[-1] == END

    (transcript,) = tools.sample([completion], sample, [None])
    return completion, transcript, prompts


def test_sampled_ids_are_kept_and_results_have_no_loss(tools):
    first = b"\xff\xc3" + call("add", a="2")  # bytes that no text gives back
    completion, transcript, prompts = play(tools, first, b"3")
    result = [TOOL, *b"3", END, ASSISTANT]
    assert transcript.tokens == [*first, END, *result]
    assert transcript.labels == [*first, END, *[IGNORED] * len(result)]
    assert prompts == [[ASSISTANT], [ASSISTANT, *transcript.tokens]]
    assert (completion.tokens, completion.stopped, transcript.failures) == ([*b"3", END], True, [False])
    assert [turn["role"] for turn in transcript.turns] == ["assistant", "tool"]


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (b'[{"name": "add", "arguments": {', "the call cannot be read: Expecting"),
        (call("unnamed"), "there is no tool 'unnamed'. The tools are add, act."),
        (call("tools.py:unnamed"), "there is no tool"),
        (call("add", c=1), "add raised TypeError"),
        (call("act", how="hang"), "act did not return within 1 s"),
        (call("act", how="exit"), "act raised SystemExit(3)"),
        (call("act", how="flood"), "act returned 200,000 characters"),
    ],
)
def test_a_failure_is_a_message_to_the_model_and_the_next_call_works(tools, turn, told):
    completion, transcript, prompts = play(tools, turn, call("add", a=1, b=2), b"3")
    assert f"Error: {told}".encode() in bytes(token for token in prompts[1] if token < END)
    assert (transcript.turns[-1]["content"], transcript.failures, completion.stopped) == (
        "3",
        [True, False],
        True,
    )


def test_a_result_cannot_end_its_own_turn(tools):
    _, transcript, _ = play(tools, call("act", how="spell"), b"")
    assert transcript.tokens[-12:] == [TOOL, *b"< |end|>!", END, ASSISTANT]


def test_the_last_turns_call_is_not_run_and_is_no_answer(tools):
    completion, transcript, prompts = play(tools, *[call("add", a=1)] * 3)
    assert (len(prompts), len(transcript.failures), transcript.labels[-1]) == (3, 2, END)
    assert (completion.tokens, completion.stopped, transcript.is_out_of_turns) == ([], False, True)


def test_turns_and_results_together_keep_to_the_token_limit(tools):
    turn = call("add", a=1)
    for limit in range(len(turn) - 1, len(turn) + 10):
        completion, transcript, _ = play(tools, turn, b"two", max_tokens=limit)
        labels = transcript.labels + completion.tokens
        assert len(labels) <= limit and labels[-1] != IGNORED
        assert completion.stopped == (limit == len(turn) + 9)


def test_prompts_offer_what_transformers_makes_of_the_functions_and_reading_them_runs_nothing(tmp_path):
    own = {"type": "function", "function": {"name": "add", "description": "The row's own words."}}
    rows = [{"prompt": "a", "reference": "3"}, {"prompt": "b", "reference": "3", "tools": [own]}]
    project = write_tools(tmp_path, rows=rows, **{"data.block_size": 1024})
    plain, described = prepare(project, locate_model(project)).train
    assert not (tmp_path / "imported").exists()
    functions = runpy.run_path(str(tmp_path / "tools.py"))
    add, act = (get_json_schema(functions[name]) for name in ("add", "act"))
    assert (plain.tools, described.tools) == ([add, act], [own, act])

    (tmp_path / "tools.py").write_text(TOOLS.replace("Misbehave.", "Behave."))
    ids = prepare(project, locate_model(project)).train[0].input_ids
    assert b"Behave." in bytes(token for token in ids.tolist() if token < END)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("add = 3", "tools.py defines no function add"),
        ("\ndef add(:", "tools.py:2"),
        ("def add(): pass", "no docstring"),
        ("def add(a: int):\n 'Add.'", "no description for the argument 'a'"),
        ("def add(a):\n 'Add.'", "`a` of add has no type hint"),
        ("def add(a: print('run')):\n 'Add.'", "the type of `a` of add cannot be described"),
        ("def add(**more: int):\n 'Add.'", "takes `more` in a way"),
    ],
)
def test_a_function_that_cannot_be_described_is_refused(tmp_path, source, said):
    with pytest.raises(WorkbenchError) as raised:
        tool_schemas(write_tools(tmp_path, source, **{"grpo.tools": ["tools.py:add"]}))
    assert said in str(raised.value) and raised.value.fix


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"data.chat_template": "raw"}, "would drop the tool calls"),
        ({"grpo.tools": ["a.py:add", "b.py:add"]}, "name add twice"),
        ({"objective": "ppo", "ppo": {"tools": ["tools.py:add"]}}, "ppo.tools"),
    ],
)
def test_settings_under_which_tools_cannot_work_are_refused(tmp_path, changes, said):
    with pytest.raises(WorkbenchError, match=said):
        project = write_tools(tmp_path, **changes)
        prepare(project, locate_model(project))
