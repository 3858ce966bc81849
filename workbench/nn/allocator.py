"""glibc's allocator, told when to hand freed tensors back to the system and when to keep them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """Otherwise each layer that ZeRO-3 makes and then shards leaves a hole, and they add up to the model."""
    _mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        # The values that glibc would have grown to by itself.
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def keep_freed_memory() -> None:
    """For steps on a CPU. Each would otherwise spend a tenth of its time having the same pages zeroed."""
    _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, -1)
