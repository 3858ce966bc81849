"""The scorers' names, the user's functions, the files of rows and the table of classes."""

import json
import math
from types import SimpleNamespace

import pytest

from tests.projects import project_at
from workbench.errors import WorkbenchError
from workbench.scoring import scorers
from workbench.scoring.classes import ClassScore, Confusion, class_report
from workbench.scoring.rows import ScoredRow, comparable_scores, mean_loss, mean_scores, read_rows, write_rows
from workbench.scoring.scorers import RuleRewards, Scorers, parse_metric


def case(reference):
    return SimpleNamespace(
        messages=[{"content": "Q"}], reference=reference, file="d.jsonl", line=3, row_values={}
    )


def scorers_of(root, *metrics):
    project = project_at(root, {"eval.metrics": list(metrics)})
    return Scorers(project, project.settings.eval.metrics)


@pytest.mark.parametrize(
    ("metrics", "names"),
    [
        (["Exact", "exact", {"check": "number", "weight": 2}], "exact number"),
        (["json_valid", "json"], "json_valid json json_fields"),
        ([{"pattern": "a"}, {"pattern": "b"}, {"pattern": "a"}], "pattern pattern_2"),
        ([{"pattern": "a"}, {"pattern": "b", "name": "pattern"}], "pattern_2 pattern"),
        (["a.py:f1", "b.py:f1", {"check": "json", "name": "same"}], "f1 f1_2 same"),
        (
            ["a.py:loss", "a.py:accuracy", "a.py:exact", "exact"],
            "loss_score accuracy_score exact_score exact",
        ),
    ],
)
def test_no_two_scores_share_a_name_with_each_other_or_with_what_a_run_records(tmp_path, metrics, names):
    assert project_at(tmp_path, {"eval.metrics": metrics}).settings.eval.score_names == names.split()


def test_a_rule_has_one_value_as_a_metric_and_as_a_reward(tmp_path):
    (tmp_path / "s.py").write_text("def size(prompt, completion): return len(prompt + completion)")
    rules = ["exact", "number", "json", "json_valid", "json_fields", {"pattern": "^So"}, "s.py:size"]
    row, completion = case('{"a": 1, "b": 2}'), 'So {"a": 0, "b": 2}'
    scores = scorers_of(tmp_path, *rules).score(row, completion)
    assert scores == dict(exact=0, number=1, json=0, json_valid=1, json_fields=0.5, pattern=1, size=20)
    for rule, score in zip(rules, scores.values(), strict=True):
        project = project_at(tmp_path, {"grpo.rewards": [rule]})
        assert RuleRewards(project, project.settings.grpo.rewards).reward(row, completion) == score


def test_a_missing_reference_is_not_the_text_none(tmp_path):
    with pytest.raises(WorkbenchError, match=r"d\.jsonl:3: has no reference"):
        scorers_of(tmp_path, "exact").score(case(None), "None")
    assert scorers_of(tmp_path, "json_valid").score(case(None), "{}") == {"json_valid": 1}


def test_a_failing_function_gives_its_line_and_its_prints_stay_out_of_the_output(tmp_path, capfd):
    (tmp_path / "s.py").write_text("def f(completion):\n    print('seen')\n    return 1 / len(completion)")
    with pytest.raises(WorkbenchError, match=r"s\.py:f: raised ZeroDivisionError.* d\.jsonl:3") as raised:
        scorers_of(tmp_path, "s.py:f").score(case("1"), "")
    assert raised.value.fix == "Correct line 3 of s.py."
    assert capfd.readouterr() == ("", "seen\n")


def test_a_comparison_that_runs_out_of_time_scores_0_and_names_its_row(tmp_path, monkeypatch, capsys):
    def too_slow(completion, reference):
        raise TimeoutError("too slow")

    monkeypatch.setitem(scorers._COMPARISONS, "math", too_slow)
    assert scorers_of(tmp_path, "math").score(case("1"), "1") == {"math": 0}
    assert "d.jsonl:3: too slow" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (" JSON", {"check": "json"}),
        ("my dir/s.py:f", {"function": "my dir/s.py:f"}),
        (r"pattern:#### \d{2}", {"pattern": r"#### \d{2}"}),
        ('{pattern: "a: b", name: n}', {"pattern": "a: b", "name": "n"}),
    ],
)
def test_a_metric_flag(text, values):
    assert parse_metric(text).model_dump(exclude_defaults=True) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exatc", "did you mean exact"), ("s.py", "file.py:name"), ("pattern:(", "regular expression"),
        ("{regex: a}", "unknown key regex"), ("{pattern: a, name: loss}", "another name"), ("{a", "--metric"),
    ],
)  # fmt: skip
def test_a_wrong_metric_flag(text, message):
    with pytest.raises(WorkbenchError, match=message):
        parse_metric(text)


ROWS = [
    ScoredRow(file="é.csv", line=2, completion="a\n\u2028\x85\ud800\\ud800", scores={"exact": 1}, cut=True),
    ScoredRow(file="é.csv", line=3, reference="", scores={"exact": 0}, loss=1.0, tokens=1),
    ScoredRow(file="é.csv", line=4, loss=0.1, tokens=9),
]


def test_rows_come_back_as_written_and_their_loss_is_a_mean_over_tokens(tmp_path):
    write_rows(tmp_path / "p.jsonl", ROWS)
    assert len((tmp_path / "p.jsonl").read_text("utf-8").splitlines()) == 3
    assert read_rows(tmp_path / "p.jsonl") == ROWS
    assert (mean_scores(ROWS), mean_loss(ROWS), mean_loss(ROWS[:1])) == ({"exact": 0.5}, 0.19, None)


def test_a_loss_that_is_not_finite_is_null_in_the_file_and_still_spoils_the_mean():
    line = ScoredRow(file="a", line=1, loss=math.inf, tokens=2).to_line()
    assert json.loads(line)["loss"] is None
    assert math.isnan(mean_loss([*ROWS, ScoredRow.from_line(line)]))


def test_a_cut_last_line_is_passed_over_only_in_an_unfinished_file(tmp_path):
    (tmp_path / "p.jsonl").write_text(ROWS[1].to_line() + ROWS[2].to_line()[:-9], "utf-8")
    assert read_rows(tmp_path / "p.jsonl", unfinished=True) == [ROWS[1]]
    with pytest.raises(WorkbenchError, match=r"p\.jsonl:2: is not a row"):
        read_rows(tmp_path / "p.jsonl")


def test_models_are_compared_by_the_scores_that_both_have_in_some_row():
    def rows(*scores):
        return [ScoredRow(file="a", line=line, scores=each) for line, each in enumerate(scores)]

    assert comparable_scores(rows({"a": 1}, {"b": 0}), rows({}, {"a": 1, "b": 1})) == ["b"]


def answered(metric, *answers):
    return [
        ScoredRow(file="a", line=line, reference=reference, completion=completion, scores={metric: 0})
        for line, (reference, completion) in enumerate(answers)
    ]


def test_precision_recall_and_confusions():
    answers = [("a", " a\n")] * 3 + [("a", "b"), ("b", "b"), ("b", "a"), ("b", "a"), ("c", "C")]
    report = class_report(answered("exact", *answers))
    assert report.classes == [
        ClassScore("a", rows=4, predicted=5, precision=3 / 5, recall=3 / 4),
        ClassScore("b", rows=3, predicted=2, precision=1 / 2, recall=1 / 3),
        ClassScore("c", rows=1, predicted=0, precision=None, recall=0),
    ]
    assert report.confusions == [Confusion("b", "a", 2), Confusion("a", "b", 1), Confusion("c", None, 1)]


@pytest.mark.parametrize(
    ("metric", "answers"),
    [
        ("number", [("0", "It is 0."), ("0.0", "0"), ("1", "1.0"), ("1", "say 0")]),
        ("json", [("[0]", "[ 0 ]"), ("[0.0]", "[0]"), ("[false]", "So [false]"), ("[false]", "[0]")]),
    ],
)  # fmt: skip
def test_classes_are_matched_as_the_score_matches_them(metric, answers):
    assert [each.recall for each in class_report(answered(metric, *answers)).classes] == [1, 0.5]


def test_there_is_no_table_unless_a_few_references_recur_and_can_be_matched():
    assert class_report([]) is None
    assert class_report(answered("exact", *[("a", "a")] * 9)) is None
    assert class_report(answered("exact", *[(str(n), "1") for n in range(9)])) is None
    assert class_report(answered("exact", *[(str(n % 21), "1") for n in range(99)])) is None
    assert class_report(answered("own", *[("a", "It is a."), ("b", "It is b.")] * 2)) is None
