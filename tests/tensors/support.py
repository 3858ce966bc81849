"""References that share no code with the readers."""

import json
import math
import zipfile

import pytest
import torch

from workbench.tensors.elements import ELEMENTS
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.survey import survey


def rows_of(path, state="weights", **options):
    found = survey(open_checkpoint(path, state), **options)
    return {row["name"]: row for row in found.document(found.rows)["tensors"]}


def findings_of(path, state="weights", **options):
    found = survey(open_checkpoint(path, state), **options)
    return {(finding.level, finding.where, finding.message) for finding in found.findings}


def assert_describes(row, tensor):
    values = tensor.detach().to(torch.float64).flatten()
    finite = values[values.isfinite()]
    assert row["dtype"] == str(tensor.dtype).removeprefix("torch.")
    assert (tuple(row["shape"]), row["count"]) == (tuple(tensor.shape), tensor.numel())
    assert row["zeros"] == (values == 0).sum()
    assert (row["nan"], row["inf"]) == (values.isnan().sum(), values.isinf().sum())
    if not finite.numel():
        assert all(row[key] is None or math.isnan(row[key]) for key in ("mean", "std", "min", "max"))
        return
    scale = finite.abs().max().item()
    assert (float(row["min"]), float(row["max"])) == (finite.min().item(), finite.max().item())
    assert row["mean"] == pytest.approx(finite.mean().item(), rel=0, abs=1e-12 * scale)
    assert row["std"] == pytest.approx(finite.std(correction=0).item(), rel=0, abs=1e-12 * scale)


def assert_holds(checkpoint, expected):
    """The same names, dtypes and shapes, and every value in its place."""
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in checkpoint.tensors.items():
        wanted = expected[name].detach()
        assert (f"torch.{tensor.element.name}", tensor.shape) == (str(wanted.dtype), wanted.shape), name
        found = torch.from_numpy(tensor.values(0, tensor.count)).double()
        torch.testing.assert_close(found, wanted.double().flatten(), rtol=0, atol=0, equal_nan=True)


def write_raw_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def mutated(data, random):
    """`data` cut short, or with a few bytes changed, dropped or repeated."""
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 8))):
        at = random.randrange(len(data) or 1)
        match random.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + random.randint(1, 9)]
            case 2:
                data[at:at] = data[random.randrange(len(data) or 1) :][:9]
            case 3:
                data[at : at + 4] = random.choice((b"\xff\xff\xff\x7f", b"\0\0\0\0", b"9999", b"\xff" * 4))
            case _:
                data[at : at + 1] = bytes([random.randrange(256)])
    return bytes(data)


def rewrite_pickle(path, change):
    """Changes a torch zip's pickle and leaves the zip itself valid."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


def every_dtype():
    values = torch.tensor([[0.0, 1.0, 2.5], [96.0, 3.0, 0.5]])
    tensors = {name: values.to(getattr(torch, name)) for name in ELEMENTS}
    return tensors | {"negative": -values.bfloat16(), "scalar": torch.tensor(7), "none": torch.ones(0, 3)}
