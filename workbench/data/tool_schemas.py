"""Describes the user's tools to a model, as the JSON schemas that chat templates take.

The schemas are part of every prompt, and merely looking at the data must not run the user's code. So they are
read from the source: transformers describes a stand-in that has the function's signature and docstring.
"""

import ast
import inspect
import operator
from contextlib import suppress
from typing import Any, Literal, Optional, Union

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.models.lazy_transformers import import_transformers

_TYPES: dict[str, Any] = {
    "str": str, "int": int, "float": float, "bool": bool, "list": list, "dict": dict, "tuple": tuple,
    "List": list, "Dict": dict, "Tuple": tuple,
    "Any": Any, "Literal": Literal, "Optional": Optional, "Union": Union,
}  # fmt: skip
_DOCSTRING_FIX = (
    "Say what the tool does, and then under `Args:` give a line `name: meaning` for each argument."
)
_TYPE_FIX = "Use str, int, float, bool, Literal, or a list, dict or union of those."

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def tool_functions(project: Project) -> dict[str, str]:
    """Map the name by which the model calls each tool to its `file.py:name`."""
    settings = project.settings.tool_use
    return {function.rpartition(":")[2]: function for function in settings.tools} if settings else {}


def tool_definitions(project: Project) -> list[tuple[str, _Function]]:
    """Parse each tool's `def`, and return it with the name of its file. It does not need transformers."""
    where = project.where(project.settings.spec.key("tools"))
    definitions = []
    for name, function in tool_functions(project).items():
        file = function.rpartition(":")[0]
        if not project.path(file).is_file():
            raise WorkbenchError(
                f"there is no file {file}", where=where, fix="Give its path from wb.yaml's folder."
            )
        try:
            tree = ast.parse(project.path(file).read_bytes())
        except (SyntaxError, ValueError, RecursionError) as error:
            place = Place(file=file, line=getattr(error, "lineno", None) or 1)
            raise WorkbenchError(getattr(error, "msg", str(error)), where=place, fix="Correct it.") from None
        found = [node for node in tree.body if isinstance(node, _Function) and node.name == name]
        if not found:
            fix = f"Write `def {name}(...):` at its top level. That may call a function from anywhere else."
            raise WorkbenchError(f"{file} defines no function {name}", where=where, fix=fix)
        definitions.append((file, found[-1]))
    return definitions


def tool_schemas(project: Project) -> list[dict[str, Any]]:
    """Return what `transformers.utils.get_json_schema` gives for each tool, without running any."""
    return [_schema(file, definition) for file, definition in tool_definitions(project)]


def _type_of(node: ast.expr) -> Any:
    """Evaluate a type hint that is made of `_TYPES` and constants. Any other raises an exception."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return _TYPES[name]
        case ast.Constant(value=str(quoted)):
            return _type_of(ast.parse(quoted, mode="eval").body)
        case ast.Constant(value=None):
            return type(None)
        case ast.BinOp(op=ast.BitOr()):
            return operator.or_(_type_of(node.left), _type_of(node.right))
        case ast.Tuple():
            return tuple(map(_type_of, node.elts))
        case ast.Subscript():
            generic = _type_of(node.value)
            return generic[ast.literal_eval(node.slice) if generic is Literal else _type_of(node.slice)]
    raise TypeError(node)


_NOT_A_TYPE = (KeyError, TypeError, ValueError, SyntaxError, RecursionError)


def _parameters(file: str, definition: _Function) -> list[inspect.Parameter]:
    arguments, name = definition.args, definition.name
    if other := next(filter(None, [*arguments.posonlyargs, arguments.vararg, arguments.kwarg]), None):
        message = f"{name} takes `{other.arg}` in a way that a model's call cannot give"
        fix = "Give it only named arguments, with no /, *args or **kwargs."
        raise WorkbenchError(message, where=Place(file=file, line=other.lineno), fix=fix)
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = []
    for argument, default in zip(
        [*arguments.args, *arguments.kwonlyargs], [*defaults, *arguments.kw_defaults], strict=True
    ):
        place = Place(file=file, line=argument.lineno)
        if argument.annotation is None:
            raise WorkbenchError(f"`{argument.arg}` of {name} has no type hint", where=place, fix=_TYPE_FIX)
        try:
            hint = _type_of(argument.annotation)
        except _NOT_A_TYPE:
            message = f"the type of `{argument.arg}` of {name} cannot be described to a model"
            raise WorkbenchError(message, where=place, fix=_TYPE_FIX) from None
        value = inspect.Parameter.empty if default is None else None  # a schema says only whether it has one
        parameters.append(
            inspect.Parameter(argument.arg, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=hint)
        )
    return parameters


def _schema(file: str, definition: _Function) -> dict[str, Any]:
    parameters = _parameters(file, definition)

    def stand_in() -> None: ...

    stand_in.__name__, stand_in.__doc__ = definition.name, ast.get_docstring(definition)
    vars(stand_in)["__signature__"] = inspect.Signature(parameters)
    stand_in.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    if definition.returns:
        with suppress(*_NOT_A_TYPE):  # the result becomes text, so it may be of any type
            stand_in.__annotations__["return"] = _type_of(definition.returns)
    utils = import_transformers().utils
    place = Place(file=file, line=definition.lineno)
    try:
        return utils.get_json_schema(stand_in)
    except utils.TypeHintParsingException as error:
        raise WorkbenchError(str(error.args[0]), where=place, fix=_TYPE_FIX) from None
    except (utils.DocstringParsingException, ValueError, TypeError) as error:  # `(choices: ...)` is JSON
        raise WorkbenchError(str(error), where=place, fix=_DOCSTRING_FIX) from None


def with_own_tools(
    of_row: list[dict[str, Any]] | None, schemas: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return the tools that a row offers, and after them those of `schemas` that it does not describe."""
    described = {tool["function"]["name"] for tool in of_row or []}
    return [*(of_row or []), *(tool for tool in schemas if tool["function"]["name"] not in described)]
