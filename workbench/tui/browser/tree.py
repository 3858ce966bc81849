"""The module tree behind the browser. A module's row is its tensors' rows combined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from workbench.tensors.rows import TensorRow, combine, ordered

MAX_DEPTH = 16


@dataclass(eq=False, repr=False)  # Textual logs messages by repr, which would spell out the whole tree
class Node:
    label: str
    rows: Sequence[TensorRow]
    prefix: str = ""
    """What the names of all its tensors begin with. A tensor's node has none."""
    parent: "Node | None" = None
    depth: int = 0
    is_module: bool = False
    is_open: bool = False
    order: dict[tuple[str, bool], list["Node"]] = field(default_factory=dict)

    @cached_property
    def row(self) -> TensorRow:
        return combine(self.prefix.removesuffix("."), self.rows) if self.is_module else self.rows[0]

    @cached_property
    def children(self) -> list["Node"]:
        """Made when first opened, so a tree of 100,000 tensors costs only what is looked at."""
        branches: dict[str, list[TensorRow]] = {}
        for row in self.rows:
            word, dot, rest = row.name[len(self.prefix) :].partition(".")
            branches.setdefault(word + dot + rest * (self.depth >= MAX_DEPTH), []).append(row)
        return [self._child(word, rows) for word, rows in branches.items()]

    def _child(self, word: str, rows: list[TensorRow]) -> "Node":
        if len(rows) == 1:
            return Node(rows[0].name[len(self.prefix) :], rows, parent=self, depth=self.depth + 1)
        node = Node(word.removesuffix("."), rows, self.prefix + word, self, self.depth + 1, is_module=True)
        while True:  # a module that holds only one other module shares a line with it
            word, dot, _ = rows[0].name[len(node.prefix) :].partition(".")
            if not dot or not all(row.name.startswith(word + dot, len(node.prefix)) for row in rows):
                return node
            node.label, node.prefix = f"{node.label}.{word}", node.prefix + word + dot

    def visible(self, column: str, descending: bool) -> Iterator["Node"]:
        if (column, descending) not in self.order:
            by_row = {child.row: child for child in self.children}
            self.order[column, descending] = [by_row[row] for row in ordered(by_row, column, descending)]
        for child in self.order[column, descending]:
            yield child
            if child.is_open:
                yield from child.visible(column, descending)


def tree(rows: Sequence[TensorRow], lines: int) -> Node:
    """Opened level by level, for as long as it fits on `lines`."""
    root = Node("", rows, is_module=True)
    level, shown = root.children, len(root.children)
    while modules := [node for node in level if node.is_module]:
        level = [child for node in modules for child in node.children]
        shown += len(level)
        if shown > lines and len(modules) > 1:
            break
        for node in modules:
            node.is_open = True
    return root


def flat(rows: Sequence[TensorRow]) -> Node:
    root = Node("", rows, is_module=True)
    root.children = [Node(row.name, (row,), depth=1) for row in rows]
    return root
