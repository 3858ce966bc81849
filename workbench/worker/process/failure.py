"""Turns the exception that ended a worker into the run's outcome: a short cause, and what to do."""

import textwrap

from workbench.errors import WorkbenchError
from workbench.library_errors import is_disk_full, is_out_of_memory
from workbench.runs.layout import Attempt
from workbench.runs.outcome import DISK_ADVICE, Outcome, memory_advice


def describe(error: Exception, rank: int, attempt: Attempt) -> Outcome:
    """Return the failed outcome for an exception on `rank`. The traceback itself goes to the log."""
    if isinstance(error, WorkbenchError):
        return Outcome("failed", str(error), error.fix)
    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...").rstrip(".")
    if is_out_of_memory(error):
        fix = f"To fit, {memory_advice(attempt)}."
        return Outcome("failed", f"rank {rank} ran out of memory ({cause})", fix)
    if is_disk_full(error):
        return Outcome(
            "failed", f"rank {rank} could not write: the disk is full, it seems ({cause})", DISK_ADVICE
        )
    return Outcome("failed", f"rank {rank}: {cause}", f"The traceback is in {attempt.log(rank)}")
