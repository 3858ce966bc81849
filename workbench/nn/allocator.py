"""Gives the memory of freed CPU tensors back to the system, or keeps it, through glibc and Linux.

Elsewhere, the heap is left as it is.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

# The parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_MAX_TOKENS_TO_KEEP = 4096
LARGE_BLOCK = 128 << 20
"""From this many bytes up, the heap never keeps a block for reuse."""
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda *_: None)
_kept_sums: dict[object, np.ndarray] = {}


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """Within this context, give every freed block of 1 MiB or more back to the system at once.

    ZeRO-3 builds each layer at full size and then keeps one shard of it. The freed rest would stay in the
    heap as a hole, and the holes add up to the size of the model.
    """
    _mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        # Setting a threshold turns off glibc's own tuning, so set the values that it would have reached.
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def keep_freed_memory() -> None:
    """From now on, keep freed memory in the process for reuse, except blocks of 128 MiB or more.

    Otherwise a training step on a CPU spends a tenth of its time waiting for the kernel to zero the pages
    that the previous step gave back. The largest blocks, such as the gradient of a large vocabulary's
    embeddings, are seldom reused: small ones settle in their holes, and the heap grows at every step.
    """
    if not _mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK):  # an older glibc refuses a threshold above 32 MiB
        _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, -1)


def suit_micro_batch(tokens: int, is_frugal: bool) -> None:
    """Keep freed memory through a micro-batch of this many tokens, unless it is long.

    Then its tensors leave holes that would double the peak, and new pages cost little beside attention.
    `is_frugal` keeps no block of the size of logits or embeddings, which fit no hole that activations leave.
    """
    if tokens > _MAX_TOKENS_TO_KEEP:
        release_freed_memory()
        _mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    elif is_frugal:
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    else:
        keep_freed_memory()


def zeroed_sum(owner: object, count: int) -> torch.Tensor:
    """Make fp32 zeros in the place of the owner's last ones, which it must be done with.

    A sum of all gradients is too large for the heap, and new pages for it can take a quarter of a step. New
    zeros, unlike torch's own, take no memory until they are written to: the embeddings' part is written last,
    when the activations are gone.
    """
    if owner in _kept_sums:
        return torch.from_numpy(_kept_sums[owner]).zero_()
    _kept_sums[owner] = np.zeros(count, np.float32)
    return torch.from_numpy(_kept_sums[owner])


def release_sums() -> None:
    """Let the memory of every `zeroed_sum` go back to the system as soon as it is not in use."""
    _kept_sums.clear()


def release_freed_memory() -> None:
    """Give all the freed memory that the process has kept back to the system, once."""
    release_sums()
    _malloc_trim(0)


def release_before_gradient(embeddings: Any) -> None:
    """Give freed memory back whenever a backward pass reaches these embeddings, if they are a large block.

    Their gradient sets the peak of a step, and cannot use the memory that the activations have just left.
    """

    def after_forward(_module: Any, _inputs: Any, output: Any) -> None:
        if getattr(output, "requires_grad", False):
            output.register_hook(lambda _: release_freed_memory())

    size = embeddings.num_embeddings * embeddings.embedding_dim * embeddings.weight.element_size()
    if embeddings.weight.requires_grad and size >= LARGE_BLOCK:
        embeddings.register_forward_hook(after_forward)


class MappedWeights:
    """The safetensors files that this process has mapped into memory, as from_pretrained does.

    A file is one mapping, so the pages of a tensor that was replaced stay in memory until all of them are.
    """

    def __init__(self) -> None:
        self._ranges: list[range] = []
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
                if line.endswith(".safetensors") or "/blobs/" in line:  # Hugging Face's cache has no suffixes
                    start, stop = line.split()[0].split("-")
                    self._ranges.append(range(int(start, 16), int(stop, 16)))

    def release(self, tensor: Any) -> None:
        """Give back the pages of a tensor that is no longer needed, if it lies in one of the files."""
        address = tensor.data_ptr()
        # A tensor that torch allocated is resizable. It may lie where a file was, which has been unmapped.
        is_view_of_file = not tensor.untyped_storage().resizable() and tensor.is_contiguous()
        if not is_view_of_file or not any(address in mapping for mapping in self._ranges):
            return
        # The pages at either end are shared with the tensor's neighbours.
        start = address + -address % mmap.PAGESIZE
        length = (address + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
