"""Quicker kernels for a CPU that computes bf16 natively. They differ from torch's own only by rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import pad

from workbench.nn.cpu_kernels import Kernel, replaced_kernel

KEY_BLOCK = 96
MAX_KEYS = 1024
"""Beyond this, torch's own blocks of 512 keys waste little."""
MIN_HEAD_SIZE = 32
"""Only a toy model has smaller heads, and its attention costs little."""
ROW_MULTIPLE = 16


def _attention_gradients(own_kernel: Kernel, *arguments: Any, **options: Any) -> Any:
    """Compute in fp32, where a short sequence takes a quarter of the time, and skip what causality masks.

    Given each query's output and log-sum-exp, a block of keys has its gradients independently of the rest,
    and the queries before it do not see it.
    """
    _, query, key, *_ = arguments
    key_count = key.shape[2]
    if query.dtype != torch.bfloat16 or key_count > MAX_KEYS or query.shape[3] < MIN_HEAD_SIZE:
        return own_kernel(*arguments, **options)
    upstream, query, key, value, output, log_sums = (tensor.float() for tensor in arguments[:6])
    dropout, is_causal = arguments[6:]
    if (mask := options.get("attn_mask")) is not None:
        options["attn_mask"] = mask.float()
    size = KEY_BLOCK if is_causal and mask is None and query.shape[2] == key_count else key_count
    total, blocks = torch.zeros_like(query), []
    for start in range(0, key_count, size):
        queries = [tensor[:, :, start:] for tensor in (upstream, query, output, log_sums)]
        keys = [tensor[:, :, start : start + size] for tensor in (key, value)]
        of_query, *of_keys = own_kernel(*queries[:2], *keys, *queries[2:], dropout, is_causal, **options)
        blocks.append(of_keys)
        total[:, :, start:] += of_query
    of_key, of_value = (torch.cat(column, 2) for column in zip(*blocks, strict=True))
    return total.bfloat16(), of_key.bfloat16(), of_value.bfloat16()


def _experts_product(
    own_kernel: Kernel, left: torch.Tensor, right: torch.Tensor, ends: Any = None, *rest: Any, **options: Any
) -> torch.Tensor:
    """Multiply each expert's tokens, padded with zeros so that few shapes occur.

    oneDNN compiles a kernel for every new shape, which takes longer than a small product, and it keeps fewer
    kernels than one step of a mixture of experts would have shapes.
    """
    if left.dtype != torch.bfloat16 or left.ndim != 2 or rest or options:
        return own_kernel(left, right, ends, *rest, **options)
    spans = [slice(*span) for span in pairwise([0, *ends.tolist()])]

    def padded(rows: torch.Tensor) -> torch.Tensor:
        missing = -len(rows) % ROW_MULTIPLE
        return pad(rows, (0, 0, 0, missing)) if missing and len(rows) > ROW_MULTIPLE else rows

    if right.ndim == 2:  # the gradient of the experts' weights, a sum over each one's tokens
        result = left.new_empty(len(spans), len(left), right.shape[1])
        for span, part in zip(spans, result, strict=True):
            torch.mm(padded(left.T[span]).T, padded(right[span]), out=part)
        return result
    result = left.new_empty(len(left), right.shape[2])
    for span, weight in zip(spans, right, strict=True):
        result[span] = (padded(left[span]) @ weight)[: span.stop - span.start]
    return result


@contextmanager
def quick_kernels() -> Iterator[None]:
    """Within this context, torch uses these kernels."""
    aten = torch.ops.aten
    with (
        replaced_kernel(
            aten._scaled_dot_product_flash_attention_for_cpu_backward.default, _attention_gradients
        ),
        replaced_kernel(aten._grouped_mm.default, _experts_product),
    ):
        yield
