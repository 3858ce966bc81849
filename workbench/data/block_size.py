"""Chooses the block size, which is the most tokens that an example may have."""

from typing import Literal

DEFAULT_CAP = 1024
# A tokenizer with no limit reports about 1e30.
_UNLIMITED = 10**9


def choose_block_size(
    given: int | None, tokenizer_limit: float | None, positions: int | None
) -> tuple[int, Literal["warning", "note"], str]:
    """Return the block size, with the level and the message of a finding that says what decided it.

    The arguments are `data.block_size`, the tokenizer's `model_max_length` and the model's number of
    positions. Each is None where it is not stated.
    """
    limits = []
    if tokenizer_limit is not None and 2 <= tokenizer_limit < _UNLIMITED:
        limits.append((int(tokenizer_limit), "the tokenizer's model_max_length"))
    if positions is not None:
        limits.append((positions, "the model's number of positions"))
    limit, reason = min(limits, key=lambda named_limit: named_limit[0], default=(None, ""))

    if given is not None:
        if limit is not None and given > limit:
            return limit, "warning", f"block size lowered from {given} to {limit}, {reason}"
        return given, "note", f"block size {given}, as set"
    if limit is not None and limit <= DEFAULT_CAP:
        return limit, "note", f"block size {limit}, {reason}"
    allowed = f"{reason} allows {limit}" if limit else "the model states no limit"
    return DEFAULT_CAP, "note", f"block size {DEFAULT_CAP}, the default cap; {allowed}"
