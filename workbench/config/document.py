"""YAML as a person wrote it: values, line numbers, and edits that keep the comments."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark, YAMLError, YAMLWarning
from ruamel.yaml.scalarbool import ScalarBoolean
from ruamel.yaml.tokens import CommentToken

from workbench.errors import WorkbenchError
from workbench.findings import Place

MAX_DEPTH = 32
MAX_VALUES = 100_000

Key = tuple[str | int, ...]


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def dump(value: Any) -> str:
    text = io.StringIO()
    _yaml().dump(value, text)
    return text.getvalue()


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


class Document:
    def __init__(self, text: str, name: str) -> None:
        self.name, self._text = name, text
        self.lines: dict[Key, int] = {}
        try:
            self._refuse_deep_nesting()
            tree = self._load()
        except (YAMLError, ValueError, TypeError, KeyError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise WorkbenchError(
                f"not valid YAML: {problem}",
                where=Place(file=name, line=mark.line + 1) if mark else name,
                fix="Write each key once, as `key: value`; indent with spaces; quote text with symbols."
                + " Retype its no-break spaces, which look like plain ones." * ("\xa0" in text),
            ) from None
        self.values = self._plain(tree, (), iter(range(MAX_VALUES)))

    @classmethod
    def of(cls, values: dict[str, Any], name: str) -> "Document":
        """For values that were recorded, and so have no lines."""
        document = cls("", name)
        document.values = values
        return document

    def _load(self) -> Any:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):
            return _yaml().load(self._text.replace("\r\n", "\n"))

    def _refuse_deep_nesting(self) -> None:
        depth = 0
        for event in _yaml().parse(self._text):
            depth += isinstance(event, events.CollectionStartEvent)
            depth -= isinstance(event, events.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self._too_large()

    def _too_large(self) -> WorkbenchError:
        return WorkbenchError(
            f"past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values",
            where=self.name,
            fix="Flatten it, and look for an alias that repeats itself.",
        )

    def _plain(self, node: Any, key: Key, budget: Iterator[int]) -> Any:
        # Aliases can expand a short file without bound, so the limits are checked again here.
        if len(key) > MAX_DEPTH or next(budget, None) is None:
            raise self._too_large()
        if isinstance(node, CommentedMap | CommentedSeq):
            for part, place in (node.lc.data or {}).items():
                self.lines[*key, part if isinstance(node, list) else str(part)] = place[0] + 1
        if isinstance(node, dict):
            return {str(k): self._plain(v, (*key, str(k)), budget) for k, v in node.items()}
        if isinstance(node, list):
            return [self._plain(v, (*key, i), budget) for i, v in enumerate(node)]
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        return next((kind(node) for kind in (int, float, str) if isinstance(node, kind)), node)

    def with_value(self, key: Key, value: Any) -> str:
        """The file's text with one key changed."""
        tree = self._load() if isinstance(self.values, dict) else CommentedMap()
        section: Any = tree
        for part in key[:-1]:
            if not isinstance(section.get(part), CommentedMap):
                break
            section = section[part]
        # ruamel hangs the lines below a section on its last key. They must stay below a new one.
        below = "" if isinstance(value, dict | list) else _take_lines_below(section)
        put(tree, key, value)
        if below:
            holder, last = _last_key(section)
            comments = holder.ca.items.setdefault(last, [None] * 4)
            comments[2] = comments[2] or CommentToken("\n", CommentMark(0))
            comments[2].value += below
        return dump(tree).replace("\n", "\r\n" if "\r\n" in self._text else "\n")


def _last_key(section: CommentedMap) -> tuple[CommentedMap, Any]:
    last = next(reversed(section), None)
    value = section.get(last)
    if isinstance(value, CommentedMap) and value and not value.fa.flow_style():
        return _last_key(value)
    return section, last


def _take_lines_below(section: CommentedMap) -> str:
    holder, last = _last_key(section)
    comment = holder.ca.items.get(last, [None] * 4)[2]
    if not comment or not comment.value.startswith(("#", "\n")):
        return ""
    own_line, _, below = comment.value.partition("\n")
    comment.value = own_line + "\n"
    return below


def put(tree: Any, key: Key, value: Any) -> None:
    """Set a nested key, making the mappings on the way. A number indexes a list."""
    head, *rest = key
    if isinstance(tree, list):
        if not str(head).isdecimal() or int(head) >= len(tree):
            raise WorkbenchError(f"the list has no item {head!r}", fix=f"Count from 0 to {len(tree) - 1}.")
        head = int(head)
    elif rest and not isinstance(tree.get(head), dict | list):
        tree[head] = CommentedMap()
    if rest:
        put(tree[head], tuple(rest), value)
    else:
        tree[head] = value
