"""The variables that the settings and the rows give to a chat template."""

import inspect

import pytest

from tests.data.model_folders import reference_tokenizer, unmarked_template, write_model
from tests.data.projects import assistant, findings_of, prepared, refusal, user
from workbench.data.template_kwargs import RESERVED_NAMES

TEMPLATE = "{{ mood }}{{ '!' if loud }}" + unmarked_template("chatml")
TURNS = [user("a"), assistant("b")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), TEMPLATE)


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_a_rows_own_variables_win_and_stay_data(tmp_path, model, objective):
    own = [None, {"mood": "{{ 7 * 7 }}"}, '{"loud": false}', {"mood": None}, ""]
    rows = [{"messages": TURNS, "chat_template_kwargs": kwargs} for kwargs in own]
    shared = {"mood": "calm", "loud": True}
    dataset = prepared(tmp_path, rows, model=model, objective=objective, chat_template_kwargs=shared)
    tokenizer = reference_tokenizer(model)
    expected = [shared, shared | own[1], shared | {"loud": False}, shared, shared]
    samples = objective == "grpo"
    for example, kwargs in zip(dataset.train, expected, strict=True):
        turns = TURNS[:1] if samples else TURNS
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=samples, return_dict=False, **kwargs)
        assert example.input_ids.tolist() == ids
        assert example.template_kwargs == (kwargs if samples else {})
    assert tokenizer.decode(dataset.train[1].input_ids).startswith("{{ 7 * 7 }}!")
    assert "warning" not in findings_of(dataset)


def test_the_column_can_be_switched_off(tmp_path, model):
    rows = [{"messages": TURNS, "chat_template_kwargs": {"mood": "calm"}}]
    ids = prepared(tmp_path, rows, model=model, columns={"chat_template_kwargs": None}).train[0].input_ids
    assert ids.tolist() == reference_tokenizer(model).apply_chat_template(TURNS, return_dict=False)


def test_a_variable_that_the_template_lacks_is_reported(tmp_path, model):
    rows = [{"messages": TURNS, "chat_template_kwargs": {"lod": True}}]
    findings = findings_of(prepared(tmp_path, rows, model=model, chat_template_kwargs={"mod": "calm"}))
    assert "data.chat_template_kwargs: the model's chat template has no variable 'mod'" in findings
    assert "rows.jsonl: the model's chat template has no variable 'lod'" in findings


@pytest.mark.parametrize("text", ["no", "False", "off"])
def test_a_switch_that_is_written_as_text_is_reported(tmp_path, model, text):
    rows = [{"messages": TURNS, "chat_template_kwargs": {"mood": text}}]
    findings = findings_of(prepared(tmp_path, rows, model=model, chat_template_kwargs={"loud": text}))
    assert f"data.chat_template_kwargs: loud is the text {text!r}" in findings
    assert f"rows.jsonl: mood is the text {text!r}" in findings


def test_a_text_that_the_template_compares_with_is_not_reported(tmp_path):
    model = write_model(tmp_path / "model", "{{ '!' if mode != 'off' }}" + unmarked_template("chatml"))
    dataset = prepared(tmp_path, [{"messages": TURNS}], model=model, chat_template_kwargs={"mode": "off"})
    assert "warning" not in findings_of(dataset)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"chat_template": "{{ 1 }}"}, "chat_template cannot be"),
        ([1], "not an object"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_variables_name_their_row(tmp_path, model, kwargs, message):
    error = refusal(prepared, tmp_path, [{"messages": TURNS, "chat_template_kwargs": kwargs}], model=model)
    assert "rows.jsonl:1" in error and message in error


def test_no_variable_can_be_taken_for_an_option_of_transformers(tmp_path, model):
    from transformers.utils.chat_template_utils import render_jinja_template

    functions = (type(reference_tokenizer(model)).apply_chat_template, render_jinja_template)
    options = {name for function in functions for name in inspect.signature(function).parameters}
    assert options - RESERVED_NAMES == {"documents", "kwargs"}
    error = refusal(
        prepared, tmp_path, [{"messages": TURNS}], model=model, chat_template_kwargs={"tokenize": 1}
    )
    assert "data.chat_template_kwargs" in error and "tokenize cannot be" in error
