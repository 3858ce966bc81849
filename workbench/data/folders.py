"""Expands a glob so that symbolic links lead to no file twice, and round no loop."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path


def expand(pattern: str, root: Path) -> list[str]:
    """Return what `glob.glob` would, in order of name, but let `**` enter no folder twice."""
    return sorted(set(_matches(pattern, root)))


def _matches(pattern: str, root: Path) -> Iterator[str]:
    parts = pattern.split("/")
    if "**" not in parts:
        yield from glob.glob(pattern, root_dir=root)
        return
    position = parts.index("**")
    head = "".join(f"{part}/" for part in parts[:position])
    tail = "/".join(parts[position + 1 :]) if position + 1 < len(parts) else "*"
    for top in glob.glob(head, root_dir=root) if head else [""]:
        for folder in _folders_from(top, root):
            yield from _matches(os.path.join(glob.escape(folder), tail), root)


def _folders_from(top: str, root: Path) -> Iterator[str]:
    """Yield a folder and those below it. Links come last, so that a folder goes by its own name."""
    entered = set()
    folders = [top]
    links: list[str] = []
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        real = os.path.realpath(root / folder)
        if real in entered:
            continue
        entered.add(real)
        yield folder
        for below in sorted(glob.glob(os.path.join(glob.escape(folder), "*/"), root_dir=root)):
            is_link = os.path.islink(root / below)
            # A link back up would bring in all that lies beside the data.
            if not (is_link and Path(real).is_relative_to(os.path.realpath(root / below))):
                (links if is_link else folders).append(below)


def repeated(names: list[str], root: Path) -> set[str]:
    """Return the names that lead to the same file as another. A file's own name outranks a link's."""
    real = {name: os.path.realpath(root / name) for name in names}
    real_root = os.path.realpath(root)
    first: dict[str, str] = {}
    for name in sorted(names, key=lambda name: real[name] != os.path.normpath(os.path.join(real_root, name))):
        first.setdefault(real[name], name)
    return set(names) - set(first.values())
