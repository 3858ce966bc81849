"""Completions that are labelled good or bad: how the labels are read, and what each objective is given."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.projects import assistant, findings_of, prepared, project_of, read, refusal, user, write_rows
from workbench.data.dataset import with_references
from workbench.data.labels import LabelReader
from workbench.data.prepare import prepare
from workbench.data.rows import BadRow
from workbench.data.sniffing import sniff
from workbench.models.locate import locate_model


def labelled(labels, key="label"):
    return [{"prompt": f"q{n}", "completion": f"a{n}", key: label} for n, label in enumerate(labels)]


def labels_read(root, rows, **settings):
    write_rows(root / "rows.jsonl", rows)
    return [row.content.is_good for row in read(root, "rows.jsonl", **settings)[0]]


def completion(example):
    return bytes(int(label) for label in example.labels if 0 <= label < 256).decode()


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (True, False), (1, 0), (1.0, 0.0), ("+1", "-1"), (" TRUE", "False "), ("Yes", "no"), ("good", "BAD"),
        ("thumbsUp", "thumbs_down"), ("Thumbs up", "thumbs-down"), ("👍🏽", "👎\ufe0f"), (":+1:", ":-1:"),
        ("1.000e+00", "0E+00"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("key", ["label", "Thumbs Up", "kto_tag"])
def test_labels_are_read_as_people_write_them(tmp_path, good, bad, key):
    rows = labelled([good, bad, bad, good], key)
    assert labels_read(tmp_path, rows, objective="kto") == [True, False, False, True]
    assert labels_read(tmp_path, rows, objective="sft") == [True, True]
    assert sniff(project_of(tmp_path), "sft").kind == "feedback"


def test_a_spreadsheets_labels_are_read(tmp_path):
    table = "\ufeffPrompt;Response;Label\r\nq;a;WAHR\r\nq;b;FALSCH\r\n"
    rows, _ = read(tmp_path, "rows.csv", table, objective="kto")
    assert [row.content.is_good for row in rows] == [True, False]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.one_of(st.integers(-20, 20), st.floats(-2, 2)))
def test_no_number_but_one_is_good_and_none_but_zero_and_minus_one_is_bad(number):
    if number in (1, 0, -1):
        assert LabelReader().is_good(number) is (number == 1)
    else:
        with pytest.raises(BadRow):
            LabelReader().is_good(number)


@pytest.mark.parametrize("objective", ["kto", "sft"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([True, False, "maybe"], "has the label 'maybe', which says neither"),
        ([True, False, None], "has no label"),
        ([True, False, ""], "has no label"),
        ([True, False, [True]], "the label is a list"),
        ([1, -1, 0], "has the label 0 where earlier rows have -1"),
    ],
)
def test_a_label_is_never_guessed(tmp_path, objective, labels, message):
    error = refusal(labels_read, tmp_path, labelled(labels), objective=objective)
    assert "rows.jsonl:3" in error and message in error


@pytest.mark.parametrize(
    "rows",
    [
        labelled(["maths", "law", "good"]),
        labelled([0, 1, 1, 2]),
        labelled([1, 1, 5], "rating"),
        labelled(["positive", "negative"]),
        [{"prompt": f"q{n}", "completion": ["sad", "glad"][n % 2], "label": n % 2} for n in range(4)],
    ],
)
def test_a_column_of_classes_costs_no_row(tmp_path, rows):
    assert labels_read(tmp_path, rows) == [None] * len(rows)


def test_the_column_can_be_named_switched_off_or_used_for_something_else(tmp_path):
    rows = [row | {"meta": {"ok": not row["label"]}} for row in labelled([True, False])]
    assert labels_read(tmp_path, rows, objective="kto", columns={"label": "meta.ok"}) == [False, True]
    assert labels_read(tmp_path, rows, columns={"label": None}) == [None, None]
    assert labels_read(tmp_path, rows, columns={"response": "label"}) == [None, None]
    assert "Did you mean label?" in refusal(labels_read, tmp_path, rows, columns={"label": "labl"})


def test_sft_learns_the_good_rows_and_says_so_unless_its_run_began_on_all(tmp_path):
    dataset = prepared(tmp_path, labelled([True, False, True]))
    assert [completion(example) for example in dataset.train] == ["a0", "a2"]
    assert "warning: rows.jsonl: 1 of 3 rows was dropped for being labelled bad" in findings_of(dataset)
    earlier = replace(project_of(tmp_path), detects_labels=False)
    assert len(prepare(earlier, locate_model(earlier)).train) == 3
    assert "data.columns.label: null" in refusal(prepared, tmp_path, labelled([False, False]))


def test_kto_is_given_the_last_completion_with_its_label(tmp_path):
    turns = [user("q"), assistant("first"), user("again"), assistant("last")]
    rows = [{"messages": turns, "label": label} for label in (True, False)]
    dataset = prepared(tmp_path, rows, objective="kto")
    assert [(completion(each), each.is_good) for each in dataset.train] == [("last", True), ("last", False)]
    assert len(with_references(dataset.train)) == 1
    swapped = prepared(tmp_path, rows[::-1], objective="kto")
    assert swapped.manifest["fingerprint"] != dataset.manifest["fingerprint"]


def test_kto_takes_pairs_apart_and_holds_both_sides_out_together(tmp_path):
    pairs = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no"} for n in range(8)]
    dataset = prepared(tmp_path, pairs, objective="kto", eval_fraction=0.25)
    held_out = list(dataset.eval["rows.jsonl"])
    assert [(completion(each), each.is_good) for each in held_out] == [("yes", True), ("no", False)] * 2
    assert not {each.row for each in held_out} & {each.row for each in dataset.train}


def test_the_wrong_objective_is_told_the_right_one(tmp_path):
    assert "Set objective: kto" in refusal(prepared, tmp_path, labelled([True, False]), objective="dpo")
    assert "data.columns.label" in refusal(prepared, tmp_path, labelled([1, 0], "other"), objective="kto")
    one_sided = prepared(tmp_path, labelled([True, True]), objective="kto")
    assert "warning: rows.jsonl: has 2 good and 0 bad completions" in findings_of(one_sided)
