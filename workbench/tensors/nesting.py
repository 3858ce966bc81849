"""Gives dotted names to the leaves of nested mappings and lists: `{"a": [x]}` holds the leaf `a.0`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.tensors.checkpoint import MAX_NAME_LENGTH, MAX_TENSORS, past_limit

MAX_DEPTH = 100
MAX_ENTRIES = 10_000_000
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, bytearray})


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys with their values, or None for a leaf."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))  # a named tuple has names
        return zip(keys, value, strict=True)
    return None


def leaves(root: Any, where: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of every leaf, except Python's own scalars.

    `where` names the file in the error for a structure that is too large. A pickle can refer to one container
    many times: 60 lists that each hold the next one twice have 2⁶⁰ leaves. So the leaves are first counted,
    visiting each container once, and only then named.
    """
    counted: dict[int, tuple[Any, int]] = {}  # by id; it holds each container, so that no id is reused
    entries_left = MAX_ENTRIES

    def count_leaves(value: Any, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise past_limit(where, f"{MAX_DEPTH} levels of nesting")
        if type(value) in _SCALARS:
            return 0
        children = _children(value)
        if children is None:
            return 1
        if id(value) not in counted:
            counted[id(value)] = (value, 0)  # a container that holds itself ends here
            total = sum(count_leaves(child, depth + 1) for _, child in children)
            counted[id(value)] = (value, total)
        return counted[id(value)][1]

    def walk(value: Any, name: str, ancestor_ids: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal entries_left
        if id(value) in ancestor_ids or not count_leaves(value, len(ancestor_ids)):
            return
        if len(name) > MAX_NAME_LENGTH:
            raise past_limit(where, f"{MAX_NAME_LENGTH:,} characters in a name")
        children = _children(value)
        if children is None:
            yield name or "(root)", value
            return
        entries_left -= len(value)
        if entries_left < 0:
            raise past_limit(where, f"{MAX_ENTRIES:,} entries")
        for key, child in children:
            if type(child) not in _SCALARS:
                child_name = f"{name}.{key}" if ancestor_ids else str(key)
                yield from walk(child, child_name, (*ancestor_ids, id(value)))

    if count_leaves(root, 0) > MAX_TENSORS:
        raise past_limit(where, f"{MAX_TENSORS:,} tensors")
    return walk(root, "", ())
