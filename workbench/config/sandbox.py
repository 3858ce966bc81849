"""Render a user's Jinja template within a fixed budget of work.

Jinja's sandbox keeps a template away from Python's internals, but lets it compute for ever or fill the
memory. This module counts the work instead of timing it, so whether a template is accepted does not depend on
the machine's speed. It charges for three things:

- each statement and expression that is evaluated, which bounds loops, macros and recursion;
- the size of each value, which bounds what any operation can be given;
- in advance, the few operations whose result can be far larger than their operands, such as `**`.
"""

import re
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from functools import wraps
from itertools import islice
from string import Formatter
from typing import Any

from jinja2 import BaseLoader, Environment, StrictUndefined, TemplateError, nodes, pass_context
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from workbench.files import MAX_SETTINGS_BYTES

MAX_STEPS = 100_000
"""The budget. A step is one evaluated statement or expression, or a few items or characters of a value."""
MAX_SYNTAX_TOKENS = 5_000
"""Bounds the time to compile. Each name, literal, operator and delimiter is a token, as is a run of text."""
MAX_INTEGER_BITS = 4096
"""Arithmetic on integers takes more than linear time, so their size has a limit of its own."""

# Work is counted in characters. The other costs are in rough proportion to the time that they take.
_STEP_COST = 32
_ITEM_COST = 16
_CALL_COST = 2 * _STEP_COST
_IMPORT_COST = 20 * _STEP_COST
_FILTERED_CHARACTER_COST = 3
_PASSES_OVER_VARIABLES = 64

# The filters and methods whose work is not bounded by the size of their operands.
_SIZED_BY_A_NUMBER = {
    "batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "to_bytes", "tojson",
    "zfill",
}  # fmt: skip
"""These take a width or a count."""
_REPEATING = {
    "indent", "join", "lstrip", "replace", "rstrip", "strip", "tojson", "translate", "trim", "urlize",
    "wordwrap",
}  # fmt: skip
"""These may write or search an argument once for each part of their subject."""
_QUADRATIC = {"pprint", "striptags", "sum", "urlize", "wordwrap"}
"""These may go over their subject once for each part of it."""
_COSTLY = _SIZED_BY_A_NUMBER | _REPEATING | _QUADRATIC

_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+#* .\d]*)")
"""A field of `%` formatting. The group holds its width and precision."""
_CHARGE_FILTER = "charge the budget"
"""The name of the filter that is added to every expression. No template can spell it."""


class OverBudgetError(ValueError):
    """A template computes too much."""


def render_within_limits(source: str, variables: dict[str, Any], loader: BaseLoader) -> str:
    """Render `source`, which can include the templates of `loader`.

    Raise ValueError if it is too long, computes too much or renders too much. Whatever the template itself
    raises is passed on.
    """
    environment = _BudgetedEnvironment(
        ImmutableSandboxedEnvironment(loader=loader, undefined=StrictUndefined)
    )
    _check_length(source, environment)
    pieces = []
    size = 0
    for piece in environment.from_string(source).generate(variables):
        size += len(piece)
        if size > MAX_SETTINGS_BYTES:
            raise ValueError("it renders more than the limit of 1 MiB")
        pieces.append(piece)
    return "".join(pieces)


def _check_length(source: str, environment: Environment) -> None:
    tokens = (kind for _, kind, _ in environment.lex(source) if kind != "whitespace")
    if any(islice(tokens, MAX_SYNTAX_TOKENS, None)):
        raise ValueError(f"it is longer than the limit of {MAX_SYNTAX_TOKENS:,} Jinja tokens")


class BudgetedTemplate:
    """A template that is rendered many times, each time with a budget of its own."""

    def __init__(self, tree: nodes.Template, like: Environment) -> None:
        """Compile what `parse` returned, with the filters and globals of `like`."""
        self._environment = _BudgetedEnvironment(like)
        self._template = self._environment.from_string(tree)

    @staticmethod
    def parse(source: str, like: Environment) -> nodes.Template:
        """Parse a template, or raise ValueError if it is too long."""
        _check_length(source, like)
        return like.parse(source)

    def render(self, variables: dict[str, Any], size: int) -> str:
        """Render it, or raise `OverBudgetError`. The budget grows with `size`, the variables' characters."""
        self._environment.renew_budget(extra=_PASSES_OVER_VARIABLES * size)
        pieces = []
        for piece in self._template.generate(variables):
            self._environment.spend_on_output(piece)
            pieces.append(piece)
        return "".join(pieces)


def check_budget(source: str, like: Environment, trials: list[dict[str, Any]]) -> None:
    """Raise `OverBudgetError` if `source` computes too much with any of these sets of variables.

    It runs with the syntax, filters and globals of `like`. Its other errors are for its real use to report.
    """
    environment = _BudgetedEnvironment(like)
    try:
        template = environment.from_string(source)
        for variables in trials:
            environment.renew_budget()
            try:
                template.render(variables)
            except OverBudgetError:
                raise
            except Exception:  # a template can raise anything, and may still take the next trial
                continue
    except TemplateError:
        return


class _AddCharges(NodeTransformer):
    """Rewrites a parsed template so that it pays as it runs: `x` becomes `x | charge`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        call = node.call if isinstance(node, nodes.CallBlock) else None
        super().generic_visit(node)
        if isinstance(node, nodes.CallBlock) and call:
            node.call = call  # Jinja needs a bare call here; its arguments still pay
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            # These bodies can run many times. Each run pays for their statements, even if there are none.
            node.body.insert(0, nodes.ExprStmt(_charged(nodes.Const(None), node, _statements_cost(node))))
        is_target = getattr(node, "ctx", "load") != "load"  # the `x` of `set x = ...` or `for x in ...`
        if isinstance(node, nodes.Expr) and not is_target and not isinstance(node, nodes.Slice | nodes.NSRef):
            return _charged(node, node, _STEP_COST)
        return node


def _charged(expression: nodes.Expr, at: nodes.Node, cost: int) -> nodes.Filter:
    """Wrap an expression so that it pays `cost` and its value's size. `at` gives the line for errors."""
    return nodes.Filter(expression, _CHARGE_FILTER, [nodes.Const(cost)], [], None, None, lineno=at.lineno)


def _statements_cost(block: nodes.Node) -> int:
    """Return the cost of running a block's statements once, without their expressions."""
    is_import = isinstance(block, nodes.Include | nodes.Import | nodes.FromImport)
    inner = [child for child in block.iter_child_nodes() if isinstance(child, nodes.Stmt)]
    return (_IMPORT_COST if is_import else _STEP_COST) + sum(map(_statements_cost, inner))


class _ChargingCodeGenerator(CodeGenerator):
    """Compiles every template of an environment, included ones too, with `_AddCharges` applied."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        _AddCharges().visit(node)
        node.set_environment(self.environment)
        super().visit_Template(node, frame)


class _BudgetedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox that raises `OverBudgetError` once its budget is spent."""

    code_generator_class = _ChargingCodeGenerator
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, like: Environment) -> None:
        """Take the loader, syntax, filters and globals of another environment."""
        super().__init__(
            loader=like.loader,
            undefined=like.undefined,
            finalize=like.finalize,
            trim_blocks=like.trim_blocks,
            lstrip_blocks=like.lstrip_blocks,
            extensions=[type(extension) for extension in like.extensions.values()],
            optimized=False,  # the optimizer would evaluate constant expressions while it compiles
        )
        self.renew_budget()
        self.globals = dict(like.globals)
        del self.globals["lipsum"]  # it makes any amount of random prose
        # `map` and `select` call filters and tests outside any expression, so those pay for themselves.
        self.filters = {name: self._paying(name, function) for name, function in like.filters.items()}
        self.tests = {name: self._paying(name, function) for name, function in self.tests.items()}
        self.filters[_CHARGE_FILTER] = self._charge_expression

    def renew_budget(self, extra: int = 0) -> None:
        self._budget = MAX_STEPS * _STEP_COST + extra

    def spend_on_output(self, text: str) -> None:
        self._spend(len(text))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            if abs(left) > 1:
                _check_integer((left.bit_length() - 1) * right)  # the power has at least this many bits
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, str | bytes | list | tuple) and isinstance(count, int):
                    self._require(len(sequence) * count)  # the result pays for itself
        elif operator == "%" and isinstance(left, str | bytes):
            self._pay_for_formatting(_PERCENT_FIELD.findall(str(left)), right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._spend(_CALL_COST)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int):
            args = _consumed(args)
            # In a loop or block Jinja adds keywords of its own, whose names start with an underscore.
            arguments = [*args, *(value for name, value in kwargs.items() if not name.startswith("_"))]
            if isinstance(subject, str) and method.__name__ in ("format", "format_map"):
                specs = [spec for _, _, spec, _ in Formatter().parse(subject) if spec is not None]
                self._pay_for_formatting(specs, arguments)
            self._pay_for_call(method.__name__, subject, arguments)
        return super().call(context, function, *args, **kwargs)

    def _paying(self, name: str, function: Any) -> Callable[..., Any]:
        """Wrap one of Jinja's filters or tests so that each call pays before it runs."""
        # Some take Jinja's context or environment before their subject.
        subject_index = 1 if hasattr(function, "jinja_pass_arg") else 0

        @wraps(function)
        def paying(*args: Any, **kwargs: Any) -> Any:
            self._spend(_CALL_COST)
            if name in _COSTLY:
                args = _consumed(args)
            subject, *arguments = [*args[subject_index:], *kwargs.values()]
            if isinstance(subject, str):
                self._spend(_FILTERED_CHARACTER_COST * len(subject))  # `sort` and others loop in Python
                if name in ("format", "divisibleby", "even", "odd"):  # each computes `subject % something`
                    self._pay_for_formatting(_PERCENT_FIELD.findall(subject), arguments)
            self._pay_for_call(name, subject, arguments)
            return function(*args, **kwargs)

        return paying

    @pass_context  # which stops Jinja from calling it while it compiles
    def _charge_expression(self, context: Context, value: Any, cost: int) -> Any:
        self._spend(cost)
        self._pay_for_size(value)
        return value

    def _spend(self, cost: int) -> None:
        self._require(cost)
        self._budget -= cost

    def _require(self, cost: int) -> None:
        if cost > self._budget:
            raise OverBudgetError(
                f"it computes more than the limit of {MAX_STEPS:,} steps; "
                "look for a long loop, deep recursion or a huge value"
            )

    def _pay_for_size(self, value: Any) -> int:
        """Pay for a value and all that it contains, and return what that cost."""
        budget_before = self._budget
        for _ in self._walk(value):
            pass
        return budget_before - self._budget

    def _walk(self, value: Any) -> Iterator[Any]:
        """Yield a value and all that it contains, paying on the way.

        A list that is held twice is paid for twice, since printing or comparing the value visits it twice.
        """
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, int):
                _check_integer(item.bit_length())
                self._spend(item.bit_length() // 8)
            elif isinstance(item, str | bytes | range):
                self._spend(len(item))
            else:
                contents = _contents(item)
                self._spend(_ITEM_COST * len(contents))
                pending += contents
            yield item

    def _pay_for_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Pay for the worst case of the filter, test or method called `name`."""
        subject_size = self._pay_for_size(subject)
        arguments_size = self._pay_for_size(arguments)
        if name in _SIZED_BY_A_NUMBER:
            number = sum(abs(argument) for argument in arguments if isinstance(argument, int))
            self._spend((_STEP_COST + subject_size) * number)
        if name in _REPEATING:
            self._spend(subject_size * arguments_size // _ITEM_COST)
        if name in _QUADRATIC:
            self._spend((subject_size // _STEP_COST) ** 2)

    def _pay_for_formatting(self, specs: list[str], arguments: Any) -> None:
        """Pay for filling in format fields. `specs` has each field's width and precision as written."""
        arguments_size = self._pay_for_size(arguments)
        for spec in specs:
            widths = [int(digits) for digits in re.findall(r"\d+", spec)]
            if "*" in spec or "{" in spec:  # the width is one of the arguments
                widths += [abs(int(item)) for item in self._walk(arguments) if _is_whole_number(item)]
            self._spend(arguments_size + sum(widths))


def _contents(value: Any) -> list[Any]:
    """List the values that a container holds directly. Anything else holds none."""
    if isinstance(value, Namespace):
        value = value._Namespace__attrs  # it has no public way to list them
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | ItemsView | KeysView | ValuesView):
        return list(value)
    return []


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and value.isdecimal())


def _consumed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn the lazy results of filters such as `map` into lists, whose size can be measured."""
    return tuple(list(argument) if isinstance(argument, Iterator) else argument for argument in arguments)


def _check_integer(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverBudgetError(f"it computes a number beyond the limit of {MAX_INTEGER_BITS:,} bits")
