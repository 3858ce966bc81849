import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.projects import assistant, numbered, read, refusal, turn_contents, user
from workbench.data import json_file
from workbench.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS
from workbench.errors import WorkbenchError
from workbench.findings import Place

ROWS = [{"prompt": "é\u2028x", "completion": " a\r\nb "}, {"prompt": "007", "completion": "null"}]
EXPECTED = [list(row.values()) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = json.dumps(numbered(1)[0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", LINES.rstrip()),
        ("a.json", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n")),
        ("a.jsonl", "\n \n" + LINES.replace("\n", "\n\n\ufeff")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json.gz", gzip.compress(json.dumps(ROWS).encode("utf-8-sig"))),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert turn_contents(tmp_path, name, content) == EXPECTED


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=8), st.integers(1, 40))
def test_an_array_is_the_same_wherever_its_reads_end(tmp_path_factory, texts, window):
    content = json.dumps(
        [{"n": -1.5e9, "prompt": text, "completion": "a", "ok": False} for text in texts], indent=1
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_file, "_WINDOW", window)
        rows, _ = read(tmp_path_factory.mktemp("p"), "a.json", content)
    assert [row.content.sides[0].messages[0]["content"] for row in rows] == texts
    assert [row.line for row in rows] == [2 + 6 * index for index in range(len(texts))]


@pytest.mark.parametrize(("text", "expected"), [('{"a": "cut sho', True), ('{"a": 1 "b": 2}', False)])
def test_the_decoder_says_when_a_string_is_cut_short(text, expected):
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads(text)
    assert json_file.is_unterminated_string(caught.value) == expected


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", f"{GOOD}\noops", [2]),
        ("a.jsonl", f"oops\n{GOOD}\noops", [1, 3]),
        ("a.json", f"[\n{GOOD}\n{GOOD}]", [3]),
        ("a.jsonl", f"{GOOD}\né".encode("cp1252"), [2]),
        ("a.csv", 'prompt,answer\nq,"a', [2]),
        ("a.csv", "Title\nprompt,answer,answer\nq,a,b", [2]),
    ],
)
def test_an_error_about_rows_carries_their_file_and_lines(tmp_path, name, content, lines):
    with pytest.raises(WorkbenchError) as caught:
        read(tmp_path, name, content)
    assert [finding.place for finding in caught.value.findings] == [Place(file=name, line=x) for x in lines]


def test_numbers_keep_their_spelling(tmp_path):
    lines = [
        f'{{"prompt": "q", "answer": {value}}}'
        for value in ("1.50", "1E3", "0", "true", "12345678901234567890")
    ]
    assert [row[1] for row in turn_contents(tmp_path, "a.jsonl", "\n".join(lines))] == [
        "1.50",
        "1E3",
        "0",
        "true",
        "12345678901234567890",
    ]


def test_rows_that_are_bare_lists_of_turns(tmp_path):
    assert (
        turn_contents(tmp_path, "a.jsonl", (json.dumps([user("q"), assistant("a")]) + "\n") * 2)
        == [["q", "a"]] * 2
    )


BAD = {
    '{"prompt": "q", "completion": "a"': "not valid JSON",
    '{"prompt": "q"}': "has no answer",
    '{"prompt": "q", "completion": NaN}': "has no answer",
    '{"prompt": "q", "completion": " "}': "the answer is empty",
    '{"prompt": "q", "completion": {"a": 1}}': "the response",
    '{"prompt": "q", "completion": "a", "prompt": "r"}': "has the key 'prompt' twice",
    '{"text": "q"}': "has the shape of text",
    "12": "is 12, not an object",
    '{"prompt": "q", "completion": ' + "9" * 5000 + "}": "holds a number of more than",
}


@pytest.mark.parametrize("bad_first", [False, True])
def test_bad_rows_are_reported_together_by_line(tmp_path, bad_first):
    good = [GOOD] * 9
    lines = [*BAD, *good] if bad_first else [*good, *BAD]
    error = refusal(read, tmp_path, "a.jsonl", "\n".join(lines))
    assert "9 bad rows" in error and "data.skip_bad_rows" in error
    for line, message in BAD.items():
        assert f"a.jsonl:{lines.index(line) + 1}: {message}" in error
    rows, report = read(tmp_path, "a.jsonl", skip_bad_rows=True)
    assert len(rows) == 9 and "9 of 18 rows were skipped" in report.findings(8)[-1].message


def test_a_file_of_bad_rows_is_not_read_to_its_end(tmp_path):
    assert "at least 1,000 bad rows" in refusal(read, tmp_path, "a.jsonl", "oops\n" * 5000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"[\n{GOOD},\n{GOOD}\n{GOOD}]", "a.json:4: not valid JSON: a comma is missing"),
        (f"[\n{GOOD},\n{GOOD}", "the file ends before its closing ]"),
        (f"[\n{GOOD},\n{{\n'prompt': 1}}]", "a.json:4: not valid JSON"),
        (f'{{"data": [{GOOD}, {GOOD}]}}', "nested under data"),
        ("[]", "has no rows"),
        ("", "has no rows"),
    ],
)
def test_a_broken_array_stops_even_when_rows_may_be_skipped(tmp_path, content, message):
    assert message in refusal(read, tmp_path, "a.json", content, skip_bad_rows=True)


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_limits_on_a_row(tmp_path, form):
    def row(extra):
        return form.format('{"prompt": "q", "completion": "a", "x": ' + extra + "}")

    assert turn_contents(tmp_path, "a.json", row("[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1))) == [
        ["q", "a"]
    ]
    for depth in (MAX_NESTING, 100_000):
        assert "limit of 64 levels" in refusal(read, tmp_path, "a.json", row("[" * depth + "]" * depth))
    error = refusal(read, tmp_path, "a.json", row('"' + "x" * MAX_ROW_CHARACTERS + '"'))
    assert "a.json:1: longer than the limit of 16,777,216" in error


def test_other_encodings_are_named_and_can_be_read(tmp_path):
    text = GOOD + '\n{"prompt": "café", "completion": "a"}\n'
    for encoding, line in (("cp1252", 2), ("utf-16", 1), ("utf-16-le", 2)):
        error = refusal(read, tmp_path, "a.jsonl", text.encode(encoding))
        assert f"a.jsonl:{line}: not UTF-8" in error and "data.encoding" in error
        assert turn_contents(tmp_path, "a.jsonl", encoding=encoding)[1] == ["café", "a"]
    assert "a.jsonl:1: not UTF-8" in refusal(read, tmp_path, "a.jsonl", GOOD.encode("utf-16-le"))


@pytest.mark.parametrize("content", [LINES.encode(), gzip.compress(LINES.encode())[:-9]])
def test_a_damaged_gzip_file(tmp_path, content):
    assert "not a whole gzip file" in refusal(read, tmp_path, "a.jsonl.gz", content)
