"""The verdict, --cast, --diff, and choosing rows."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.tensors.support import assert_describes, rows_of
from workbench.findings import Finding
from workbench.tensors.arrays import read_objects
from workbench.tensors.cast import Cast
from workbench.tensors.elements import numpy_dtype
from workbench.tensors.histogram import BINS, LEVELS, magnitudes
from workbench.tensors.measure import PIECE
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.rows import grouped, ordered
from workbench.tensors.survey import survey
from workbench.views.tensors.verdict import verdict


def surveyed(tensors, other=None, **options):
    found = survey(read_objects(tensors), other=other and read_objects(other), **options)
    return found, {row["name"]: row for row in found.document(found.rows)["tensors"]}


def said(found):
    return {finding.where: (finding.level, finding.message) for finding in found.findings}


@pytest.mark.parametrize(
    ("name", "tensor", "level"),
    [
        ("a.weight", torch.tensor([1, math.nan]), "error"),
        ("a.weight", torch.tensor([-math.inf]), "error"),
        ("a.weight", torch.zeros(3, 3), "error"),
        ("a.weight", torch.zeros(0), "error"),
        ("a.lora_B.weight", torch.zeros(3, 3), "warning"),
        ("cache", torch.zeros(0, 3), "note"),
        ("a.bias", torch.zeros(3), None),
        ("token_type_ids", torch.zeros(2, 3, dtype=torch.long), None),
    ],
)
def test_what_is_an_error(name, tensor, level):
    found, _ = surveyed({name: tensor, "sound": torch.ones(2, 2)})
    assert [(finding.where, finding.level) for finding in found.findings] == [(name, level)] * bool(level)
    assert found.has_errors == (level == "error")


@pytest.mark.parametrize("spelling", ["fp16", "BFloat16", "float8", "e5m2"])
def test_cast_counts_equal_a_real_casts_at_every_edge(spelling):
    cast = Cast.to(spelling)
    # Every power of two and rounding tie of these dtypes has at most 12 bits of mantissa.
    bits = np.arange(1, 1 << 21, dtype=np.uint32) << 11
    values = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        result = values.astype(numpy_dtype(cast.element.name)).astype(np.float32)
    row = surveyed({"x": values}, cast=cast)[1]["x"]
    assert row["overflow"] == np.sum(np.isfinite(values) & ~np.isfinite(result)) > 0
    assert row["underflow"] == np.sum((values != 0) & (result == 0)) > 0


def test_overflow_is_an_error_and_underflow_a_warning():
    tensors = {"big": torch.tensor([7e4]), "small": torch.tensor([1e-9, 0]), "ids": torch.tensor([10**6])}
    found, _ = surveyed(tensors, cast=Cast.to("fp16"))
    assert {name: level for name, (level, _) in said(found).items()} == {"big": "error", "small": "warning"}


@given(st.integers(0, 1000), st.sampled_from([torch.float32, torch.bfloat16, torch.int32]), st.booleans())
def test_relative_change_is_the_ratio_of_norms(seed, dtype, is_transposed):
    a, b = torch.randn(2, 9, 9, generator=torch.Generator().manual_seed(seed)) * 5
    a[:4] = b[:4]
    a = (a.t() if is_transposed else a).to(dtype)
    row = surveyed({"x": a}, {"x": b})[1]["x"]
    assert row["relative_change"] == pytest.approx(
        ((a.double() - b).norm() / b.double().norm()).item(), rel=1e-12
    )
    assert row["changed"] == (a.double() != b).sum()


def test_diff_pairs_elements_across_pieces_and_layouts(tmp_path):
    b = torch.randn(PIECE // 1000 + 9, 1000, generator=torch.Generator().manual_seed(0))
    a = b.t().contiguous().t()
    a[-1, -2] += 1
    torch.save({"x": a}, tmp_path / "a.pt")
    save_file({"x": b}, tmp_path / "b.safetensors")
    row = rows_of(tmp_path / "a.pt", other=open_checkpoint(tmp_path / "b.safetensors"))["x"]
    assert row["changed"] == 1
    assert row["relative_change"] == pytest.approx(
        ((a.double() - b).norm() / b.double().norm()).item(), rel=1e-12
    )


def test_diff_says_what_did_not_move_is_missing_or_is_reshaped():
    weight, mask = torch.tensor([0.1, 0.7]), torch.tensor([-math.inf, math.nan, 1])
    mine = {
        "wte": weight,
        "mask": mask,
        "half": weight.bfloat16(),
        "new": weight + 1,
        "grown": torch.ones(3),
        "bias": torch.ones(1),
        "spoilt": torch.tensor([math.nan]),
    }
    theirs = {
        "wte": weight,
        "mask": mask,
        "half": weight.clone(),
        "old": weight + 2,
        "grown": torch.ones(2),
        "bias": torch.zeros(1),
        "spoilt": torch.ones(1),
    }
    found, rows = surveyed({"transformer": mine, "lm_head": weight}, theirs)
    assert {name.removeprefix("transformer."): message for name, (_, message) in said(found).items()} == {
        "wte": "did not move",
        "lm_head": "did not move",
        "mask": "did not move",
        "half": "did not move, but for rounding from fp32",
        "new": "missing from the other checkpoint",
        "old": "missing here, but in the other checkpoint",
        "grown": "reshaped from [2] to [3]",
        "spoilt": "holds NaN",
        "": "compared transformer.NAME with the other's NAME",
    }
    assert rows["transformer.half"]["changed"] == 2
    assert rows["transformer.new"]["relative_change"] is None
    assert rows["transformer.bias"]["relative_change"] == math.inf
    assert math.isnan(rows["transformer.spoilt"]["relative_change"])


@pytest.mark.parametrize(
    ("mine", "theirs", "paired"),
    [
        (["module.a.w", "module.b.w"], ["state_dict.a.w", "state_dict.b.w"], 2),
        (["a.w", "b.w"], ["_orig_mod.a.w", "_orig_mod.b.w"], 2),
        (["layers.0.w", "layers.0.b"], ["layers.1.w", "layers.1.b"], 0),
        (["encoder.w", "encoder.b"], ["decoder.w", "decoder.b"], 0),
        (["a.w", "b.w"], ["a.w", "c.w"], 1),
    ],
)
def test_diff_looks_through_wrappers_only(mine, theirs, paired):
    found, _ = surveyed(*({name: torch.ones(1) for name in names} for names in (mine, theirs)))
    assert sum(row.measures.change is not None for row in found.rows) == paired


def test_findings_share_a_line_by_their_code_and_not_by_their_words():
    mine = {name: torch.ones(size) for name, size in {"a": 2, "b": 2, "c": 3}.items()}
    found, _ = surveyed(mine, {name: torch.ones(1) for name in mine})
    found.findings.extend(Finding("error", name, f"words for {name}", code="same") for name in "vwxyz")
    found.findings.extend(Finding("note", name, "no code") for name in "pq")
    assert [line.plain for line in verdict(found)][1:] == [
        "error: words for v: v, w, x and 2 more",
        "warning: reshaped from [1] to [2]: a, b",
        "warning: reshaped from [1] to [3]: c",
        "note: no code: p",
        "note: no code: q",
        "✗ 5 errors",
    ]


def test_a_group_has_the_statistics_of_its_tensors_together():
    experts = torch.randn(12, 2, 5, generator=torch.Generator().manual_seed(0)) + torch.arange(12).view(
        12, 1, 1
    )
    tensors = {f"h.{index // 4}.expert_{index % 4}.w1": expert for index, expert in enumerate(experts)}
    found, _ = surveyed(tensors | {"ln_1.w": torch.ones(2), "ln_2.w": torch.ones(2)})
    group, *norms = found.document(grouped(found.rows))["tensors"]
    assert (group["name"], group["shape"], group["tensors"]) == ("h.*.expert_*.w1", (2, 5), 12)
    assert_describes(group | {"shape": experts.shape}, experts)
    assert [norm["name"] for norm in norms] == ["ln_1.w", "ln_2.w"]


def test_filtering_and_sorting():
    tensors = {
        "h.10.q": torch.ones(1),
        "h.2.q": torch.full((1,), 3),
        "h.2.k": torch.ones(0),
        "x[0]": torch.zeros(1),
    }
    found, rows = surveyed(tensors)
    assert list(rows) == ["h.2.k", "h.2.q", "h.10.q", "x[0]"]
    assert [row.name for row in ordered(found.rows, "mean", True)] == ["h.2.q", "h.10.q", "x[0]", "h.2.k"]
    assert list(surveyed(tensors, patterns=["H.*.q", "x[0]"])[1]) == ["h.2.q", "h.10.q", "x[0]"]


def test_histograms_equal_numpys():
    values = np.random.default_rng(0).normal(size=5000).astype(np.float32) * np.float32(3e4)
    found, _ = surveyed({"x": np.append(values, np.float32([np.nan, 0]))}, histograms=True)
    counts = np.histogram(np.append(values, 0), BINS)[0]
    assert list(found.rows[0].measures.histogram) == np.ceil(LEVELS * counts / counts.max()).tolist()
    counted = magnitudes([found.rows[0].tensor], Cast.to("fp16"), lambda: False)
    exponents, counts = np.unique(np.floor(np.log2(np.abs(values.astype(float)))), return_counts=True)
    assert counted.by_exponent == dict(zip(exponents, counts, strict=True))
    assert counted.overflow == torch.from_numpy(values).half().isinf().sum()
