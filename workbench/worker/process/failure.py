"""An exception as a few lines that name its cause."""

import re
import textwrap

from workbench.errors import WorkbenchError
from workbench.runs.layout import Attempt
from workbench.runs.outcome import DISK_ADVICE, Outcome, memory_advice

_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|^MemoryError|bad_alloc", re.IGNORECASE)
# The last two are how torch.save reports any failed write.
_DISK_FULL = re.compile(r"No space left|quota exceeded|File too large|file write failed|unexpected pos")


def describe(error: Exception, rank: int, attempt: Attempt) -> Outcome:
    if isinstance(error, WorkbenchError):
        return Outcome("failed", str(error), error.fix)
    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...").rstrip(".")
    if _OUT_OF_MEMORY.search(cause):
        fix = f"To fit, {memory_advice(attempt)}."
        return Outcome("failed", f"rank {rank} ran out of memory ({cause})", fix)
    if _DISK_FULL.search(cause):
        return Outcome("failed", f"rank {rank} could not write: the disk is full ({cause})", DISK_ADVICE)
    return Outcome("failed", f"rank {rank}: {cause}", f"The traceback is in {attempt.log(rank)}")
