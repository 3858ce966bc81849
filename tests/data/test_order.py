from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.data.order import Order, hold_out

SEEDS = st.integers(0, 2**32 - 1)


def drawn(sizes, weights, length, seed=0, together=False):
    order = Order(sizes, weights, length, seed, together)
    return [order[position] for position in range(length)]


@given(st.integers(1, 30), st.integers(1, 100), SEEDS)
def test_every_example_comes_once_before_any_comes_twice(size, length, seed):
    order = drawn([size], [1], length, seed)
    for start in range(0, length, size):
        epoch = order[start : start + size]
        assert len(set(epoch)) == len(epoch) and set(epoch) <= set(range(size))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 90), SEEDS)
def test_global_sample_mapping_changes_the_order_and_not_the_examples(sizes, length, seed):
    assert sorted(drawn(sizes, sizes, length, seed, True)) == sorted(drawn(sizes, sizes, length, seed))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), SEEDS)
def test_sources_weighted_by_size_are_one_data_set(sizes, seed):
    assert sorted(drawn(sizes, sizes, sum(sizes), seed)) == list(range(sum(sizes)))


@given(st.lists(st.sampled_from([0.1, 0.7, 1, 3]), min_size=2, max_size=4), st.integers(1, 200))
def test_every_start_of_a_run_has_the_stated_mix(weights, length):
    counts = Counter(index // 5 for index in drawn([5] * len(weights), weights, length))
    for source, weight in enumerate(weights):
        assert abs(counts[source] - length * weight / sum(weights)) <= len(weights) / 2


def test_epochs_mix_only_when_shuffled_together():
    apart, together = drawn([50], [1], 150), drawn([50], [1], 150, together=True)
    assert apart[:50] != apart[50:100] and len(set(together[:50])) < 50
    assert apart != drawn([50], [1], 150, seed=1) and together != drawn([50], [1], 150, 1, True)


@pytest.mark.parametrize("together", [False, True])
def test_a_position_can_be_asked_for_out_of_turn(together):
    order = Order([7, 3], [1, 2], 60, 5, together)
    assert [order[position] for position in reversed(range(60))][::-1] == drawn(
        [7, 3], [1, 2], 60, 5, together
    )


def test_the_order_is_the_same_in_every_release():
    assert drawn([6], [1], 12) == [3, 4, 0, 5, 1, 2, 1, 4, 3, 2, 0, 5]
    assert drawn([6], [1], 12, together=True) == [5, 0, 1, 2, 2, 5, 0, 3, 4, 4, 1, 3]
    assert hold_out(20, 0.2, 0)[1].tolist() == [2, 3, 10, 16]


@given(st.integers(0, 200), st.floats(0, 0.99), SEEDS)
def test_holding_out_leaves_both_sides_something(count, fraction, seed):
    kept, held = hold_out(count, fraction, seed)
    assert sorted(np.concatenate([kept, held])) == list(range(count))
    assert bool(len(held)) == (count > 1 and fraction > 0) and bool(len(kept)) == (count > 0)
    assert abs(len(held) - count * fraction) <= 1
