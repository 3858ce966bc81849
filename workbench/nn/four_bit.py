"""Keeps weights that bitsandbytes holds in 4 bits right on a CPU, where two of its fast kernels are not."""

import math
import warnings
from functools import cache
from typing import Any

import torch


def keep_layout(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking the model's 4-bit weights when it is run in evaluation mode.

    On a CPU with avx512_bf16 it would do so for good, for a kernel that computes in bf16 and has no backward
    pass. After one evaluation, no gradient would pass through the base any more.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


@cache
def mend_cpu_unpacking() -> torch.library.Library:
    """Make bitsandbytes unpack, on a CPU, a matrix whose width is no multiple of its block size.

    Its AVX-512 kernel takes every row to begin a block, and silently gives the other rows wrong scales. Such
    a matrix is therefore unpacked as one long row. The mend lasts as long as the returned object.
    """
    import bitsandbytes  # noqa: F401 (it registers the kernel)

    kernel = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")

    def unpack(keys: Any, codes: Any, scales: Any, block: int, kind: str, shape: Any, dtype: Any) -> Any:
        if shape[-1] % block == 0:
            return kernel.call_boxed(keys, codes, scales, block, kind, shape, dtype)
        return kernel.call_boxed(keys, codes, scales, block, kind, [1, math.prod(shape)], dtype).view(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        library.impl("dequantize_4bit", unpack, "CPU", with_keyset=True, allow_override=True)
    return library
