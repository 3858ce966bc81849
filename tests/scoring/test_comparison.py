"""The paired comparison, and how often its interval covers the true difference."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from workbench.errors import WorkbenchError
from workbench.scoring.comparison import compare
from workbench.scoring.intervals import jackknife_interval, score_interval, t_quantile, tango_interval
from workbench.scoring.rows import ScoredRow


def scored(scores, model=""):
    return [ScoredRow(model=model, file="a", line=n, scores={"s": score}) for n, score in enumerate(scores)]


def with_losses(losses, tokens):
    rows = enumerate(zip(losses, tokens, strict=True))
    return [ScoredRow(file="a", line=line, loss=loss, tokens=count) for line, (loss, count) in rows]


def test_rows_are_paired_by_their_place_and_the_verdict_follows_the_interval():
    new, old = scored([1] * 12 + [0] * 2 + [1] * 36, "new"), scored([0] * 12 + [1] * 38 + [0], "old")
    low, high = tango_interval(12, 2, 50)
    assert compare(new, old[::-1], "s").to_json() == dict(
        model="new", against="old", metric="s", difference=pytest.approx(0.2), low=low, high=high,
        better=12, worse=2, rows=50, verdict="better",
    )  # fmt: skip
    mirrored = compare(old, new, "s")
    assert (mirrored.low, mirrored.high, mirrored.verdict) == (-high, -low, "worse")
    assert compare(new[9:], old, "s").verdict == "within noise"
    with pytest.raises(WorkbenchError, match="no row in common"):
        compare(new, old, "loss")


def test_examples_from_one_line_are_paired_in_order():
    first, second = ([replace(row, line=1) for row in scored(each)] for each in ([1, 0, 1], [0, 0, 1]))
    comparison = compare(first, second, "s")
    assert (comparison.rows, comparison.better, comparison.worse) == (3, 1, 0)


def test_models_that_agree_on_every_row_may_still_differ_on_others():
    comparison = compare(scored([1] * 50), scored([1] * 50), "s")
    wilson = 1.959964**2 / (50 + 1.959964**2)  # of 0 in 50
    assert (comparison.low, comparison.high) == pytest.approx((-wilson, wilson))
    assert comparison.verdict == "within noise"


def test_the_loss_is_weighted_by_tokens_and_lower_is_better():
    tokens = [1, 9] * 20
    new, old = with_losses([2.0, 1.0] * 20, tokens), with_losses([1.0, 2.0] * 20, tokens)
    comparison = compare(new, old, "loss")
    assert comparison.difference == pytest.approx(-0.8)
    assert (comparison.better, comparison.worse, comparison.verdict) == (20, 20, "better")
    assert compare(new, new, "loss").verdict == "within noise"


@pytest.mark.parametrize(
    ("losses", "tokens", "verdict", "has_interval"),
    [
        ([0.5], [2], "within noise", False),
        ([0.5, math.nan, 0.5], [2, 2, 2], "not comparable", False),
        ([0.5, math.inf, 0.5], [2, 2, 2], "not comparable", False),
        ([0.5, 0.5, 0.5], [2, 3, 2], "not comparable", True),
    ],
)
def test_no_verdict_rests_on_one_row_a_diverged_model_or_another_tokenizer(
    losses, tokens, verdict, has_interval
):
    result = compare(with_losses(losses, tokens), with_losses([1.0] * 3, [2] * 3), "loss").to_json()
    assert (result["verdict"], result["low"] is not None) == (verdict, has_interval)


def test_student_s_percentiles_are_those_of_the_tables():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 5: 2.571, 10: 2.228, 49: 2.010, 1000: 1.962}
    assert {degrees: t_quantile(degrees) for degrees in table} == pytest.approx(table, rel=2e-3)


def test_tango_s_interval_leaves_out_0_exactly_when_mcnemar_s_test_rejects():
    for gained in range(1, 25):
        for lost in range(25):
            rejects = (gained - lost) / math.sqrt(gained + lost) > 1.959964
            assert (tango_interval(gained, lost, 50)[0] > 0) == rejects


def test_the_short_side_of_a_loss_s_interval_is_the_jackknife_done_by_hand():
    rng = np.random.default_rng(0)
    values, weights = rng.lognormal(size=(50, 2)), rng.integers(1, 60, (50, 2))

    def difference(kept):
        first, second = np.average(values[kept], 0, weights[kept])
        return first - second

    left_out = np.array([difference(np.arange(50) != row) for row in range(50)])
    error = math.sqrt(49 / 50 * ((left_out - left_out.mean()) ** 2).sum())
    sides = np.abs(np.array(jackknife_interval(values, weights)) - difference(slice(None)))
    assert sides.min() == pytest.approx(2.009575 * error)


def exact_coverage(rows, gaining, losing, interval=cache(tango_interval)):  # noqa: B008
    """Add up the multinomial probability of every outcome whose interval covers the truth."""
    covered = 0.0
    for gained in range(rows + 1):
        for lost in range(rows + 1 - gained):
            ways = math.comb(rows, gained) * math.comb(rows - gained, lost)
            chance = ways * gaining**gained * losing**lost * (1 - gaining - losing) ** (rows - gained - lost)
            if chance > 1e-8:
                low, high = interval(gained, lost, rows)
                covered += chance * (low <= gaining - losing <= high)
    return covered


@pytest.mark.parametrize("rows", [50, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("differing", [0.12, 0.2, 0.3, 0.5, 0.8])
def test_coverage_for_rows_that_are_right_or_wrong(rows, differing):
    for share_gained in (0.5, 0.6, 0.75, 0.9, 1):
        assert 0.93 <= exact_coverage(rows, differing * share_gained, differing * (1 - share_gained)) <= 0.97


@pytest.mark.parametrize("differing", [0.01, 0.04, 0.08])
def test_where_hardly_a_row_differs_the_interval_errs_on_the_wide_side(differing):
    for share_gained in (0.5, 0.75, 1):
        assert exact_coverage(50, differing * share_gained, differing * (1 - share_gained)) >= 0.93


def fields(rng, rows):
    return score_interval(rng.binomial(5, [0.9, 0.7], (rows, 2)) / 5), 0.2


def shares(rng, rows):
    return score_interval(rng.beta([1, 4], [3, 1], (rows, 2))), 1 / 4 - 4 / 5


def skewed_losses(rng, rows):
    """Training takes a random part off each row's loss, which is exponential."""
    before = rng.exponential(2, rows)
    losses = np.stack([before * rng.uniform(0.2, 1, rows), before], 1)
    return jackknife_interval(losses, rng.integers(3, 80, (rows, 1)).repeat(2, 1)), -0.8


def long_rows_gain_less(rng, rows):
    """The mean over tokens is far from the mean over rows."""
    tokens = rng.choice([4, 40], rows)
    before = rng.lognormal(0, 1, rows)
    losses = np.stack([before - rng.gamma(4, 1 / tokens), before], 1)
    return jackknife_interval(losses, np.stack([tokens, tokens], 1)), -4 / 22


@pytest.mark.slow
@pytest.mark.parametrize("rows", [50, 200, 1000])
@pytest.mark.parametrize("draw", [fields, shares, skewed_losses, long_rows_gain_less])
def test_coverage_for_fractional_scores_and_for_losses(draw, rows):
    rng = np.random.default_rng(rows)
    results = [draw(rng, rows) for _ in range(2500)]
    assert 0.93 <= np.mean([low <= truth <= high for (low, high), truth in results]) <= 0.97
