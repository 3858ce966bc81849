"""The tree of modules behind the browser, made from the dots in the tensors' names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from workbench.tensors.rows import TensorRow, combine, ordered

MAX_DEPTH = 16
"""A module this deep lists all its tensors directly, whatever dots are left in their names."""


@dataclass(eq=False, repr=False)  # Textual logs messages by repr, which would spell out the whole tree
class Node:
    """One line of the browser: a tensor, or a module that holds several."""

    label: str
    """Its name within its parent."""
    rows: Sequence[TensorRow]
    """The rows of all the tensors at or below it."""
    prefix: str = ""
    """What the names of all its tensors begin with. A tensor's node has none."""
    parent: "Node | None" = None
    depth: int = 0
    is_module: bool = False
    is_open: bool = False
    """Whether its children are shown."""
    sorted_children: dict[tuple[str, bool], list["Node"]] = field(default_factory=dict)
    """A cache of its children's order, by the field and the direction of the sort."""

    @cached_property
    def row(self) -> TensorRow:
        """The row that it shows. A module's has the joint statistics of its tensors."""
        if self.is_module:
            return combine(self.prefix.removesuffix("."), self.rows)
        return self.rows[0]

    @cached_property
    def children(self) -> list["Node"]:
        """The nodes one level down. They are made on first use, so only what is looked at costs time."""
        branches: dict[str, list[TensorRow]] = {}
        for row in self.rows:
            branch = row.name[len(self.prefix) :]
            if self.depth < MAX_DEPTH:
                word, dot, _ = branch.partition(".")
                branch = word + dot
            branches.setdefault(branch, []).append(row)
        return [self._make_child(branch, rows) for branch, rows in branches.items()]

    def _make_child(self, branch: str, rows: list[TensorRow]) -> "Node":
        if len(rows) == 1:
            return Node(rows[0].name[len(self.prefix) :], rows, parent=self, depth=self.depth + 1)
        label = branch.removesuffix(".")
        prefix = self.prefix + branch
        while True:  # a module that holds only one other module shares a line with it
            word, dot, _ = rows[0].name[len(prefix) :].partition(".")
            if not dot or not all(row.name.startswith(word + dot, len(prefix)) for row in rows):
                return Node(label, rows, prefix, parent=self, depth=self.depth + 1, is_module=True)
            label += f".{word}"
            prefix += word + dot

    def visible(self, sort: str, descending: bool) -> Iterator["Node"]:
        """Yield the nodes below this one that are shown, top to bottom. Siblings are sorted by `sort`."""
        key = (sort, descending)
        if key not in self.sorted_children:
            child_of = {child.row: child for child in self.children}
            self.sorted_children[key] = [child_of[row] for row in ordered(child_of, sort, descending)]
        for child in self.sorted_children[key]:
            yield child
            if child.is_open:
                yield from child.visible(sort, descending)


def tree(rows: Sequence[TensorRow], lines: int) -> Node:
    """Return the root of the tree of modules, opened level by level while it fits on `lines` lines.

    A module that is the only one on its level is opened in any case.
    """
    root = Node("", rows, is_module=True)
    level = root.children
    shown = len(level)
    while modules := [node for node in level if node.is_module]:
        level = [child for module in modules for child in module.children]
        shown += len(level)
        if shown > lines and len(modules) > 1:
            break
        for module in modules:
            module.is_open = True
    return root


def flat(rows: Sequence[TensorRow]) -> Node:
    """Return a root whose children are all the tensors, under their full names."""
    root = Node("", rows, is_module=True)
    root.children = [Node(row.name, (row,), depth=1) for row in rows]
    return root
