import json

import pytest

from tests.data.projects import assistant, read, refusal, system, user

CHAT = [user("q"), assistant("a")]
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
TRANSCRIPT = "\n\nHuman: q\n\nAssistant: a"
FUNCTION = {"name": "f", "parameters": {}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


def shaped(root, row, **settings):
    return read(root, "a.jsonl", json.dumps(row), **settings)[0][0].content


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "q", "completion": "a"}, CHAT),
        ({"Question": "q", "ANSWER": "a", "id": 1}, CHAT),
        ({"input": "q", "output": "a"}, CHAT),
        ({"instruction": "q", "input": "", "output": "a", "text": "formatted"}, CHAT),
        ({"instruction": "q", "input": None, "output": "a", "system": ""}, CHAT),
        ({"instruction": "q", "context": "c", "response": "a"}, [user("q\n\nc"), assistant("a")]),
        (
            {"instruction": "q", "output": "a", "system": "s", "history": [["q", "a"]]},
            [system("s"), *CHAT, *CHAT],
        ),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"prompt": "q", "messages": CHAT}, CHAT),
        ({"messages": CHAT, "answer": "a"}, CHAT),
        ({"prompt": "q", "response": TRANSCRIPT}, [user("q"), assistant(TRANSCRIPT)]),
        ({"messages": CHAT[:1], "response": TRANSCRIPT}, [user("q"), assistant(TRANSCRIPT)]),
        ({"messages": CHAT[:1], "answer": "a"}, CHAT),
        ({"conversations": SHAREGPT, "system": "s"}, [system("s"), *CHAT]),
        ({"Messages": json.dumps([{"Role": "User", "Content": "q"}, CHAT[1]])}, CHAT),
        (
            {"messages": [user([{"type": "text", "text": "q"}, {"type": "text", "text": "r"}]), CHAT[1]]},
            [user("qr"), CHAT[1]],
        ),
    ],
)
def test_conversations(tmp_path, row, messages):
    assert [side.messages for side in shaped(tmp_path, row).sides] == [messages]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"instruction": "q", "input": "", "output": "x", "chosen": "a", "rejected": "b"},
        {"chosen": CHAT, "rejected": [user("q"), assistant("b")]},
        {"prompt": "q", "messages": CHAT, "chosen": CHAT, "rejected": [user("q"), assistant("b")]},
        {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [assistant("b")]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "b"}},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
        {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " a", "rejected": " b"},
        {
            "input": {"messages": CHAT[:1]},
            "preferred_output": CHAT[1:],
            "non_preferred_output": [assistant("b")],
        },
    ],
)
def test_pairs(tmp_path, row):
    sides = shaped(tmp_path, row).sides
    assert [(side.messages, side.trained_turns) for side in sides] == [
        (CHAT, [1]),
        ([user("q"), assistant("b")], [1]),
    ]


def test_a_pair_learns_only_where_its_sides_differ(tmp_path):
    row = {"chosen": CHAT * 2, "rejected": [*CHAT, user("q"), assistant("b")]}
    assert [side.trained_turns for side in shaped(tmp_path, row).sides] == [[3], [3]]
    assert [side.trained_turns for side in shaped(tmp_path, row, columns={"messages": "chosen"}).sides] == [
        [1, 3]
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a"},
        {"chosen": CHAT},
        {"chosen": "\n\nHuman: q\n\nAssistant: a"},
        {"prompt": "q", "messages": [user("q"), assistant("other")], "chosen": CHAT},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1]},
    ],
)
def test_the_chosen_side_can_be_fine_tuned_on(tmp_path, row):
    chat = shaped(tmp_path, row | {"rejected": "b"}, columns={"response": "chosen"})
    assert [side.messages for side in chat.sides] == [CHAT]


@pytest.mark.parametrize(
    ("row", "settings", "reference"),
    [
        ({"prompt": "q"}, {}, None),
        ({"prompt": "q", "ground_truth": 18}, {}, "18"),
        ({"prompt": CHAT[:1], "reward_model": {"ground_truth": "18"}}, {}, "18"),
        ({"question": "q", "answer": "18"}, {"objective": "grpo"}, "18"),
        ({"messages": CHAT}, {"objective": "ppo"}, "a"),
        ({"prompt": "q", "about": {"keys": ["18"]}}, {"columns": {"reference": "about.keys.0"}}, "18"),
    ],
)
def test_prompts(tmp_path, row, settings, reference):
    chat = shaped(tmp_path, row, **settings)
    assert (chat.sides[0].messages, chat.sides[0].trained_turns, chat.reference) == (CHAT[:1], [], reference)


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                SHAREGPT[0],
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": {"y": 2}},
            ],
        },
        {
            "functions": [FUNCTION],
            "messages": [
                CHAT[0],
                assistant(None) | {"function_call": {"name": "f", "arguments": '{"x": 1}'}},
                {"role": "function", "content": '{"y": 2}'},
            ],
        },
    ],
)
def test_older_forms_of_tool_calls(tmp_path, row):
    chat = shaped(tmp_path, row)
    assert chat.tools == [{"type": "function", "function": FUNCTION}]
    assert chat.sides[0].messages[1:] == [
        assistant("") | {"tool_calls": [CALL]},
        {"role": "tool", "content": '{"y": 2}'},
    ]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_a_turn_that_is_switched_off_is_not_learnt(tmp_path, flag):
    row = {"messages": [CHAT[0], CHAT[1] | flag, *CHAT]}
    assert shaped(tmp_path, row).sides[0].trained_turns == [3]


def test_an_optional_column_counts_though_the_first_rows_lack_it(tmp_path):
    lines = ['{"instruction": "q", "output": "a"}'] * 200 + [
        '{"instruction": "q", "Input": "i", "output": "a"}'
    ]
    assert read(tmp_path, "a.jsonl", "\n".join(lines))[0][-1].content.sides[0].messages[0] == user("q\n\ni")


def test_columns_choose_and_switch_off(tmp_path):
    row = {"Frage": "q", "answer": "a", "solution": "b", "context": "c", "text": "t"}
    chat = shaped(tmp_path, row, columns={"prompt": "frage", "response": "answer", "input": None})
    assert chat.sides[0].messages == CHAT
    assert shaped(tmp_path, row, columns={"text": "context"}).text == "c"
    assert shaped(tmp_path, row, objective="pretrain").text == "t"


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"id": 1, "src": "q", "tgt": "a"}, {}, "columns: {prompt: src, response: tgt}"),
        (
            {"problem": "q", "answer": "a", "solution": "b"},
            {},
            "the response could be 'answer' or 'solution'",
        ),
        ({"sentence": "q"}, {"text": "sentense"}, "Did you mean sentence?"),
        ({"prompt": "", "completion": "a"}, {}, "the prompt is empty"),
        ({"dialog": CHAT}, {}, "columns: {messages: dialog}"),
        ({"messages": CHAT, "response": "b"}, {}, "already ends in an answer"),
        ({"messages": []}, {}, "the conversation is empty"),
        ({"messages": CHAT[:1]}, {}, "no assistant turn"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, {}, "turn 1 has the unknown role 'narrator'"),
        ({"messages": [CHAT[0], {"role": "assistant"}]}, {}, "turn 2's content is missing"),
        ({"messages": [user([{"type": "image_url"}]), CHAT[1]]}, {}, "part of type 'image_url'"),
        (
            {"messages": [CHAT[0], assistant("") | {"tool_calls": [{"name": "f", "arguments": "{x"}]}]},
            {},
            "not valid JSON",
        ),
        ({"chosen": "a", "rejected": "b"}, {}, "do not begin alike"),
        (
            {"chosen": [assistant("a")], "rejected": [assistant("b")]},
            {},
            "not a prompt followed by an answer",
        ),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, row, columns, message):
    assert message in refusal(shaped, tmp_path, row, columns=columns)


@pytest.mark.parametrize("row", [{"src": "q", "tgt": "a"}, {"src": "q", "tgt": "a", "system": "s"}])
def test_a_reference_with_no_prompt_is_a_bad_row(tmp_path, row):
    error = refusal(shaped, tmp_path, row, objective="grpo", columns={"response": "tgt"})
    assert "a.jsonl:1: has no prompt" in error and "data.columns.prompt" in error
