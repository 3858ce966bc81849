"""Reads and edits the YAML of wb.yaml, keeping what a person wrote: line numbers, comments and spellings.

YAML reads `0123` as the number 123 and `1.10` as 1.1, wherever they stand. This module asks the schema, so
that a setting which takes text gets the text as it was written.
"""

import io
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.anchor import Anchor
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import CommentMark, YAMLError, YAMLWarning
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarbool import ScalarBoolean
from ruamel.yaml.tokens import CommentToken

from workbench.config.schema import types_at
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.library_errors import first_line

MAX_DEPTH = 32
MAX_VALUES = 100_000

Key = tuple[str | int, ...]
"""The path to a value: `("train", "lr")`. An integer indexes a list."""

_TAG_PREFIX = "tag:yaml.org,2002:"
# ruamel keeps four slots of comments for each key of a mapping. Slot 2 holds what follows the value.
_COMMENT_SLOTS, _AFTER_VALUE = 4, 2


@dataclass(frozen=True)
class _Spelt:
    """A scalar that YAML reads as a number or a date, with the node that holds its spelling."""

    value: Any
    node: ScalarNode = field(compare=False)

    def __str__(self) -> str:
        return str(self.value)


class _Constructor(RoundTripConstructor):
    """Builds a `_Spelt` for each number and date."""

    def construct_spelt(self, node: ScalarNode) -> _Spelt:
        try:
            value = RoundTripConstructor.yaml_constructors[node.tag](self, node)
        except (ValueError, IndexError):  # it only looks like a number or a date, as `2024-13-45` does
            value = node.value
        return _Spelt(value, node)


class _Representer(RoundTripRepresenter):
    """Writes a `_Spelt` exactly as it was read, and None as `null`."""

    def represent_spelt(self, spelt: _Spelt) -> ScalarNode:
        node = spelt.node
        anchor = Anchor()
        anchor.value = node.anchor
        anchor.always_dump = True
        return self.represent_scalar(node.tag, node.value, style=node.style, anchor=anchor)

    def represent_null(self, _: None) -> ScalarNode:
        return self.represent_scalar(_TAG_PREFIX + "null", "null")


for _kind in ("int", "float", "timestamp"):
    _Constructor.add_constructor(_TAG_PREFIX + _kind, _Constructor.construct_spelt)
_Representer.add_representer(_Spelt, _Representer.represent_spelt)
_Representer.add_representer(type(None), _Representer.represent_null)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.preserve_quotes = True
    yaml.width = 4096  # so that long lines are not folded
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def dump(value: Any) -> str:
    """Return `value` as YAML, indented as wb.yaml is."""
    text = io.StringIO()
    _yaml().dump(value, text)
    return text.getvalue()


def dotted(key: Key) -> str:
    """Return a key as users write it: `train.lr`."""
    return ".".join(map(str, key))


def put(tree: Any, key: Key, value: Any) -> None:
    """Set a nested key in `tree`, creating the mappings on the way. A number indexes a list."""
    head, *rest = key
    if isinstance(tree, list):
        if not str(head).isdecimal() or int(head) >= len(tree):
            fix = f"Count from 0 to {len(tree) - 1}." if tree else "It is empty, so set the whole list."
            raise WorkbenchError(f"the list has no item {head!r}", fix=fix)
        head = int(head)
    elif rest and not isinstance(tree.get(head), dict | list):
        tree[head] = CommentedMap()
    if rest:
        put(tree[head], tuple(rest), value)
    else:
        tree[head] = value


class Document:
    """A YAML text, parsed but not validated: all of wb.yaml, or one value from the command line."""

    def __init__(self, text: str, name: str, at: Key = ()) -> None:
        """Parse `text`. Errors call it `name`. If it is one setting's value, `at` is that setting's key."""
        self.name = name
        self.lines: dict[Key, int] = {}
        """The line of each key and list item, counted from 1."""
        self._text = text
        self._value_count = 0
        try:
            self._refuse_oversized()
            tree = self._load()
        except (YAMLError, ValueError, TypeError, KeyError) as error:  # ruamel raises all of these
            raise self._not_yaml(error) from None
        self.values = self._to_plain(tree, at)
        """The content, as plain dictionaries, lists and scalars."""

    @classmethod
    def of(cls, values: dict[str, Any], name: str) -> "Document":
        """Wrap settings that a run recorded. They have no text, and so no line numbers."""
        document = cls("", name)
        document.values = values
        return document

    def with_value(self, key: Key, value: Any) -> str:
        """Return the text with one key set, keeping its comments and line endings."""
        tree = self._load() if isinstance(self.values, dict) else CommentedMap()
        section: Any = tree  # the innermost mapping on the way to the key that exists already
        for part in key[:-1]:
            if not isinstance(section.get(part), CommentedMap):
                break
            section = section[part]
        # ruamel attaches the blank lines and comments below a section to its last key. A key that is added
        # would land below them, so they are taken off and attached to whichever key is last afterwards.
        # If the value ends in a list they stay put, since ruamel would write them between its key and items.
        lines_below = _detach_lines_below(section) if _ends_in_scalar(value) else ""
        put(tree, key, _as_commented(value))
        if lines_below:
            _attach_lines_below(section, lines_below)
        text = dump(tree)
        if self.values is None:  # ruamel attaches comments to values, and so drops them if there are none
            comments = re.findall(r"^[ \t]*#[^\r\n]*", self._text, re.MULTILINE)
            text = "\n".join([*comments, text])
        newline = "\r\n" if "\r\n" in self._text else "\n"
        return text.replace("\n", newline)

    def _load(self) -> Any:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):
            return _yaml().load(self._text.replace("\r\n", "\n"))

    def _refuse_oversized(self) -> None:
        """Check the limits before any tree is built, since building one recurses and is slow."""
        if len(self._text) > MAX_VALUES:  # a shorter text has no room for that many values
            # ruamel parses in Python, and takes seconds to reach the limit. libyaml is fifty times as fast.
            # It knows only YAML 1.1, so whether the syntax is right is left to ruamel.
            import yaml as pyyaml  # type: ignore[import-untyped]

            with suppress(pyyaml.YAMLError):
                self._check_limits(
                    pyyaml.parse(self._text, getattr(pyyaml, "CSafeLoader", pyyaml.SafeLoader))
                )
        self._check_limits(_yaml().parse(self._text))

    def _check_limits(self, events: Iterable[object]) -> None:
        """Raise at the first parser event past a limit. ruamel and PyYAML name their events alike."""
        # For each open collection, how much one of its nodes adds to the count of values. The parser gives
        # a mapping's entry as two nodes, the key and then the value, so each of them adds a half.
        weights = [1.0]
        value_count = 0.0
        for event in events:
            kind = type(event).__name__
            if kind in ("ScalarEvent", "AliasEvent", "MappingStartEvent", "SequenceStartEvent"):
                value_count += weights[-1]
            if kind == "MappingStartEvent":
                weights.append(0.5)
            elif kind == "SequenceStartEvent":
                weights.append(1.0)
            elif kind in ("MappingEndEvent", "SequenceEndEvent"):
                weights.pop()
            if len(weights) - 1 > MAX_DEPTH or value_count > MAX_VALUES:
                raise self._too_large()

    def _to_plain(self, node: Any, key: Key) -> Any:
        """Strip ruamel's types from the tree at `key`, and record its line numbers."""
        # Aliases can expand a short file without bound, so the limits are checked again here.
        self._value_count += 1
        if len(key) > MAX_DEPTH or self._value_count > MAX_VALUES:
            raise self._too_large()
        if isinstance(node, CommentedMap | CommentedSeq):
            for part, (line, *_) in (node.lc.data or {}).items():
                self.lines[*key, part if isinstance(node, list) else str(part)] = line + 1
        if isinstance(node, dict):
            return {str(name): self._to_plain(item, (*key, str(name))) for name, item in node.items()}
        if isinstance(node, list):
            return [self._to_plain(item, (*key, index)) for index, item in enumerate(node)]
        if isinstance(node, _Spelt):
            node = _as_setting_takes_it(node, key)
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        for plain_type in (int, float, str):
            if isinstance(node, plain_type):
                return plain_type(node)
        return node

    def _not_yaml(self, error: Exception) -> WorkbenchError:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or first_line(error)
        fix = "Write each key once, as `key: value`; indent with spaces; quote text with symbols."
        if "\xa0" in self._text:
            fix += " Retype its no-break spaces, which look like plain ones."
        where = Place(file=self.name, line=mark.line + 1) if mark else self.name
        return WorkbenchError(f"not valid YAML: {problem}", where=where, fix=fix)

    def _too_large(self) -> WorkbenchError:
        return WorkbenchError(
            f"past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values",
            where=self.name,
            fix="Flatten it, and look for an alias that repeats itself.",
        )


def _as_setting_takes_it(spelt: _Spelt, key: Key) -> Any:
    """Choose between a scalar's text and the number or date that YAML made of it.

    A setting that takes either text or an integer, such as a column's name or index, gets the integer: `01`
    is column 1. The exception is an option of `launch.slurm`, which sbatch must get as it was written: the
    account `0123` stays text.
    """
    types = types_at(key)
    if str not in types:
        return spelt.value
    text = spelt.node.value
    if int not in types or not isinstance(spelt.value, int):
        return text
    if key[-3:-1] == ("launch", "slurm") and str(spelt.value) != text:
        return text
    return spelt.value


def _ends_in_scalar(value: Any) -> bool:
    if isinstance(value, dict) and value:
        return _ends_in_scalar(list(value.values())[-1])
    return not isinstance(value, dict | list)


def _as_commented(value: Any) -> Any:
    """Turn mappings into ruamel's, which can carry comments."""
    if isinstance(value, dict):
        return CommentedMap((name, _as_commented(item)) for name, item in value.items())
    return value


def _last_key(section: CommentedMap) -> tuple[CommentedMap, Any]:
    """Return the key on the section's last line, however deeply nested, with the mapping that holds it."""
    last = next(reversed(section), None)
    value = section.get(last)
    if isinstance(value, CommentedMap) and value and not value.fa.flow_style():
        return _last_key(value)
    return section, last


def _detach_lines_below(section: CommentedMap) -> str:
    """Remove and return the comments and blank lines that follow the section's last line."""
    mapping, last = _last_key(section)
    comment = mapping.ca.items.get(last, [None] * _COMMENT_SLOTS)[_AFTER_VALUE]
    if not comment or not comment.value.startswith(("#", "\n")):
        return ""
    same_line, _, lines_below = comment.value.partition("\n")
    comment.value = same_line + "\n"
    return lines_below


def _attach_lines_below(section: CommentedMap, lines: str) -> None:
    """Put what `_detach_lines_below` returned after the section's last line."""
    mapping, last = _last_key(section)
    comments = mapping.ca.items.setdefault(last, [None] * _COMMENT_SLOTS)
    if not comments[_AFTER_VALUE]:
        comments[_AFTER_VALUE] = CommentToken("\n", CommentMark(0))
    comments[_AFTER_VALUE].value += lines
