"""Tool calls are read, and their results written, as published chat templates have them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.projects import assistant, user
from tests.data.trl_templates import CALLS, RESULT, TOOLS, tokenizer_for
from workbench.data.rows import BadRow
from workbench.data.template import Template
from workbench.data.tokenizer import built_in_template
from workbench.data.tool_format import ToolFormat
from workbench.models import tiny

PUBLISHED = [
    "qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_coder", "nemotron_3_nano", "llama3_1",
    "gemma4", "glm4moe", "glm5_1", "mistral_medium_3_5",
]  # fmt: skip
OWN = {"plain": built_in_template("plain"), "tiny": tiny.CHAT_TEMPLATE}


class Model:
    def __init__(self, name):
        self.tokenizer = tokenizer_for("qwen3" if name in OWN else name)
        if name in OWN:
            self.tokenizer.add_special_tokens({"extra_special_tokens": tiny.SPECIAL_TOKENS})
            self.tokenizer.chat_template = OWN[name]
        self.template = Template(self.tokenizer, name)
        self.format = ToolFormat(self.tokenizer, self.template)
        self.prompt = self.render([], add_generation_prompt=True)

    def render(self, turns, **options):
        return self.tokenizer.apply_chat_template([user("Hi"), *turns], TOOLS, tokenize=False, **options)

    def parse(self, text):
        return self.format.parse(self.tokenizer.encode(self.prompt), self.tokenizer.encode(text), TOOLS)


@pytest.fixture(scope="module")
def qwen():
    return Model("qwen2_5")


@pytest.mark.parametrize("name", [*PUBLISHED, *OWN])
def test_a_turn_and_the_results_after_it_are_the_templates_own_conversation(name):
    model = Model(name)
    bergen = {
        "id": "jklmnopqr",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": "7"}},
    }
    calls = CALLS if name == "llama3_1" else [*CALLS, bergen]
    results = [RESULT | {"tool_call_id": call["id"], "content": f"R{n}"} for n, call in enumerate(calls)]
    turn = assistant("") | {"tool_calls": calls}
    if model.prompt.rstrip().endswith("<think>"):
        turn["reasoning_content"] = "Why."
    whole = model.render([turn, *results], add_generation_prompt=True)

    after = model.tokenizer.decode(model.format.result_tokens(results))
    assert whole.startswith(model.prompt) and whole.endswith(after) and "R0" in after
    written = whole.removeprefix(model.prompt).removesuffix(after)
    assert written.endswith(tuple(model.template.stops))
    assert [call["function"] for call in model.parse(written)["tool_calls"]] == [c["function"] for c in calls]
    assert "tool_calls" not in model.parse(f"Call: me [soon] {{}}{model.template.stops[0]}")


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gemma3", "would drop the tool calls"),
        ("deepseekv3", "would not tell"),
        ("muse_spark", "cannot parse"),
    ],
)
def test_a_template_that_cannot_carry_tools_is_refused(name, problem):
    with pytest.raises(BadRow, match=problem):
        Model(name)


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("glm4moe", "<tool_call>f\n<arg_key>n</arg_key><arg_value>7</arg_value></tool_call><|observation|>"),
        ("llama3_1", '{"name": "f", "parameters": {"n": "7"}}<|eot_id|>'),
    ],
)
def test_arguments_get_the_types_that_the_tool_declares(name, turn):
    model = Model(name)
    tool = {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}
    (call,) = model.format.parse([], model.tokenizer.encode(turn), [tool])["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": {"n": 7}}


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = tokenizer_for("lfm2_2_5")
    calls = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls}}
    turn = tokenizer.encode("<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|><|im_end|>")
    parsed = ToolFormat(tokenizer, Template(tokenizer, "it")).parse([], turn, TOOLS)
    assert parsed["tool_calls"][0]["function"] == CALLS[0]["function"]


@pytest.mark.parametrize(
    "call",
    [
        "",
        '{"name": "weather", "arguments": {"city": "Oslo"}',
        '{"arguments": {}}',
        '{"name": 3}',
        '"weather"',
        '{"name": "weather", "arguments": [1]}',
        '{"name": "weather", "arguments": {"city": "\\ud800"}}',
        pytest.param('{"name": "weather", "arguments": {"city": ' + "[" * 300 + "]" * 300 + "}}", id="deep"),
    ],
)
def test_a_malformed_call_raises_value_error(qwen, call):
    with pytest.raises(ValueError, match=r"\w"):
        qwen.parse(f"<tool_call>\n{call}\n</tool_call><|im_end|>")


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<|im_end|>",
    "<|im_",
    "end|>",
    "{",
    "}",
    '"name"',
    '"arguments"',
    ":",
]
PIECES += [",", "[", "]", "1", "null", "\n", "字", "ProbeArgument"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_turn_is_a_message_or_malformed_and_any_result_stays_text(qwen, text):
    try:
        assert qwen.parse(f"<tool_call>{text}<|im_end|>")["role"] == "assistant"
    except ValueError as error:
        assert str(error)

    def control_tokens(content):
        tokens = qwen.format.result_tokens([RESULT | {"content": content}])
        return [token for token in tokens if token in qwen.tokenizer.added_tokens_decoder]

    assert control_tokens(text + "\ud800") == control_tokens("plain")
