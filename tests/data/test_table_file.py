import csv
import io
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.data.projects import read, refusal, turn_contents
from workbench.data.rows import MAX_ROW_CHARACTERS

ROWS = [["007", "1.50"], [" two\nlines, ", 'say "hi"; NA'], ["NULL", "=1+1"]]
CELL = st.text('ab ,;\t"\n\ré', min_size=1, max_size=6).filter(str.strip)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "top",
    [
        [["question", "answer"]],
        [[" Question ", " ANSWER"]],
        [["Questions, and answers; 2024"], [], ["question", "answer"]],
        [["Text", ""], ["Exported", "Monday"], ["", ""], ["question", "answer"], ["", ""]],
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, delimiter, top):
    content = table([*top, *ROWS, [], ["", ""]], delimiter=delimiter)
    assert turn_contents(tmp_path, "a.csv", content.encode("utf-8-sig")) == ROWS
    assert turn_contents(tmp_path, "a.tsv", content.encode("utf-16"), encoding="utf-16") == ROWS


@given(
    st.lists(st.lists(CELL, min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_cells_arrive_as_written(tmp_path_factory, rows, delimiter, quote_all):
    content = table([["prompt", "response"], *rows], delimiter=delimiter, quoting=int(quote_all))
    if delimiter == "\t" and any(re.search("[\r\n]", cell) for row in rows for cell in row):
        # If every line still has one tab, the same bytes are an unquoted file, which the next test covers.
        assume({line.count("\t") for line in content.splitlines() if line.strip()} != {1})
    assert turn_contents(tmp_path_factory.mktemp("p"), "a.csv", content) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hi" she said', "a"]],
        [['"Hi"', "a"]],
        [["q", '"opens'], ["r", 'closes"']],
        [['"opens', "a"], ['closes"', "b"]],
    ],
)
def test_a_tsv_that_was_never_quoted_keeps_its_quotes(tmp_path, rows):
    assert (
        turn_contents(
            tmp_path, "a.tsv", "".join("\t".join(row) + "\n" for row in [["prompt", "answer"], *rows])
        )
        == rows
    )


def test_lines_are_those_of_the_file_and_a_title_is_mentioned(tmp_path):
    rows, report = read(tmp_path, "a.csv", table([["Title"], ["question", "answer"], *ROWS]))
    assert [row.line for row in rows] == [3, 4, 6]
    assert "the header is on line 2" in report.findings(8)[0].message


def test_a_space_after_each_separator_is_kept_and_warned_of(tmp_path):
    rows, report = read(tmp_path, "a.csv", 'prompt, response\nHi, "Hello"\n')
    assert rows[0].content.sides[0].messages[1]["content"] == ' "Hello"'
    assert [(x.level, "space after" in x.message) for x in report.findings(8)] == [("warning", True)]


def test_a_file_without_a_header(tmp_path):
    content = "What is one and one?\t2\nAnd two?\t4\n"
    assert "columns: {prompt: 1, response: 2}" in refusal(read, tmp_path, "a.tsv", content)
    assert turn_contents(tmp_path, "a.tsv", columns={"prompt": 1, "response": 2}) == [
        ["What is one and one?", "2"],
        ["And two?", "4"],
    ]


def test_a_cell_that_looks_like_a_name_is_no_header(tmp_path):
    assert "columns are word, kind" in refusal(read, tmp_path, "a.csv", "word,kind\na,b\ntext,noun\nc,d\n")


def test_a_title_above_one_column(tmp_path):
    rows, _ = read(tmp_path, "a.csv", 'My notes\n\ntext\n"a, b"\nc; d\n')
    assert [row.content.text for row in rows] == ["a, b", "c; d"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a,b\nc,d,e\n", "a.csv:3: has 3 cells"),
        ("a,b\nc\n", "a.csv:3: has 1 cell"),
        ('a,b\nc,"d\ne,f\n', "a.csv:3: a quoted cell is not closed"),
        ("a,b\nquestion,answer\n", "a.csv:3: repeats the header"),
        ("a,\n", "a.csv:2: the answer is empty"),
        ("", "has no rows"),
    ],
)
def test_bad_rows(tmp_path, body, message):
    assert message in refusal(read, tmp_path, "a.csv", "question,answer\n" + body)


def test_two_columns_of_one_name(tmp_path):
    assert "two columns are named" in refusal(read, tmp_path, "a.csv", "question,answer,Answer\na,b,c\n")


def test_long_cells_up_to_the_limit(tmp_path):
    assert turn_contents(tmp_path, "a.csv", table([["question", "answer"], ["q", "x" * 500_000]])) == [
        ["q", "x" * 500_000]
    ]
    error = refusal(read, tmp_path, "a.csv", "question,answer\nq," + "x" * MAX_ROW_CHARACTERS)
    assert "a.csv:2: longer than the limit" in error


def test_a_quoted_cell_of_many_lines_has_the_same_limit(tmp_path):
    cell = ("x" * 1023 + "\n") * (MAX_ROW_CHARACTERS // 1024 + 1)
    error = refusal(read, tmp_path, "a.csv", f'question,answer\na,b\nq,"{cell}"\n')
    assert "a.csv:3: longer than the limit" in error


def test_unknown_columns_are_listed_from_below_a_title(tmp_path):
    assert "columns are src, tgt" in refusal(read, tmp_path, "a.csv", "Export\n\nsrc;tgt\na, b;c\nd;e\n")
    assert turn_contents(tmp_path, "a.csv", columns={"prompt": "src", "response": "tgt"}) == [
        ["a, b", "c"],
        ["d", "e"],
    ]
