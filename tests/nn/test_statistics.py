import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench.nn import statistics


@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    centre=st.sampled_from([0, 1, 1000]),
    cuts=st.lists(st.integers(0, 500), max_size=5),
)
def test_merged_moments_equal_float64_over_the_finite_values(seed, dtype, centre, cuts):
    values = torch.tensor(np.random.default_rng(seed).normal(centre, 0.001, 500)).to(dtype)
    values[[3, 77, 499]] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    parts = [statistics._moments(part) for part in values.tensor_split(sorted(cuts))]
    count, mean, squares, low, high = map(float, statistics._merge(torch.tensor(parts, dtype=torch.float64)))
    finite = values[values.isfinite()].double().numpy()
    assert (count, low, high) == (497, finite.min(), finite.max())
    assert (mean, (squares / count) ** 0.5) == pytest.approx(
        (finite.mean(), finite.std()), rel=1e-9, abs=1e-15
    )
