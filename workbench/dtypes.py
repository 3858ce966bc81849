"""The one table of the dtypes that a model can train in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    """A floating-point format."""

    name: str
    """The name in wb.yaml. Its part of DeepSpeed's JSON is templates/deepspeed/precision/NAME.j2."""
    torch_name: str
    """The attribute of `torch` that stands for it."""
    bytes: int
    largest: float
    """The largest finite value."""
    epsilon: float
    """The gap between 1 and the next larger value."""
    loss_scaling: bool = False
    """Whether its range is so narrow that the loss has to be scaled, or gradients would underflow."""


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp32", "float32", 4, (2 - 2**-23) * 2.0**127, 2**-23),
        Dtype("bf16", "bfloat16", 2, (2 - 2**-7) * 2.0**127, 2**-7),
        Dtype("fp16", "float16", 2, 65504.0, 2**-10, loss_scaling=True),
    )
}


def canonical(name: str) -> str:
    """Return the table's name for a spelling such as `BFloat16`. An unknown name is only lower-cased."""
    name = name.strip().lower()
    return next((dtype.name for dtype in DTYPES.values() if dtype.torch_name == name), name)
