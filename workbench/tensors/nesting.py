"""Gives dotted names to the leaves of nested mappings and lists."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.tensors.checkpoint import MAX_NAME_LENGTH, MAX_TENSORS, past_limit

MAX_DEPTH = 100
MAX_ENTRIES = 10_000_000
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, bytearray})


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return None


def leaves(root: Any, where: str) -> Iterator[tuple[str, Any]]:
    """Every leaf but Python's own scalars."""
    counted: dict[int, tuple[Any, int]] = {}  # holds each container, so that its id is not reused
    entries_left = MAX_ENTRIES

    def count(value: Any, depth: int) -> int:
        """Counted before they are named: lists that each hold the next twice double the leaves."""
        if depth > MAX_DEPTH:
            raise past_limit(where, f"{MAX_DEPTH} levels of nesting")
        if type(value) in _SCALARS:
            return 0
        if (items := _children(value)) is None:
            return 1
        if id(value) not in counted:
            counted[id(value)] = (value, 0)  # a container that holds itself ends here
            counted[id(value)] = (value, sum(count(child, depth + 1) for _, child in items))
        return counted[id(value)][1]

    def walk(value: Any, name: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal entries_left
        if id(value) in above or not count(value, len(above)):
            return
        if len(name) > MAX_NAME_LENGTH:
            raise past_limit(where, f"{MAX_NAME_LENGTH:,} characters in a name")
        if (items := _children(value)) is None:
            yield name or "(root)", value
            return
        entries_left -= len(value)
        if entries_left < 0:
            raise past_limit(where, f"{MAX_ENTRIES:,} entries")
        for key, child in items:
            if type(child) not in _SCALARS:
                yield from walk(child, f"{name}.{key}" if above else str(key), (*above, id(value)))

    if count(root, 0) > MAX_TENSORS:
        raise past_limit(where, f"{MAX_TENSORS:,} tensors")
    return walk(root, "", ())
