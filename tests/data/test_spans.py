"""Loss masks against those that transformers makes from generation markers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.data.model_folders import (
    STOPS,
    STYLES,
    marked_template,
    reference_tokenizer,
    unmarked_template,
    write_model,
)
from tests.data.projects import assistant, findings_of, prepared, refusal, system, trained, user

PIECES = [
    "hi",
    "the",
    " ",
    "\n",
    "\n\n",
    "12",
    "答",
    "🙂",
    "assistant\n",
    "{{ x }}",
    "<|im_end|>",
    "[/INST]",
    "<|im_start|>assistant\n",
    "<end_of_turn>",
    "</s>",
]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).filter(str.strip)
CHAT = st.tuples(st.lists(TEXT, max_size=1), st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3)).map(
    lambda parts: [*map(system, parts[0]), *(turn for q, a in parts[1] for turn in (user(q), assistant(a)))]
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def call(arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def tool_chat(*calls, content=""):
    result = {"role": "tool", "content": "rain\n", "tool_call_id": "abcdefghi"}
    return [user("Oslo?"), assistant(content) | {"tool_calls": list(calls)}, result, assistant("Wet.")]


def assert_as_reference(example, tokenizer, style, messages, tools=None):
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(messages, tools, return_dict=False)
    # Trimmed offsets would hide white space from transformers' own mask.
    tokenizer.backend_tokenizer.post_processor, kept = None, tokenizer.backend_tokenizer.post_processor
    marked = tokenizer.apply_chat_template(
        messages, tools, chat_template=marked_template(style), return_assistant_tokens_mask=True
    )
    tokenizer.backend_tokenizer.post_processor = kept
    pairs = zip(marked["input_ids"], marked["assistant_masks"], strict=True)
    assert example.labels.tolist() == [token if is_trained else -100 for token, is_trained in pairs]


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=8)
@given(chats=st.lists(CHAT, min_size=10, max_size=20))
def test_any_conversation_has_the_reference_ids_and_mask(tmp_path_factory, styles, style, chats):
    model, tokenizer = styles[style]
    dataset = prepared(tmp_path_factory.mktemp("p"), [{"messages": chat} for chat in chats], model=model)
    for example, chat in zip(dataset.train, chats, strict=True):
        assert_as_reference(example, tokenizer, style, chat)
    assert dataset.stop_token_ids == [tokenizer.convert_tokens_to_ids(STOPS[style])]


@pytest.mark.parametrize("style", ["llama3", "mistral", "qwen3"])
def test_tool_calls_are_trained_and_their_results_are_not(tmp_path, styles, style):
    model, tokenizer = styles[style]
    arguments = {"city": "Oslo <|im_end|> </s> <|eom_id|>", "days": 1.5}
    dataset = prepared(
        tmp_path, [{"messages": tool_chat(call(json.dumps(arguments))), "tools": TOOLS}], model=model
    )
    assert_as_reference(dataset.train[0], tokenizer, style, tool_chat(call(arguments)), TOOLS)
    assert (tokenizer.convert_tokens_to_ids("<|eom_id|>") in dataset.stop_token_ids) == (style == "llama3")


@pytest.mark.parametrize(
    ("style", "row", "message"),
    [
        ("chatml", {"messages": tool_chat(call({}))}, "would drop the tool calls"),
        ("chatml", {"messages": [user("a"), assistant("b")], "tools": TOOLS}, "would drop the tools"),
        ("llama3", {"messages": tool_chat(call({}), call({}))}, "would drop a tool call of turn 2"),
        ("llama3", {"messages": tool_chat(call({}), content="Wait.")}, "would drop the text of turn 2"),
        ("mistral", {"messages": [user("a"), system("s"), assistant("b")]}, "the text of turn 2 (system)"),
        ("gemma", {"messages": [user("a"), user("b"), assistant("c")]}, "Turns must alternate"),
    ],
)
def test_what_a_template_would_lose_stops_the_run(tmp_path, styles, style, row, message):
    error = refusal(prepared, tmp_path, [row], model=styles[style][0])
    assert "rows.jsonl:1" in error and message in error and "data.chat_template" in error


def test_reasoning_that_a_template_strips_from_earlier_turns(tmp_path, styles):
    model, tokenizer = styles["qwen3"]
    chat = [
        user("a"),
        assistant("<think>one</think>\n\nb"),
        user("c"),
        assistant("d") | {"reasoning_content": "two"},
    ]
    dataset = prepared(tmp_path, [{"messages": chat}], model=model)
    assert trained(dataset.train[0], tokenizer) == ["b<|im_end|>", "<think>\ntwo\n</think>\n\nd<|im_end|>"]
    (warning,) = [finding for finding in dataset.findings if finding.level == "warning"]
    assert warning.code == "earlier_reasoning" and "data.split_turns: true" in warning.fix


@pytest.mark.parametrize("answer", [assistant("b") | {"thinking": "why"}, assistant("<think>why</think>b")])
def test_reasoning_lost_from_the_last_turn_is_reported(tmp_path, answer):
    template = unmarked_template("chatml").replace("m.content", 'm.content.split("</think>")[-1]')
    dataset = prepared(
        tmp_path, [{"messages": [user("a"), answer]}], model=write_model(tmp_path / "m", template)
    )
    assert "reasoning that the chat template leaves out" in findings_of(dataset)


def each(turn, ending=""):
    return "{% for m in messages %}{{ " + turn + " }}{% endfor %}" + ending


PROMPTING = "{% if add_generation_prompt %}assistant: {% endif %}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
TWO_TURNS = [{"messages": [user("q1"), assistant("A1"), user("q2"), assistant("A2")]}]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each("m.role + ':\\n' + m.content + eos_token"), ["A1</s>", "A2</s>"]),
        (each("m.content + ('\\n' if m.role == 'user' else eos_token)"), ["A1</s>", "A2</s>"]),
        (each("m.role + ':\\n' + m.content + '<|im_end|>'", "</s>"), ["A1<|im_end|>", "A2<|im_end|>"]),
        (each("m.role + ':\\n' + m.content + '[/INST]</s>'"), ["A1[/INST]</s>", "A2[/INST]</s>"]),
        (
            each("'<s>' + m.role + '\\n' + m.content + ('</s>' if loop.last else '<|im_end|>')"),
            ["A1<|im_end|>", "A2</s>"],
        ),
        (
            each(
                "m.role + ':' + m.content + eos_token",
                "{% if add_generation_prompt %}assistant:<think>{% endif %}",
            ),
            ["A1</s>", "</think>A2</s>"],
        ),
    ],
    ids=[
        "no generation prompt",
        "no header",
        "EOS at the very end",
        "two closers",
        "another last stop",
        "longer prompt",
    ],
)
def test_unusual_templates(tmp_path, template, expected):
    model = write_model(tmp_path / "m", template)
    assert (
        trained(prepared(tmp_path, TWO_TURNS, model=model).train[0], reference_tokenizer(model)) == expected
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (each("m.role + ': ' + m.content + '\\n'", PROMPTING), "never learn to stop"),
        (each("m.role + ': ' + m.content + '<|endoftext|>'", PROMPTING), "never learn to stop"),
        (each("m.role + ': ' + m.content + '\\n'", "</s>"), "no end-of-turn token after turn 2"),
        (each("m.role + '</s>'"), "leaves the answer out"),
        (each("m.content | length ~ ':' + m.content + '</s>'"), "cannot be found"),
        ("\n{% for m in messages %}", "fails on its line 2"),
        ("{{ cycler.__init__.__globals__.os.system('touch ran') }}", "unsafe"),
        (ENDLESS, "limit of 100,000 steps"),
        (
            each("m.content + '</s>'", f"{{% if add_generation_prompt %}}{ENDLESS}{{% endif %}}"),
            "100,000 steps",
        ),
        ("{{ 9 ** (9 ** 99) }}", "beyond the limit"),
    ],
)
def test_a_template_that_allows_no_right_mask_is_named(tmp_path, template, message):
    (tmp_path / "own.jinja").write_text(template)
    error = refusal(
        prepared, tmp_path, TWO_TURNS, model=write_model(tmp_path / "m"), chat_template="own.jinja"
    )
    assert message in error and "own.jinja" in error


def test_a_header_that_swallows_white_space_is_not_trained(tmp_path):
    template = each(
        "'<|' + m.role + '|>\\n' + m.content + '</s>'", "{{ '<|assistant|>\\n' * add_generation_prompt }}"
    )
    model = write_model(
        tmp_path / "m", template, extra=[AddedToken("<|assistant|>", rstrip=True, special=True)]
    )
    example = prepared(tmp_path, [{"prompt": "q", "completion": "  hi"}], model=model).train[0]
    assert trained(example, reference_tokenizer(model)) == ["hi</s>"]


def test_a_template_that_wants_arguments_as_text_gets_them(tmp_path):
    function = "m.tool_calls[0].function"
    calls = f"({function}.name + {function}.arguments if m.tool_calls else '')"
    turn = f"m.role + ':' + m.content + {calls} + '</s>'"
    model = write_model(tmp_path / "m", each(turn))
    example = prepared(tmp_path, [{"messages": tool_chat(call('{"x": 1}'))}], model=model).train[0]
    assert trained(example, reference_tokenizer(model)) == ['weather{"x": 1}</s>', "Wet.</s>"]


def test_a_long_conversation_and_one_that_the_assistant_opens(tmp_path, styles):
    model, tokenizer = styles["chatml"]
    chats = [
        [user("hi"), assistant("12")] * 40,
        [assistant("hi"), assistant("there"), user("a"), assistant("b"), user("c")],
    ]
    dataset = prepared(tmp_path, [{"messages": chat} for chat in chats], model=model)
    for example, chat in zip(dataset.train, chats, strict=True):
        assert_as_reference(example, tokenizer, "chatml", chat)


def test_a_completion_that_merges_with_its_header_is_learnt_and_reported(tmp_path, styles):
    model, tokenizer = styles["chatml"]
    rows = [{"prompt": "q", "completion": answer} for answer in ("hi", "\nhi")]
    dataset = prepared(tmp_path, rows, model=model)
    assert trained(dataset.train[1], tokenizer) == ["\n\nhi<|im_end|>"]
    assert "1 of 2 rows was found to have an answer whose first token" in findings_of(dataset)


def test_a_call_that_ends_as_earlier_completions_do(tmp_path):
    calls = "(m.tool_calls | tojson if m.tool_calls else '')"
    ending = "('</s>' if loop.last and not m.tool_calls else '<|im_end|>')"
    model = write_model(tmp_path / "m", each(f"'<s>' + m.role + ':' + m.content + {calls} + {ending}"))
    example = prepared(tmp_path, [{"messages": tool_chat(call({}))}], model=model).train[0]
    expected = [json.dumps([call({})]) + "<|im_end|>", "Wet.</s>"]
    assert trained(example, reference_tokenizer(model)) == expected


def test_a_prompt_that_depends_on_what_the_user_wrote_is_followed(tmp_path):
    closed = "{{ '<think></think>' if '/no think' in messages[-1].content }}"
    template = each(
        "m.role + ':' + m.content + '</s>'",
        f"{{% if add_generation_prompt %}}assistant:{closed}{{% endif %}}",
    )
    model = write_model(tmp_path / "m", template)
    prompts = ["a", "b", "c /no think", "d"]
    dataset = prepared(tmp_path, [{"prompt": prompt, "completion": "hi"} for prompt in prompts], model=model)
    tokenizer = reference_tokenizer(model)
    for example, prompt in zip(dataset.train, prompts, strict=True):
        expected = tokenizer.apply_chat_template(
            [user(prompt)], add_generation_prompt=True, return_dict=False
        )
        assert example.input_ids[: (example.labels != -100).argmax()].tolist() == expected


def test_a_template_that_never_prompts_with_its_header_is_reported(tmp_path):
    model = write_model(tmp_path / "m", each("m.role + ':' + m.content + '</s>'"))
    assert "training and prompting differ" in findings_of(prepared(tmp_path, TWO_TURNS, model=model))
