"""`data.format` and `data.system`."""

import re

import pytest
import yaml

from tests.data.projects import (
    assistant,
    findings_of,
    prepared,
    read,
    refusal,
    system,
    turn_contents,
    user,
    warnings_in,
    write_rows,
)

REVIEWS = "sentence,label\ngreat,1\n{{ 7 * 7 }} {% raw <b>,0\n"
FORMAT = {"prompt": "Review: {{ sentence }}", "response": "{{ ['no', 'yes'][label | int] }}"}


def test_a_table_gives_the_tokens_of_the_chats_that_it_is_formatted_as(tmp_path):
    (tmp_path / "a.csv").write_text("Reviews\n" + REVIEWS)
    dataset = prepared(tmp_path, train="a.csv", format=FORMAT, system="Judge {{ it }}.")
    chats = [
        {"messages": [system("Judge {{ it }}."), user(f"Review: {text}"), assistant(answer)]}
        for text, answer in (("great", "yes"), ("{{ 7 * 7 }} {% raw <b>", "no"))
    ]
    assert dataset.manifest["fingerprint"] == prepared(tmp_path, chats).manifest["fingerprint"]
    assert "not used" not in findings_of(dataset) and "warning" not in findings_of(dataset)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ price }} {{ price ~ '' }} {{ price * 2 }}", "1.50 1.50 3.0"),
        ("{{ code }} {{ code | int }} {{ ok }}", "007 7 true"),
        ("{{ row['Long name'] }} {{ long_name }} {{ range }}", "x x r"),
        ("{{ tags }} {{ tags | join('+') }} {{ tags[-1] }}", '["é", "b"] é+b b'),
        ("<{{ blank }}{{ code }}>{% if blank %}!{% endif %}{{ absent | default('d') }}", "<007>d"),
        ("{% for name in ['code', 'range'] %}{{ row[name] }}{% endfor %}", "007r"),
        ("{% set code = code ~ '!' %}{{ code }}", "007!"),
    ],
)
def test_values_are_written_as_the_file_has_them(tmp_path, template, text):
    row = '{"price": 1.50, "code": "007", "ok": true, "Long name": "x", "range": "r", "tags": ["é", "b"], '
    row += '"blank": null, "answer": "a"}'
    assert turn_contents(tmp_path, "a.jsonl", row, format={"prompt": template}) == [[text, "a"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fine,positive", "'positive' is not a number"),
        ("fine,-1", "a list of 2 has no position -1"),
        ("fine,2", "a list of 2 has no position 2"),
        ("fine,", "has nothing in label"),
        (" ,1", "has nothing in sentence"),
    ],
)
def test_a_row_that_would_get_a_wrong_label_is_bad(tmp_path, row, message):
    error = refusal(read, tmp_path, "a.csv", f"{REVIEWS}{row}\n", format=FORMAT)
    assert "a.csv:4" in error and message in error
    assert len(read(tmp_path, "a.csv", format=FORMAT, skip_bad_rows=True)[0]) == 2


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ sentense }}", "Did you mean sentence?"),
        ("Review: {sentence}", 'Write "{{ sentence }}"'),
        ("{{ sentence", "data.format.prompt: not a valid Jinja template"),
        ("{{ sentence | random }}", "No filter named 'random'"),
        ("{{ sentence.__class__ }}", "unsafe"),
        ("{% include 'wb.yaml' %}", "data.format.prompt fails"),
        ("{{ 9 ** (9 ** 9) }}{{ sentence }}", "beyond the limit"),
        ("{{ sentence * 10**9 }}", "computes more than the limit"),
    ],
)
def test_a_format_that_cannot_work(tmp_path, template, message):
    assert message in refusal(read, tmp_path, "a.csv", REVIEWS, format=FORMAT | {"prompt": template})


def test_a_comparison_that_text_never_meets_is_warned_of(tmp_path):
    (tmp_path / "a.csv").write_text(REVIEWS)
    warned = warnings_in(
        tmp_path, "a.csv", format=FORMAT | {"response": "{{ 'yes' if label == 1 else 'no' }}"}
    )
    assert "data.format.response gives the same text" in warned


def test_a_long_cell_is_within_the_budget(tmp_path):
    long = "word " * 1_000_000
    found = turn_contents(tmp_path, "a.csv", f"q,answer\n{long},a\n", format={"prompt": "<{{ q | trim }}>"})
    assert found == [[f"<{long.strip()}>", "a"]]


def test_a_column_that_is_in_the_format_is_not_added_again(tmp_path):
    content = "question,context,answer\nq,c,a\n"
    assert turn_contents(tmp_path, "a.csv", content, format={"prompt": "{{ context }}: {{ question }}"}) == [
        ["c: q", "a"]
    ]
    assert turn_contents(tmp_path, "a.csv", format={"prompt": "Q: {{ question }}"}) == [["Q: q\n\nc", "a"]]
    assert "both a column and a format" in refusal(
        read, tmp_path, "a.csv", format=FORMAT, columns={"prompt": "q"}
    )


def test_the_format_that_a_refusal_suggests_works(tmp_path):
    error = refusal(read, tmp_path, "a.csv", "idx,Review (text),class\n1,great,good\n")
    suggested = yaml.safe_load(re.search("`(format: .*?)`", error)[1])
    assert turn_contents(tmp_path, "a.csv", **suggested) == [["Answer: great", "good"]]


def test_each_source_may_have_its_own_format(tmp_path):
    (tmp_path / "a.csv").write_text(REVIEWS)
    (tmp_path / "b.csv").write_text("x,answer\nq,a\n")
    sources = ["a.csv", {"path": "b.csv", "format": {"prompt": "{{ x }}?"}}]
    dataset = prepared(tmp_path, train=sources, eval="a.csv", format=FORMAT)
    examples = [dataset.train[0], dataset.train[2], dataset.eval["a.csv"][0]]
    assert [each.last_turn["messages"][0]["content"] for each in examples] == [
        "Review: great",
        "q?",
        "Review: great",
    ]


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
def test_the_system_prompt_goes_to_the_rows_that_have_none(tmp_path, objective):
    row = (
        {"prompt": "q", "chosen": "y", "rejected": "n"}
        if objective == "dpo"
        else {"prompt": "q", "answer": "a"}
    )
    given = prepared(
        tmp_path, [row, row | {"system": "own"}, row | {"system": ""}], objective=objective, system="S"
    )
    written = prepared(tmp_path, [row | {"system": text} for text in ("S", "own", "S")], objective=objective)
    assert given.manifest["fingerprint"] == written.manifest["fingerprint"]


def test_plain_text_has_no_system_prompt(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "t"}])
    assert "data.system has no effect" in warnings_in(tmp_path, "a.jsonl", system="S")
