"""The one table of the dtypes that a model can train in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    name: str
    """As written in wb.yaml. Its partial is templates/deepspeed/precision/NAME.j2."""
    torch_name: str
    bytes: int
    largest: float
    epsilon: float
    loss_scaling: bool = False


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp32", "float32", 4, (2 - 2**-23) * 2.0**127, 2**-23),
        Dtype("bf16", "bfloat16", 2, (2 - 2**-7) * 2.0**127, 2**-7),
        Dtype("fp16", "float16", 2, 65504.0, 2**-10, loss_scaling=True),
    )
}


def canonical(name: str) -> str:
    """The table's name for any accepted spelling. An unknown name comes back in lower case."""
    name = name.strip().lower()
    return next((dtype.name for dtype in DTYPES.values() if dtype.torch_name == name), name)
