"""Recognises a lack of memory and a full disk, which torch and other libraries may report only as text.

torch's CPU allocator and `torch.save` raise a plain RuntimeError, so there is no type or error number to go
by. Tests provoke the real errors, and fail if a library rewords them.
"""

import re

_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc", re.IGNORECASE)
# "file write failed" and "unexpected pos" are how torch.save reports a failed write, without its cause.
_DISK_FULL = re.compile(r"No space left|quota exceeded|File too large|file write failed|unexpected pos")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that the host or a GPU ran out of memory."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_disk_full(error: BaseException) -> bool:
    """Whether a write probably failed for lack of space or quota.

    It is also true of any other failed write by `torch.save`, which gives no cause. A full disk is likeliest.
    """
    return bool(_DISK_FULL.search(str(error)))
