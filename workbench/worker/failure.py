"""An exception as a few lines that name its cause."""

import re
import textwrap
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.runs.outcome import Outcome

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|^MemoryError|bad_alloc", re.IGNORECASE)


def describe(error: Exception, rank: int, log: Path) -> Outcome:
    if isinstance(error, WorkbenchError):
        return Outcome("failed", str(error), error.fix)
    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...").rstrip(".")
    fix = f"The traceback is in {log}"
    if _OUT_OF_MEMORY.search(cause):
        fix = "Lower train.micro_batch_size or data.block_size, or set deepspeed.zero_stage and offload."
    return Outcome("failed", f"rank {rank}: {cause}", fix)
