"""Reads a pickle as data. Nothing that the pickle names is imported or called.

A pickle is a program for a stack machine, whose operations `pickletools` documents and decodes. Most push a
value, or combine the top few. MARK starts a group of any length, such as a list's items, which a later
operation takes off the stack. PUT and GET keep values in a table called the memo, which is how one object can
appear twice. GLOBAL pushes a class or function by name, and REDUCE calls it. This module runs that machine
with a GLOBAL that only records the name, and a REDUCE that calls only the functions that it is given.

`pickle.Unpickler` with a `find_class` is not enough: a few damaged bytes can make it allocate gigabytes for
its memo, overflow the C stack on a nested key, or set attributes on what it resolved.
"""

import pickletools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.tensors.sources import MalformedError

MAX_OPERATIONS = 10_000_000
MAX_ARGUMENTS = 16

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# The operations that push their own argument: a number, a string or bytes.
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(kind in opcode.name for kind in ("INT", "LONG", "STRING", "BYTE", "UNICODE", "FLOAT"))
} - {"LONG_BINGET", "LONG_BINPUT"}


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or other global that the pickle refers to."""

    name: str
    """Its module and its name, such as `torch.FloatStorage`."""


@dataclass(frozen=True, slots=True)
class Unknown:
    """The stand-in for an object that is not rebuilt."""

    what: str
    """What the user is told was skipped: the name that would have been called, or a description."""


class TooLongError(Exception):
    """The pickle has more than MAX_OPERATIONS operations."""


def load(
    data: bytes, builders: Mapping[str, Callable[..., Any]], persistent_load: Callable[[Any], Any]
) -> Any:
    """Return the content of a pickle, in which sets become lists and frozen sets become tuples.

    A call of a global is made with the function that `builders` has under its name, and any other call gives
    an `Unknown`. `persistent_load` resolves references to data outside the pickle, as torch's storages are.
    A malformed pickle raises MalformedError, or whatever its operations run into, such as IndexError.
    """

    def call(function: Any, arguments: Any) -> Any:
        if isinstance(function, Unknown):
            return function
        if not isinstance(function, Global):
            return Unknown("a call")
        if function.name not in builders:
            return Unknown(function.name)
        return builders[function.name](*arguments[:MAX_ARGUMENTS])

    stack: list[Any] = []  # the values since the last MARK
    outer_stacks: list[list[Any]] = []  # for each open MARK, the values before it
    memo: dict[Any, Any] = {}
    # The operations are tested roughly in the order of how often a checkpoint uses them.
    for done, (opcode, argument, _) in enumerate(_operations(data)):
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
            outer_stacks.append(stack)
            stack = []
        elif operation in _CONSTANTS:
            stack.append(_CONSTANTS[operation])
        elif operation in _TUPLE_LENGTHS:
            last_first = [stack.pop() for _ in range(_TUPLE_LENGTHS[operation])]
            stack.append(tuple(last_first[::-1]))
        elif operation in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            if operation == "NEWOBJ_EX":
                stack.pop()  # the keyword arguments
            arguments = stack.pop()
            stack[-1] = call(stack[-1], arguments)
        elif pickletools.markobject in opcode.stack_before:
            items = stack
            stack = outer_stacks.pop()
            _take_items(operation, stack, items)
        elif operation == "BINPERSID":
            stack[-1] = persistent_load(stack[-1])
        elif operation == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif operation == "STOP":
            break
        else:
            _run_rare_operation(operation, stack, argument)
    return stack.pop()


def _operations(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    """Yield each operation with its argument and position, and pass on why decoding fails, if it does."""
    try:
        yield from pickletools.genops(data)
    except UnicodeError:  # a ValueError too, but its message would mean nothing to a user
        raise
    except ValueError as error:
        raise MalformedError(str(error)) from None


def _take_items(operation: str, stack: list[Any], items: list[Any]) -> None:
    """Run an operation that consumes `items`, the values since the last MARK."""
    match operation:
        case "TUPLE" | "FROZENSET":
            stack.append(tuple(items))
        case "LIST":
            stack.append(items)
        case "DICT":
            stack.append({})
            _set_items(stack[-1], items)
        case "SETITEMS":
            _set_items(stack[-1], items)
        case "APPENDS" | "ADDITEMS":
            if not isinstance(stack[-1], Unknown):
                stack[-1].extend(items)
        case "POP_MARK":
            pass
        case _:  # INST and OBJ
            stack.append(Unknown("an old-style instance"))


def _set_items(target: Any, items: list[Any]) -> None:
    """Store `items`, in which keys and values alternate, in the dict `target`."""
    if isinstance(target, Unknown):
        return
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Only keys that are cheap to hash are kept. A nested one can take for ever, and huge integers can be
        # chosen so that they all collide.
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**60):
            target[key] = value
        elif key is None or isinstance(key, float):
            target[str(key)] = value
        else:
            target[f"<key {len(target)}>"] = value


def _run_rare_operation(operation: str, stack: list[Any], argument: Any) -> None:
    match operation:
        case "EMPTY_DICT":
            stack.append({})
        case "EMPTY_LIST" | "EMPTY_SET":
            stack.append([])
        case "APPEND":
            _take_items("APPENDS", stack, [stack.pop()])
        case "SETITEM":
            value = stack.pop()
            key = stack.pop()
            _set_items(stack[-1], [key, value])
        case "GLOBAL":  # the argument is "module name"
            stack.append(Global(argument.replace(" ", ".")[:200]))
        case "STACK_GLOBAL":
            name = stack.pop()
            module = stack.pop()
            stack.append(Global(".".join([module[:100], name[:100]])))
        case "BUILD" | "POP":  # BUILD would set an object's attributes, which are dropped instead
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case "PROTO" | "FRAME":
            pass
        case _:
            raise MalformedError(f"it uses the operation {operation}")
