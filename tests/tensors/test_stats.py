"""Against exact arithmetic, and against torch in float64."""

import math
import statistics
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.tensors.support import assert_describes, rows_of
from workbench import parameter_overview
from workbench.tensors.elements import ELEMENTS
from workbench.tensors.measure import PIECE
from workbench.tensors.stats import CHUNK, Stats, summarise


def described(tensor):
    return parameter_overview({"x": tensor}).as_dict()["tensors"][0]


@pytest.mark.parametrize("name", ELEMENTS)
@given(data=st.binary(min_size=8, max_size=160))
def test_any_bits_agree_with_exact_arithmetic(name, data):
    raw = torch.frombuffer(bytearray(data[: len(data) // 8 * 8]), dtype=torch.uint8)
    tensor = raw % 2 == 1 if name == "bool" else raw.view(getattr(torch, name))
    values = (tensor.double() if tensor.is_floating_point() else tensor).tolist()
    finite = [Fraction(value) for value in values if math.isfinite(value)]
    row = described(tensor)
    assert (row["dtype"], row["zeros"]) == (name, values.count(0))
    assert (row["nan"], row["inf"]) == (sum(map(math.isnan, values)), sum(map(math.isinf, values)))
    if finite:
        tolerance = max(1e-13 * float(max(map(abs, finite))), 5e-324)
        assert (row["min"], row["max"]) == (min(finite), max(finite))
        assert abs(row["mean"] - float(statistics.mean(finite))) <= tolerance
        assert abs(row["std"] - statistics.pstdev(finite)) <= tolerance


@given(st.lists(st.lists(st.floats(), max_size=5), min_size=1, max_size=6))
def test_parts_merge_into_the_whole(parts):
    merged = Stats()
    for part in parts:
        merged = merged.merge(summarise(np.array(part, float)))
    finite = [Fraction(value) for part in parts for value in part if math.isfinite(value)]
    assert (merged.count, merged.finite) == (sum(map(len, parts)), len(finite))
    if finite:
        tolerance = max(1e-13 * float(max(map(abs, finite))), 1e-322)
        assert abs(merged.mean - float(statistics.mean(finite))) <= tolerance
        assert abs(merged.std - statistics.pstdev(finite)) <= tolerance


def test_bf16_is_not_summed_in_bf16():
    row = described(torch.ones(768, dtype=torch.bfloat16))
    assert (row["dtype"], row["mean"], row["std"]) == ("bfloat16", 1, 0)
    matrix = torch.randn(768, 768, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert_describes(described(matrix), matrix)


@pytest.mark.parametrize("count", [100, CHUNK + 1, PIECE + CHUNK + 3])
@pytest.mark.parametrize(
    ("dtype", "centre", "spread"),
    [
        (torch.float32, 1000, 0.001),
        (torch.float64, 1000, 0.001),
        (torch.bfloat16, 3.3e38, 2e36),
        (torch.bfloat16, 0, 5e37),
        (torch.float16, 60000, 100),
    ],
)
def test_hard_cases_agree_to_a_billionth_of_their_spread(tmp_path, dtype, centre, spread, count):
    noise = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
    tensor = (centre + spread * noise.clamp(-4, 4)).to(dtype)
    save_file({"x": tensor}, tmp_path / "x.safetensors")
    row, exact = rows_of(tmp_path / "x.safetensors")["x"], tensor.double().numpy()
    assert row["std"] == pytest.approx(exact.std(), rel=1e-9)
    assert row["mean"] == pytest.approx(exact.mean(), rel=0, abs=1e-9 * exact.std())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2])
def test_one_odd_value_is_found_at_any_edge(tmp_path, dtype):
    tensor = torch.randn(PIECE + CHUNK + 7, generator=torch.Generator().manual_seed(0))
    odd = [math.nan, math.inf, -0.0, -math.inf, 900, -900]
    tensor[[0, CHUNK - 1, CHUNK, PIECE - 1, PIECE + 1, -1]] = torch.tensor(odd)
    tensor[2 * CHUNK : 3 * CHUNK] = math.nan
    save_file({"x": tensor.to(dtype)}, tmp_path / "x.safetensors")
    assert_describes(rows_of(tmp_path / "x.safetensors")["x"], tensor.to(dtype))


def test_a_long_constant_has_no_spread():
    row = described(torch.full((3 * CHUNK + 5,), 0.1, dtype=torch.float64))
    assert (row["mean"], row["std"]) == (0.1, 0)
