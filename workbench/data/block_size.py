"""The most tokens in an example, and which limit decided it."""

from typing import Literal

DEFAULT_CAP = 1024
# A tokenizer with no limit reports about 1e30.
_UNLIMITED = 10**9


def choose_block_size(
    given: int | None, tokenizer_limit: float | None, positions: int | None
) -> tuple[int, Literal["warning", "note"], str]:
    limits = []
    if tokenizer_limit is not None and 2 <= tokenizer_limit < _UNLIMITED:
        limits.append((int(tokenizer_limit), "the tokenizer's model_max_length"))
    if positions is not None:
        limits.append((positions, "the model's number of positions"))
    size, reason = min(limits, key=lambda limit: limit[0], default=(None, ""))
    if given is None:
        if size is None or size > DEFAULT_CAP:
            room = f"; {reason} allows {size}" if size else "; the model states no limit"
            return DEFAULT_CAP, "note", f"block size {DEFAULT_CAP}, the default cap{room}"
        return size, "note", f"block size {size}, {reason}"
    if size is not None and given > size:
        return size, "warning", f"block size lowered from {given} to {size}, {reason}"
    return given, "note", f"block size {given}, as set"
