"""Evaluations in the dashboard: their charts, their rows, the rows that flipped, and sweeps."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli import call
from tests.folders import add_steps, busy_run, live_run, resumed
from tests.tui.driving import drive
from tests.tui.scored import evaluate, row, scored_run, trial
from workbench.runs import lines
from workbench.runs.curves import Curves
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.views import charts, differences, evaluations, held_out
from workbench.views.palette import DARK
from workbench.views.plot import DrawnPlot

HISTORY = {0: range(11), 10: [2, 3, 4, 7, 9], 20: [3, 7], 30: [3, 5, 7]}
TEXTS = st.lists(st.sampled_from(["a", "cat", "12", " ", " ", "\n", ",", "字", "é"]), max_size=25).map(
    "".join
)


def bracketed(first, second):
    pairs = zip((first, second), differences.differences(first, second), strict=True)
    return [differences.marked(text, spans, "").plain for text, spans in pairs]


@pytest.mark.parametrize(
    "expected",
    [
        ('{"age": ⟦31⟧, "city": "Oslo"}', '{"age": ⟦13⟧, "city": "Oslo"}'),
        ("the⟦ red⟧ cat sat", "the cat sat"),
        ("yes", "yes⟦↵\n⟧"),
        ("⟦one, two⟧ end", "⟦three, four⟧ end"),
        ("我喜欢⟦猫⟧", "我喜欢⟦狗⟧"),
        ("", "⟦all⟧"),
        ("same", "same"),
    ],
)
def test_differences_are_marked_without_colour(expected):
    assert bracketed(*(re.sub("[⟦⟧↵]", "", text) for text in expected)) == list(expected)


@given(TEXTS, TEXTS, st.sampled_from([2, 1000]))
def test_what_is_not_marked_is_the_same_in_both_texts(first, second, max_words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(differences, "MAX_WORDS", max_words)
        shown = bracketed(first, second)
    assert [re.sub("[⟦⟧↵]", "", text) for text in shown] == [first, second]
    assert re.sub("⟦[^⟧]*⟧", "", shown[0]) == re.sub("⟦[^⟧]*⟧", "", shown[1])
    assert ("⟦" in "".join(shown)) == (first != second)


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.5, 1])] * 2), min_size=1, max_size=12))
def test_lost_rows_come_first_then_gained_ones_then_the_worst(scores):
    rows, against = ([row(n, scores={"f": pair[side]}) for n, pair in enumerate(scores)] for side in (0, 1))
    listing = held_out.list_rows(rows, against[::-1], [])
    lost = sorted((now - before, now, n) for n, (now, before) in enumerate(scores) if now < before)
    gained = sorted((before - now, now, n) for n, (now, before) in enumerate(scores) if now > before)
    same = sorted((now, n) for n, (now, before) in enumerate(scores) if now == before)
    assert [listed.row.line for listed in listing.rows] == [each[-1] for each in (*lost, *gained, *same)]
    assert listing.flips().startswith(f"{len(lost)} lost, {len(gained)} gained")


def test_only_the_same_rows_are_compared_and_only_a_share_is_called_wrong():
    rows = [row(1, False), row(2, False), row(3, loss=math.nan)]
    listing = held_out.list_rows(rows, [row(1), row(2, prompt="edited since")], [])
    assert [listing.outcome(listed) for listed in listing.rows] == ["▼ lost", "✗ wrong", "✓ right"]
    assert listing.flips().startswith("1 lost, 0 gained of 1 shared")
    assert held_out.list_rows(rows, [], ["loss"]).rows[0].row.line == 3
    points = held_out.list_rows([row(1, scores={"stars": 5}), row(2, scores={"stars": 0})], [], [])
    assert (points.counts(), points.outcome(points.rows[0]), points.rows[0].row.line) == (["2 rows"], "", 2)


@pytest.mark.parametrize("filler", ["so ", "猫", "\x1b", "é"])
def test_a_cell_shows_the_difference_however_wide_the_characters_before_it(filler):
    for count in range(60):
        cell = held_out.glimpse(filler * count + " 1 more", filler * count + " 2 more", "red", DARK, 20)
        cell.truncate(20, overflow="ellipsis")
        assert "⟦1" in cell.plain


def test_long_names_and_a_shared_instruction_give_way_to_what_tells_rows_apart(tmp_path):
    attempts = [live_run(tmp_path, f"a-run-with-a-name-that-goes-on-and-on-{end}") for end in ("one", "two")]
    for score, attempt in enumerate(attempts):
        scores = {"exact": score} | {f"score_{index}": 0.123 for index in range(6)}
        prompts = {line: f"Reply with the person's age and city. Ada{line} is here" for line in (1, 2)}
        evaluate(attempt, 0, [row(line, prompt=prompt, scores=scores) for line, prompt in prompts.items()])

    async def script(user):
        await user.after("9", "▼ lost …Ada1 is here", "-two at step 0: 2 lost, 0 gained · -1 · within noise")
        await user.sees("people.jsonl:1 · exact 0 · score_0 0.123 · score_1 0.123 · …")
        await user.after("enter", "score_5 0.123 · loss 0.125")

    drive(script, *attempts)


@pytest.mark.parametrize("axis", charts.AXES)
def test_a_score_has_its_own_chart_from_the_baseline_with_the_best_step_marked(tmp_path, axis):
    run = Curves(RunReader(scored_run(tmp_path, "a", HISTORY).run))
    assert evaluations.charted(run)[:5] == ["loss", "eval_loss", "eval_exact", "grad_norm", "lr"]
    assert evaluations.points(run, "eval_exact", axis)[2].tolist() == [0, 0.5, 0.8, 0.7]
    drawn = DrawnPlot(charts.chart("eval_exact", [run], run, charts.ChartOptions(axis=axis), DARK), 66, 12)
    assert drawn.glyphs[drawn.rows - 1, 0] == "●"
    assert drawn.glyphs[0, drawn.column_of(run.axis(axis)[19])] == "★"


def test_the_view_follows_a_run_from_its_baseline_and_through_a_resume(tmp_path):
    attempt = live_run(tmp_path, changes={"eval.best_by": "exact"})

    async def script(user):
        await user.after("9 left right b m c c c enter", "Waiting for the first evaluation")
        evaluate(attempt, 0, [row(1), row(2, False), row(3, False)])
        await user.sees("baseline · exact 0.333 · 2 of 3 wrong", 'completion {"age": ⟦99⟧, "city": "Pune"}')
        await user.after("1 down down left", "eval exact", "0.333")
        await user.press("9")
        add_steps(attempt, [2.0, 1.0])
        evaluate(attempt, 2, [row(1), row(2), row(3, False, cut=True)])
        await user.sees("step 2 · exact", "1 of 3 wrong · 1 cut short", "jsonl:3", "✂ cut short at the token")
        await user.after("c", "against baseline: 0 lost, 1 gained", 'baseline {"age": ⟦99⟧')
        await user.after("down left", "baseline · exact", "no rows to compare with", "jsonl:3")
        await user.after("escape c c slash l i m a enter", "step 2", "1 found", "jsonl:1", but="Kobe")
        again = resumed(attempt, 1)
        add_steps(again, [1.0], first=2)
        evaluate(again, 2, [row(1, False), row(2), row(3)])
        await user.after("escape", "▌✗ wrong Ada1", but="cut short")
        await user.after("d m", "loss 0.75 · 3 rows", but="⟦")
        attempt.run.evaluation(0).write_text("{")
        await user.after("left", "step-0.jsonl:1: is not a row of predictions")

    drive(script, attempt)


def test_long_and_odd_texts_keep_their_difference_in_view(tmp_path):
    attempt = live_run(tmp_path)
    filler = "so\n" + "and so on " * 3000
    texts = {"prompt": f"{filler}[/red]\x1b[2J why?", "reference": f"{filler}yes {filler}"}
    evaluate(attempt, 0, [row(1, False, completion=f"{filler}no {filler}", cut=True, **texts)])
    fixed = [{"prompt": "p", "answer": "a", "cut": True}, {"prompt": "q", "answer": "b"}]
    fixed.append({"prompt": "r", "answer": "c", "cut": True, "limit": "time"})
    lines.append(attempt.samples, {"step": 1, "kind": "fixed", "samples": fixed})

    async def script(user):
        await user.after("9", r"[/red]\x1b[2J", "why?", "⏎ shows more", "cut short at the token limit")
        assert [user.screen.count(word) for word in ("⟦yes⟧", "⟦no⟧")] == [2, 2]
        await user.after("enter end", "(20,000 of 60,009", "characters)")
        await user.after(
            "escape 5", "p a ✂ cut short at the token limit", "c ✂ cut short to save time", but="b ✂"
        )

    drive(script, attempt)


def test_runs_without_scores_or_rows_say_what_to_do(tmp_path):
    old = busy_run(tmp_path, "old", done=50)
    unscored = live_run(tmp_path, "unscored")
    evaluate(unscored, 0, [row(line, completion=None, scores={}, loss=line / 4) for line in (1, 2)])

    async def script(user):
        await user.after("9", "an older wb did not keep", "wb eval run:old")
        await user.after("n", "loss 0.375 · 2 rows", "▌ 0.5 Ada2", "eval.metrics", "against old: no rows")

    drive(script, old, unscored)


def test_the_cursor_goes_from_evaluation_to_evaluation_and_on_to_their_rows(tmp_path):
    async def script(user):
        await user.after("down down left left left", "eval exact by step", "10 0.5")
        await user.after("enter", "step 10 · exact 0.5 · 5 of 10 wrong")
        await user.after("b", "step 20 ★ best")

    drive(script, scored_run(tmp_path, "a", HISTORY))


def test_a_sweep_opens_from_the_list_and_takes_in_new_trials(tmp_path):
    scored_run(tmp_path, "other", HISTORY)
    trial(tmp_path, 1, 1e-5, {0: range(11), 10: range(9)}, "it was behind")

    async def script(user):
        await user.sees("2 runs", "train.lr=1e-5")
        await user.after("home w", "eval exact by step", "grid-1 ■ dropped 10 0.2 1e-5", but="other")
        trial(tmp_path, 2, 1e-3, {0: range(11), 10: [1, 10]})
        await user.sees("▸ grid-2 ✓ finished 10 0.8 0.001", "train.lr ━1e-5 ━0.001")
        await user.after("9", "against train.lr=1e-5 at step 10: 1 lost, 7 gained", "▌▼ lost Ada10")

    drive(script, folder=tmp_path / "runs")


def test_a_diverged_trial_does_not_flatten_the_others_and_a_flat_score_has_no_star(tmp_path):
    diverged = trial(tmp_path, 1, 9.0, dict.fromkeys((0, 10, 20), range(11)), "it diverged")
    add_steps(diverged, [1e5], first=21)
    runs = [Curves(RunReader(each.run)) for each in (diverged, trial(tmp_path, 2, 1e-3, HISTORY))]

    def shown(front):
        arguments = "loss", runs, front, charts.ChartOptions(), DARK
        rows = DrawnPlot(charts.chart(*arguments), 60, 12).lines()
        return "".join(segment.text for line in rows for segment in line) + charts.legend(*arguments).plain

    assert [text in shown(runs[1]) for text in ("100k", "1.5┤", "9 (off scale)", "★")] == [0, 1, 1, 1]
    assert [text in shown(runs[0]) for text in ("100k", "1.5┤", "off scale", "★")] == [1, 0, 0, 0]


def test_watch_takes_a_sweeps_name_and_a_dropped_trial_is_no_failure(tmp_path, monkeypatch, capsys):
    diverged = trial(tmp_path, 1, 9.0, {0: range(11), 10: range(11)}, "it diverged")
    Outcome("failed", "the loss is not finite").write(diverged.outcome)
    trial(tmp_path, 2, 1e-3, HISTORY)
    code, out, _ = call(monkeypatch, capsys, tmp_path, "watch", "grid")
    assert (code, "grid-1 failed" in out, "grid-2 finished" in out) == (0, True, True)
    assert call(monkeypatch, capsys, tmp_path, "watch", "grid-1")[0] == 1
    code, _, err = call(monkeypatch, capsys, tmp_path, "watch", "nothing")
    assert (code != 0, "no run 'nothing'" in err) == (True, True)
