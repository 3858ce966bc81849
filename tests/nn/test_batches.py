import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from workbench.data.dataset import Example
from workbench.ds.plan import Plan
from workbench.nn.batches import split_micro_batches


@given(
    lengths=st.lists(st.integers(2, 300), min_size=1, max_size=40),
    ranks=st.integers(1, 5),
    micro=st.integers(1, 8),
    tokens=st.none() | st.integers(1, 1000),
    packed=st.booleans(),
)
def test_ranks_share_each_example_once_in_equally_many_micro_batches(lengths, ranks, micro, tokens, packed):
    examples = [Example(np.ones(n), np.ones(n), "rows", line) for line, n in enumerate(lengths)]
    plan = Plan("cpu", "fp32", False, ranks, 2, micro, 1, tokens)
    shares = [split_micro_batches(examples, plan, rank, packed) for rank in range(ranks)]
    groups = [group for share in shares for group in share]
    assert len({len(share) for share in shares}) == 1
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    loads = [sum(lengths[index] for group in share for index in group) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert (
            (sum(sizes) if packed else len(sizes) * max(sizes)) <= tokens if tokens else len(sizes) <= micro
        )


def test_packed_micro_batches_are_as_few_as_fit_and_of_even_size():
    lengths = [50, 40, 30, 20, 10, 10]
    examples = [Example(np.ones(n), np.ones(n), "rows", 1) for n in lengths]
    passes = split_micro_batches(examples, Plan("cpu", "fp32", False, 1, 2, 6, 1, 150), 0, packed=True)
    assert [sum(lengths[index] for index in group) for group in passes] == [80, 80]
