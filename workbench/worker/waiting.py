"""Keeps ZeRO from making the host wait for the GPU inside a micro-batch, which leaves the GPU idle next."""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator


def keep_host_ahead(optimizer: Any) -> None:
    """Remove the waits that DeepSpeed's optimizer does not need. No result changes."""
    if getattr(optimizer, "reduce_and_partition_stream", None) is not None:  # stage 3 on a GPU
        _wait_on_the_gpu(optimizer)
    elif hasattr(optimizer, "bit16_groups") and optimizer.cpu_offload:  # stages 1 and 2
        _read_overflow_once(optimizer)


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
