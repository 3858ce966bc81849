"""Rows as other tools write them give the tokens of the same rows in the usual form."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.projects import (
    assistant,
    findings_of,
    prepared,
    project_of,
    read,
    refusal,
    trained,
    turn_contents,
    user,
    warnings_in,
    write_rows,
)
from workbench.data import python_values
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model

PAIR = {"prompt": "q", "chosen": "yes", "rejected": "no"}


def sides(root, row, name="rows.jsonl", **settings):
    if row:
        write_rows(root / name, [row])
    (found,), _ = read(root, name, **settings)
    return found.content.sides


def with_flag(flag):
    return {"messages": [user("q"), assistant("a") | flag, user("r"), assistant("b")]}


@pytest.mark.parametrize("key", ["training", "loss_mask", "train", "loss", "weight", "Train"])
def test_each_way_to_keep_a_turn_out_of_the_loss(tmp_path, key):
    for value in (False, 0, 0.0, "false", "0"):
        assert sides(tmp_path, with_flag({key: value}))[0].trained_turns == [3]
    for value in (True, 1, "True", None):
        assert sides(tmp_path, with_flag({key: value}))[0].trained_turns == [1, 3]
    assert not warnings_in(tmp_path, "rows.jsonl")
    assert "other than 0 or 1" in refusal(sides, tmp_path, with_flag({key: [0, 1]}))


def test_a_run_that_began_on_such_a_turn_keeps_it(tmp_path):
    for corrects_rows, tokens in ((True, 2), (False, 4)):
        project = replace(project_of(tmp_path, [with_flag({"training": False})]), corrects_rows=corrects_rows)
        assert prepare(project, locate_model(project)).stores[0].facts["supervised_tokens"] == tokens


def test_whatever_else_a_turn_holds_is_named(tmp_path):
    parts = [{"type": "text", "text": "a", "train": False}]
    write_rows(
        tmp_path / "a.jsonl", [{"messages": [user("q") | {"loss_mask": 1}, assistant(parts) | {"skip": 1}]}]
    )
    warned = warnings_in(tmp_path, "a.jsonl")
    assert "'skip' of a turn" in warned and "'train' of a part" in warned and "not the assistant's" in warned


@pytest.mark.parametrize("spell", [json.dumps, str, lambda turns: str(np.array(turns))])
def test_turns_in_a_tables_cells(tmp_path, spell):
    pandas = pytest.importorskip("pandas")
    prompt, yes, no = [user("it's"), assistant('"a"\n'), user("é \\")], [assistant("yes")], [assistant("no")]
    for row in (
        {"prompt": prompt, "completion": yes},
        {"messages": prompt + yes},
        {"chosen": prompt + yes, "rejected": prompt + no},
    ):
        pandas.DataFrame([{key: spell(turns) for key, turns in row.items()}]).to_csv(tmp_path / "a.csv")
        assert sides(tmp_path, None, "a.csv") == sides(tmp_path, row)


def test_a_cell_that_only_looks_like_turns(tmp_path):
    people = '[{"role": "admin", "content": "x"}]'
    assert turn_contents(tmp_path, "a.tsv", f"prompt\tanswer\nq\t{people}\n") == [["q", people]]
    turns = json.dumps([assistant("a")])
    assert "begins like turns" in refusal(read, tmp_path, "a.tsv", f"prompt\tanswer\nq\t{turns[:-3]}\n")
    as_text = {"format": {"response": "{{ answer }}"}}
    assert turn_contents(tmp_path, "a.tsv", f"prompt\tanswer\nq\t{turns}\n", **as_text) == [["q", turns]]
    # JSON could have held a list, so there a string stays one.
    assert sides(tmp_path, {"prompt": "q", "answer": turns})[0].messages[1] == assistant(turns)
    assert "spells out turns" in warnings_in(tmp_path, "rows.jsonl")


@settings(max_examples=60, derandomize=True)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text("a'\"\\\n,:[é\x00"),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text("k'", max_size=2), inner, max_size=3)
        ),
    )
)
def test_what_python_prints_is_read_back(value):
    assert python_values.parse(repr([value])) == [value]


def test_numpys_arrays_are_lists():
    assert python_values.parse(str([{"a": np.array(["x", "y"], dtype=object)}])) == [{"a": ["x", "y"]}]
    assert python_values.parse(str(np.array(["x", "y"]))) == ["x", "y"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), assistant("yes")], "rejected_response": "no"},
        {"messages": [user("q"), assistant("yes")], "rejected_messages": [user("q"), assistant("no")]},
        {"query": "q", "response": "yes", "rejected_response": "no"},
    ],
)
def test_a_pair_whose_chosen_side_is_the_usual_completion(tmp_path, row):
    for options in ({"objective": "dpo"}, {"objective": "grpo"}, {"columns": {"rejected": None}}):
        assert sides(tmp_path, row, **options) == sides(tmp_path, PAIR, **options)


def test_the_roles_of_tool_calls_and_parts_that_are_thoughts(tmp_path):
    calls = [{"name": "f", "arguments": {"x": number}} for number in (1, 2)]
    written = [
        user("q"),
        assistant("Let me see."),
        *({"role": "tool_call", "content": json.dumps(call)} for call in calls),
        {"role": "tool_response", "content": "3"},
        assistant([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]),
    ]
    usual = [
        user("q"),
        assistant("Let me see.") | {"tool_calls": calls},
        {"role": "tool", "content": "3"},
        assistant("a") | {"reasoning_content": "hm", "thinking": "hm"},
    ]
    assert sides(tmp_path, {"messages": written}) == sides(tmp_path, {"messages": usual})


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("The ferry leaves", " at nine.", " never."),
        ("It is", " nine.", " never."),
        ("Go", " on", " on and on"),
        ("渡船", "九点开", "不开"),
    ],
)
def test_the_common_start_of_two_texts_is_their_prompt(tmp_path, prompt, chosen, rejected):
    explicit = sides(tmp_path, {"prompt": prompt, "chosen": chosen, "rejected": rejected})
    assert sides(tmp_path, {"chosen": prompt + chosen, "rejected": prompt + rejected}) == explicit
    assert "common start" in warnings_in(tmp_path, "rows.jsonl")
    assert "do not begin alike" in refusal(sides, tmp_path, {"chosen": "Nine", "rejected": "Never"})


@pytest.mark.parametrize("objective", ["sft", "pretrain"])
@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 256], "labels": [-100, -100, 7, 256]},
        {"input_ids": "[5, 6, 7, 256]", "completion_mask": "[0 0 1 1]"},
        {"input_ids": [0, 5, 6, 7, 256], "attention_mask": [0, 1, 1, 1, 1], "labels": [0, 5, -100, 7, 256]},
    ],
)
def test_token_ids_are_trained_as_they_are(tmp_path, objective, row):
    dataset = prepared(tmp_path, [row], objective=objective)
    (example,) = dataset.train
    assert (example.input_ids.tolist(), example.labels.tolist()) == ([5, 6, 7, 256], [-100, -100, 7, 256])
    assert dataset.stop_token_ids == [256] and "warning" not in findings_of(dataset)
    assert prepared(tmp_path, objective=objective, block_size=3).train[0].cut == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 50000]}, "token id 50000, and the model's vocabulary"),
        ({"input_ids": [5, -1]}, "token id -1"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift"),
        ({"input_ids": [5, 6], "labels": [5]}, "its labels has 1"),
        ({"input_ids": [5, 6], "labels": 1}, "not a list of whole numbers"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "packs several"),
        ({"prompt": "q", "answer": "a"}, "has no input_ids"),
    ],
)
def test_token_ids_that_cannot_be_right(tmp_path, row, message):
    error = refusal(prepared, tmp_path, [{"input_ids": [5, 6]}, row])
    assert "rows.jsonl:2" in error and message in error


@pytest.mark.parametrize("ending", ["", "</s>", "</s>\n", "</s> \r\n\n"])
def test_a_document_that_ends_itself_has_one_eos(tmp_path, styles, ending):
    model, tokenizer = styles["mistral"]
    example = prepared(tmp_path, [{"text": f"say hi{ending}"}], model=model, objective="pretrain").train[0]
    assert trained(example, tokenizer) == ["say hi</s>"]
