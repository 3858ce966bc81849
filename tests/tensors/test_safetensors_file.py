import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tensors.support import assert_holds, every_dtype, findings_of, mutated, write_raw_safetensors
from workbench.errors import WorkbenchError
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.survey import survey


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def test_every_dtype_is_read(tmp_path):
    save_file(every_dtype(), path := tmp_path / "all.safetensors", metadata={"format": "pt"})
    assert_holds(open_checkpoint(path), every_dtype())


def test_a_complex_tensor_is_skipped_and_listed(tmp_path):
    save_file(
        {"z": torch.ones(2, dtype=torch.complex64), "x": torch.ones(2)}, path := tmp_path / "z.safetensors"
    )
    assert findings_of(path) == {("warning", "z", "skipped a tensor of dtype C64")}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"x": entry([2**40], 0, 2**42)}, "truncated"),
        ({"x": entry([2**40, 2**40], 0, 8)}, "x has 8 bytes"),
        ({"x": entry([1], 0, 4)}, "too long"),
        ({"x": entry([2], 0, 8), "y": entry([2], 0, 8)}, "y does not begin where"),
        ({"x": entry([-1, -2], 0, 8)}, "x has no valid"),
        ({"x": entry([2.0], 0, 8)}, "x has no valid"),
        ({"x": entry([2], 0, 8, "F33")}, "x has no valid"),
        ({"x": entry([2], 0, 8, [])}, "x has no valid"),
        ({"x" * 2000: entry([2], 0, 8)}, "limit of 1,024 characters"),
        (b"[]", "not a JSON object"),
        (b'{"x":' + b"[" * 100_000, "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_header_is_refused(tmp_path, header, cause):
    with pytest.raises(WorkbenchError, match=f"bad.safetensors: .*{cause}"):
        open_checkpoint(write_raw_safetensors(tmp_path / "bad.safetensors", header, bytes(8)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "only 0 bytes"),
        (b"\xff" * 8 + b"{}", "the header claims"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF" + bytes(20), "GGUF"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, content, cause):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(WorkbenchError, match=cause):
        open_checkpoint(path)


def test_a_header_whose_length_looks_like_a_pickle_is_read(tmp_path):
    header = json.dumps({"x": entry([2], 0, 8)}).encode().ljust(0x0280)
    assert list(open_checkpoint(write_raw_safetensors(tmp_path / "x.bin", header, bytes(8))).tensors) == ["x"]


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(WorkbenchError, match="not a regular file"):
        open_checkpoint(tmp_path / "pipe")


@pytest.mark.parametrize("count", [100, 1_000_000])
def test_a_file_cut_after_it_was_opened_is_noticed(tmp_path, count):
    save_file({"x": torch.ones(count)}, path := tmp_path / "x.safetensors")
    checkpoint = open_checkpoint(path)
    os.truncate(path, 200)
    with pytest.raises(WorkbenchError, match="changed while it was read"):
        survey(checkpoint)


def test_mutated_files_are_refused_or_read_as_the_library_reads_them(tmp_path):
    save_file(
        {"a": torch.ones(3, 2), "b": torch.arange(3), "c": torch.ones(0)}, path := tmp_path / "x.safetensors"
    )
    original, chance, read = path.read_bytes(), random.Random(0), 0
    for _ in range(800):
        path.write_bytes(mutated(original, chance))
        try:
            checkpoint = open_checkpoint(path)
        except WorkbenchError as error:
            assert error.where == str(path)
        else:
            read += 1
            survey(checkpoint, histograms=True)
            assert_holds(checkpoint, load_file(path))
    assert 0 < read < 800
