"""Follows the memory of CPU tensors, as torch's allocator reports it."""

from itertools import accumulate

import torch


def allocated(compute):
    """The bytes of live tensors after each allocation or release during `compute`, from zero."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = compute()  # noqa: F841 (what it holds is to count as live)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return list(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
