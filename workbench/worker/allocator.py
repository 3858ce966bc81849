"""glibc's allocator, told to hand freed tensors back to the system."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """Otherwise each layer that ZeRO-3 makes and then shards leaves a hole, and they add up to the model."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        # The values that glibc would have grown to by itself.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
