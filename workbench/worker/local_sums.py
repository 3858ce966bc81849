"""Lets ZeRO-2 reduce the gradients once in an update, instead of after each of its micro-batches.

Until then each rank keeps a whole sum of its own, in fp32. The layout of a checkpoint stays the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from workbench.worker.one_rank import add_to_sum


def can_sum_locally(zero: Any) -> bool:
    """Say whether this optimizer of stage 2 only sums in its reduction, and in fp32, as wb sets it up."""
    updates_there = zero.zenflow or any(map(zero._is_muon_group, zero.bit16_groups))
    return zero.gradient_accumulation_dtype == torch.float32 and not updates_there


def _add_in_fp32(parameter: Any, _group: int) -> None:
    if parameter.grad is None:
        return
    if parameter.grad_accum is None:
        parameter.grad_accum = parameter.grad.float()
    else:
        add_to_sum(parameter.grad_accum.view(-1), parameter.grad.flatten())
    parameter.grad = None


@contextmanager
def _sums_in_fp32(zero: Any) -> Iterator[None]:
    """Autograd would sum 16-bit gradients in 16 bits. Keep them in `grad_accum` instead, as stage 1 does."""
    if zero.dtype == torch.float32:
        yield
        return
    zero.use_grad_accum_attribute, zero.process_gradients = True, _add_in_fp32
    try:
        yield
    finally:
        zero.use_grad_accum_attribute = False
        del zero.process_gradients


@contextmanager
def summing_locally(engine: Any) -> Iterator[None]:
    """Within this context, backward passes send nothing. Their sum is reduced at its end."""
    with _sums_in_fp32(engine.optimizer), engine.coalesce_grad_reduction():
        try:
            yield
        except BaseException:
            # DeepSpeed reduces even now, and would wait for the other ranks instead of reporting the error.
            engine.optimizer.zero_grad()
            raise
