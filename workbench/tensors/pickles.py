"""Reads a pickle as data. Nothing that it names is imported or called.

`pickle.Unpickler` with a `find_class` is not enough: a few damaged bytes can make it allocate
gigabytes for its memo, overflow the C stack on a nested key, or set attributes on what it resolved.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

MAX_OPERATIONS = 10_000_000
MAX_ARGUMENTS = 16

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(kind in opcode.name for kind in ("INT", "LONG", "STRING", "BYTE", "UNICODE", "FLOAT"))
} - {"LONG_BINGET", "LONG_BINPUT"}


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function that the pickle refers to."""

    text: str


@dataclass(frozen=True, slots=True)
class Unknown:
    """What calling an unknown name would have made."""

    what: str


class TooLongError(Exception):
    pass


def _set_items(target: Any, items: list[Any]) -> None:
    if not isinstance(target, Unknown):
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing a nested key can take for ever, and chosen integers all collide.
            is_plain = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**60)
            is_scalar = key is None or isinstance(key, float)
            target[key if is_plain else str(key) if is_scalar else f"<key {len(target)}>"] = value


def load(data: bytes, builders: Mapping[str, Callable[..., Any]], persistent: Callable[[Any], Any]) -> Any:
    """Plain containers and scalars, what `builders` make of the calls they know, and `Unknown`s."""

    def call(function: Any, arguments: Any) -> Any:
        if not isinstance(function, Name):
            return function if isinstance(function, Unknown) else Unknown("a call")
        builder = builders.get(function.text)
        return builder(*arguments[:MAX_ARGUMENTS]) if builder else Unknown(function.text)

    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    argument: Any
    for done, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        operation = opcode.name
        if done > MAX_OPERATIONS:
            raise TooLongError
        if operation in ("LONG_BINPUT", "BINPUT", "PUT"):
            memo[argument] = stack[-1]
        elif operation in _LITERALS:
            stack.append(argument)
        elif operation in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif operation == "MARK":
            marked.append(stack)
            stack = []
        elif operation in _CONSTANTS:
            stack.append(_CONSTANTS[operation])
        elif operation in _TUPLES:
            stack.append(tuple([stack.pop() for _ in range(_TUPLES[operation])][::-1]))
        elif operation in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            if operation == "NEWOBJ_EX":
                stack.pop()
            arguments = stack.pop()
            stack[-1] = call(stack[-1], arguments)
        elif pickletools.markobject in opcode.stack_before:
            items, stack = stack, marked.pop()
            _close_mark(operation, stack, items)
        elif operation == "BINPERSID":
            stack[-1] = persistent(stack[-1])
        elif operation == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif operation == "STOP":
            break
        else:
            _rare_operation(operation, stack, argument)
    return stack.pop()


def _close_mark(operation: str, stack: list[Any], items: list[Any]) -> None:
    if operation in ("TUPLE", "FROZENSET", "LIST"):
        stack.append(items if operation == "LIST" else tuple(items))
    elif operation in ("SETITEMS", "DICT"):
        if operation == "DICT":
            stack.append({})
        _set_items(stack[-1], items)
    elif operation in ("APPENDS", "ADDITEMS"):
        if not isinstance(stack[-1], Unknown):
            stack[-1].extend(items)
    elif operation != "POP_MARK":
        stack.append(Unknown("an old-style instance"))


def _rare_operation(operation: str, stack: list[Any], argument: Any) -> None:
    match operation:
        case "EMPTY_DICT":
            stack.append({})
        case "EMPTY_LIST" | "EMPTY_SET":
            stack.append([])
        case "APPEND":
            _close_mark("APPENDS", stack, [stack.pop()])
        case "SETITEM":
            _close_mark("SETITEMS", stack, [stack.pop(-2), stack.pop()])
        case "GLOBAL":
            stack.append(Name(argument.replace(" ", ".")[:200]))
        case "STACK_GLOBAL":
            stack.append(Name(".".join([stack.pop(-2)[:100], stack.pop()[:100]])))
        case "BUILD" | "POP":  # an object's attributes are never set
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case "PROTO" | "FRAME":
            pass
        case _:
            raise ValueError(f"it uses the operation {operation}")
