"""Tells glibc's allocator when to give the memory of freed CPU tensors back to the system.

With another C library, these functions do nothing.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

# The parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda *_: None)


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
    if not _mallopt(_M_MMAP_THRESHOLD, 128 << 20):  # an older glibc refuses a threshold above 32 MiB
        _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Give all the freed memory that the process has kept back to the system, once."""
    _malloc_trim(0)
