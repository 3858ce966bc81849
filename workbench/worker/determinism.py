"""`train.deterministic`: kernels that give the same bits for the same inputs, on a GPU too."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

_CUBLAS_WORKSPACES = (":4096:8", ":16:8")
"""The values of CUBLAS_WORKSPACE_CONFIG under which cuBLAS repeats its results. The first is the faster."""


@contextmanager
def deterministic_kernels(is_on: bool) -> Iterator[None]:
    """Within this context, an operation takes its deterministic kernel, or raises if it has none.

    Enter it before the first matrix product on a GPU, when cuBLAS's workspace is sized.
    """
    if not is_on:
        yield
        return
    if os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in _CUBLAS_WORKSPACES:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = _CUBLAS_WORKSPACES[0]
    # With `warn_only`, the backward passes of flash attention (also under `varlen_attn`) and of
    # memory-efficient attention would go on adding their gradients in any order.
    torch.use_deterministic_algorithms(True, warn_only=False)
    # Filling each new tensor with NaN takes time, and NaN in a buffer's padding would pass for an overflow.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
