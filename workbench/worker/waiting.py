"""Keeps ZeRO from making the host wait for the GPU inside a micro-batch, which leaves the GPU idle next."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import (
    NoGatherCoalescedHandle,
    NoGatherHandle,
    ZeroParamStatus,
)


def keep_host_ahead(optimizer: Any) -> None:
    """Remove the waits that DeepSpeed's optimizer does not need. No result changes."""
    if getattr(optimizer, "reduce_and_partition_stream", None) is not None:  # stage 3 on a GPU
        _wait_on_the_gpu(optimizer)
    elif hasattr(optimizer, "bit16_groups") and optimizer.cpu_offload:  # stages 1 and 2
        _read_overflow_once(optimizer)
        _order_sums_on_the_gpu(optimizer)


def gather_without_waiting(module: torch.nn.Module) -> None:
    """Let ZeRO-3 fetch the weights of a trained or frozen module while the host goes on.

    It fetches on a stream of its own, and makes the stream that computes wait for that one. The host changes
    offloaded weights only after it has read a result of the last pass.
    """
    weights: list[Any] = list(module.parameters())
    for weight in weights:
        if hasattr(weight, "all_gather_coalesced"):
            weight.all_gather_coalesced = partial(_gather, weight.all_gather_coalesced)


def _gather(gather: Callable[..., Any], weights: Sequence[Any], *args: Any, **options: Any) -> Any:
    # DeepSpeed brings an offloaded shard to the GPU with a plain `to`, which returns once it has arrived.
    offloaded = [weight.ds_tensor for weight in weights if weight.ds_tensor.device.type == "cpu"]
    for shard in offloaded:
        shard.to = partial(shard.to, non_blocking=True)
    try:
        handle = gather(weights, *args, **options)
    finally:
        for shard in offloaded:
            del shard.to
    return _Fetched(weights) if isinstance(handle, NoGatherHandle | NoGatherCoalescedHandle) else handle


class _Fetched:
    """Stands for DeepSpeed's handle on a single rank, whose `wait` stops the host for every weight."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights = list(weights)

    def wait(self, **_: Any) -> None:
        while self._weights:
            self._weights.pop().ds_status = ZeroParamStatus.AVAILABLE


def _wait_on_the_gpu(zero: Any) -> None:
    """After each backward pass the host waits for the stream that reduces gradients. The GPU can, instead.

    The host has to wait only before it steps an offloaded optimizer, since it then reads those gradients.
    """
    stream = zero.reduce_and_partition_stream
    wait_on_host = stream.synchronize

    def wait() -> None:
        if zero.offload_optimizer and zero.is_gradient_accumulation_boundary():
            wait_on_host()
        else:
            get_accelerator().current_stream().wait_stream(stream)

    stream.synchronize = wait


def _read_overflow_once(zero: Any) -> None:
    """The host would ask of each offloaded gradient whether it is finite. Ask of them all, at the step."""
    flags: list[torch.Tensor] = []
    step = zero.step

    def note(gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            flags.append(zero._has_inf_or_nan(gradient.data))

    def read_and_step(*args: Any, **options: Any) -> Any:
        if flags and torch.stack(flags).any():
            zero.local_overflow = True
        flags.clear()
        return step(*args, **options)

    zero.update_offload_overflow_tracker = note
    zero.step = read_and_step


def _order_sums_on_the_gpu(zero: Any) -> None:
    """In fp32 each gradient's sum goes to the host and back. The host need not wait: it reads none."""
    accumulate = zero.async_accumulate_grad_in_cpu_via_gpu

    def after_earlier_copies(parameter: torch.Tensor) -> None:
        copies, zero._pending_offload_events = zero._pending_offload_events, {}
        for event in copies.values():
            get_accelerator().current_stream().wait_event(event)
        accumulate(parameter)  # the step waits for the event that this leaves, and so for those too

    zero.async_accumulate_grad_in_cpu_via_gpu = after_earlier_copies
