import argparse
import collections
import math
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cli import wb
from tests.tensors.support import (
    assert_describes,
    assert_holds,
    every_dtype,
    findings_of,
    mutated,
    rewrite_pickle,
    rows_of,
)
from workbench.errors import WorkbenchError
from workbench.tensors import pickles, strided
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.survey import survey


@pytest.fixture
def saved(tmp_path):
    def save(content, **options):
        torch.save(content, tmp_path / "x.pt", **options)
        return tmp_path / "x.pt"

    return save


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_every_dtype_is_read(saved, protocol):
    assert_holds(open_checkpoint(saved(every_dtype(), pickle_protocol=protocol)), every_dtype())


def test_nested_containers_give_dotted_names(saved):
    a, b, c, d, e = torch.rand(5, 3)
    b.remark = "an attribute makes torch pickle it another way"
    looped = {"w": d}
    looped["self"] = looped
    content = {
        "model": collections.OrderedDict(w=torch.nn.Parameter(a)),
        "optimizer": {"state": collections.defaultdict(dict, {0: {"m": b}}), "betas": (0.9, 0.99)},
        "list": [1, "two", [c], {3}, b"4", torch.float16, torch.Size([5])],
        "loop": looped,
        "a.b": e,
    }
    expected = {"model.w": a, "optimizer.state.0.m": b, "list.2.0": c, "loop.w": d, "a.b": e}
    checkpoint = open_checkpoint(saved(content))
    assert_holds(checkpoint, expected)
    assert not checkpoint.findings
    assert len(rows_of(saved({"a.b": a, "a": {"b": b}}))) == 2
    assert_holds(open_checkpoint(saved(a)), {"(root)": a})


def test_views_are_read_and_ties_count_once(saved):
    base = torch.randn(700, 900, generator=torch.Generator().manual_seed(0))
    tied = {"base": base, "same": base.detach(), "flat": base.view(-1), "transposed": base.t()}
    views = {
        "rows": base[3:5],
        "columns": base[:, 1:9:3],
        "diagonal": base.diagonal(),
        "wide": base[0].expand(4, -1),
    }
    checkpoint = open_checkpoint(path := saved(tied | views))
    assert_holds(checkpoint, tied | views)
    for name, row in rows_of(path).items():
        assert_describes(row, (tied | views)[name])
        assert row["tied_to"] == ("base" if name in tied and name != "base" else None)
    parameters = base.numel() + sum(view.numel() for view in views.values())
    assert survey(checkpoint).total() == {"tensors": 5, "parameters": parameters, "bytes": 4 * parameters}
    assert survey(checkpoint, patterns=["same"]).total()["parameters"] == base.numel()


class Counting:
    def fill(self, start, out):
        out[:] = np.arange(start, start + out.size)


@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from([0, 1, 2, 7, 5000, 300_000])), min_size=1, max_size=4
    ),
    st.data(),
)
def test_any_stretch_of_any_view(axes, data):
    shape, strides = zip(*axes, strict=True)
    expected = np.tensordot(strides, np.indices(shape), 1).ravel()
    start = data.draw(st.integers(0, math.prod(shape) - 1))
    out = np.empty(data.draw(st.integers(1, math.prod(shape) - start)), np.int64)
    strided.view(Counting(), axes).fill(start, out)
    assert out.tolist() == expected[start : start + out.size].tolist()


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_unknown_objects_are_listed_and_never_run(saved, tmp_path):
    content = {
        "w": torch.ones(2),
        "hook": MakesFolder(tmp_path / "ran"),
        "args": argparse.Namespace(lr=1),
        "sparse": torch.eye(2).to_sparse(),
        "complex": torch.ones(1, dtype=torch.cfloat),
    }
    findings = findings_of(saved(content))
    assert {where for _, where, _ in findings} == content.keys() - {"w"}
    assert ("warning", "hook", "skipped posix.mkdir") in findings
    assert not (tmp_path / "ran").exists()


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: (
            st.lists(inner)
            | st.lists(inner).map(tuple)
            | st.dictionaries(st.text() | st.integers(-9, 9), inner)
        ),
        max_leaves=8,
    ),
    st.integers(0, 5),
)
def test_plain_data_loads_as_pickle_loads_it(value, protocol):
    assert pickles.load(pickle.dumps([value, value], protocol), {}, pytest.fail) == [value, value]


def doubled(leaf, times):
    for _ in range(times):
        leaf = [leaf, leaf]
    return leaf


def test_limits_are_refused_by_name(saved, monkeypatch):
    for content, limit in [
        (doubled(torch.ones(1), 60), "1,000,000 tensors"),
        (doubled(torch.ones(1), 120), "100 levels"),
        (torch.ones(1).expand(2**50), "viewed elements"),
        ({"x" * 2000: {"y": torch.ones(1)}}, "characters in a name"),
    ]:
        with pytest.raises(WorkbenchError, match=limit):
            open_checkpoint(saved(content))
    assert list(rows_of(saved({"x": torch.ones(1), "numbers": doubled(1, 60)}))) == ["x"]
    monkeypatch.setattr(pickles, "MAX_OPERATIONS", 100)
    with pytest.raises(WorkbenchError, match="100 operations"):
        open_checkpoint(saved(list(range(200))))


@pytest.mark.parametrize(
    "data",
    [b"\x80\x02}r\xff\xff\xff\x7f.", b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."],
    ids=["a memo index of two billion", "a deeply nested key"],
)
def test_pickles_that_would_exhaust_the_standard_reader(saved, data):
    rewrite_pickle(path := saved({}), lambda _: data)
    assert findings_of(path) == {("error", str(path), "holds no tensors that wb can read")}


def test_a_tensor_larger_than_its_storage_is_refused(saved):
    rewrite_pickle(
        path := saved({"x": torch.ones(77)}), lambda data: data.replace(b"K\x4d\x85", b"K\x4e\x85")
    )
    with pytest.raises(WorkbenchError, match=r"shape \[78\] reaches past its 308 stored bytes"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02}", "pickle exhausted before seeing STOP"),
        (b"\x80\x02\x82\x01.", "it uses the operation EXT1"),
        (b"\x80\x02}(Nu.", "its pickle is malformed"),  # a key without a value: Python's own ValueError
        (b"\x80\x02X\x01\0\0\0\x85.", "its pickle is malformed"),  # not UTF-8
        (b"\x80\x02.", "its pickle is malformed"),
    ],
)
def test_only_causes_that_mean_something_to_a_user_are_shown(saved, data, cause):
    rewrite_pickle(path := saved({}), lambda _: data)
    with pytest.raises(WorkbenchError) as raised:
        open_checkpoint(path)
    assert raised.value.message == f"corrupt: {cause}"


def test_other_formats_are_refused_by_name(saved):
    with pytest.raises(WorkbenchError, match="pre-zip"):
        open_checkpoint(path := saved({}, _use_new_zipfile_serialization=False))
    for member, method, cause in [
        ("a/data.pkl", zipfile.ZIP_DEFLATED, "compressed"),
        ("a.npy", 0, "no data.pkl"),
    ]:
        with zipfile.ZipFile(path := saved({}), "w", method) as archive:
            archive.writestr(member, pickle.dumps({}))
        with pytest.raises(WorkbenchError, match=cause):
            open_checkpoint(path)


def test_check_finds_a_flipped_bit(saved, tmp_path):
    path = saved({"x": torch.full((64,), 65, dtype=torch.uint8)})
    path.write_bytes(path.read_bytes().replace(b"A" * 64, b"A" * 63 + b"C"))
    assert "checksum" in wb("inspect", path, "--check", cwd=tmp_path, expect=2).stderr


def test_a_file_saved_without_checksums_is_not_corrupt(saved, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved({"x": torch.ones(3)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert "No errors" in wb("inspect", path, "--check", cwd=tmp_path).stdout


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("part", ["zip", "pickle"])
def test_mutated_files_are_read_or_refused(saved, part):
    base = torch.ones(4, 3)
    path = saved(
        {"a": {"b": base.t(), "c": [base[1], base.to(torch.float8_e5m2)]}, "d": argparse.Namespace(e=1)}
    )
    original, chance, read = path.read_bytes(), random.Random(part), 0
    for _ in range(800):
        path.write_bytes(mutated(original, chance) if part == "zip" else original)
        if part == "pickle":
            rewrite_pickle(path, lambda data: mutated(data, chance))
        try:
            survey(open_checkpoint(path), histograms=True)
            read += 1
        except WorkbenchError as error:
            assert error.where == str(path)
    assert 0 < read < 800
