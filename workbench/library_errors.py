"""Reads the errors of torch and other libraries, which may report a cause only as text.

For a lack of memory or a full disk, torch's CPU allocator and `torch.save` raise a plain RuntimeError, so
there is no type or error number to go by. Tests provoke the real errors, and fail if a library rewords them.
"""

import re

_MAX_QUOTED = 300
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc", re.IGNORECASE)
# "file write failed" and "unexpected pos" are how torch.save reports a failed write, without its cause.
_DISK_FULL = re.compile(r"No space left|quota exceeded|File too large|file write failed|unexpected pos")


def first_line(error: BaseException) -> str:
    """Return the start of a library's error, short enough to quote and without its full stop."""
    return str(error).strip().partition("\n")[0][:_MAX_QUOTED].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that the host or a GPU ran out of memory."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_disk_full(error: BaseException) -> bool:
    """Whether a write probably failed for lack of space or quota.

    It is also true of any other failed write by `torch.save`, which gives no cause. A full disk is likeliest.
    """
    return bool(_DISK_FULL.search(str(error)))
