"""The forms in which a scoring function may be written, and the arguments that each is called with."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from workbench.scoring.cases import Completed, Scorable, is_chat

ANY_KEYWORD = "**"
CALLBACKS = ("log_metric", "log_extra")
"""The arguments of TRL's that are functions. They are made in the user's process."""


class Progress(NamedTuple):
    """How far training has come. Outside a run both are 0."""

    step: int = 0
    """How many steps are done."""
    steps: int = 0


def _columns(case: Scorable) -> dict[str, Any]:
    return case.row_values.get("columns", {})


def _ground_truth(case: Scorable) -> Any:
    return case.row_values.get("ground_truth", case.reference)


def _own_arguments(each: Completed) -> dict[str, Any]:
    case = each.case
    return _columns(case) | {
        "prompt": case.messages[-1]["content"] if case.messages else "",
        "completion": each.text,
        "reference": case.reference,
        "messages": case.messages,
    }


def _verl_arguments(each: Completed) -> dict[str, Any]:
    columns = _columns(each.case)
    return {
        "data_source": columns.get("data_source"),
        "solution_str": each.text,
        "ground_truth": _ground_truth(each.case),
        "extra_info": columns.get("extra_info") or {},
    }


def _verl_batch_arguments(each: Completed) -> dict[str, Any]:
    return {f"{name}s": value for name, value in _verl_arguments(each).items()}


def _trl_arguments(each: Completed, as_chat: bool = False) -> dict[str, Any]:
    case = each.case
    prompt: Any = case.messages
    completion: Any = each.messages or [{"role": "assistant", "content": each.text}]
    if not (as_chat or each.messages or is_chat(case)):
        prompt, completion = case.messages[-1]["content"] if case.messages else "", each.text
    given = {"prompts": prompt, "completions": completion, "completion_ids": list(map(int, each.ids))}
    return {name: value for name, value in _columns(case).items() if name != "completion"} | given


class Form(NamedTuple):
    """One way of writing a scoring function."""

    marks: tuple[str, ...]
    """A function with any of these parameters has this form."""
    names: tuple[str, ...]
    """The arguments that do not depend on the data's columns."""
    is_batched: bool
    """Whether each argument is a list with an item for each completion, and so is the result."""
    of_one: Callable[[Completed], dict[str, Any]]


OWN = Form(
    ("completion",),
    ("prompt", "completion", "reference", "messages"),
    False,
    _own_arguments,
)
TRL = Form(
    ("prompts", "completions", "completion_ids"),
    ("prompts", "completions", "completion_ids", "trainer_state", *CALLBACKS),
    True,
    _trl_arguments,
)
VERL = Form(
    ("solution_str",),
    ("data_source", "solution_str", "ground_truth", "extra_info"),
    False,
    _verl_arguments,
)
VERL_BATCH = Form(
    ("solution_strs",),
    ("data_sources", "solution_strs", "ground_truths", "extra_infos"),
    True,
    _verl_batch_arguments,
)

_ON_REQUEST: dict[str, Callable[[Completed], Any]] = {
    "reference": lambda each: each.case.reference,
    "ground_truth": lambda each: _ground_truth(each.case),
    "completion_ids": lambda each: list(map(int, each.ids)),
}
"""What a function of any form gets by declaring it, unless a column has that name."""


def form_of(parameters: Collection[str]) -> Form:
    """Tell a function's form by its parameters' names."""
    forms = (OWN, VERL, VERL_BATCH, TRL)
    return next((form for form in forms if any(mark in parameters for mark in form.marks)), OWN)


def needed_columns(parameters: dict[str, bool]) -> list[str]:
    """List the required parameters that only a column of the data can fill."""
    given = {*form_of(parameters).names, *_ON_REQUEST}
    return [name for name, is_required in parameters.items() if is_required and name not in given]


def arguments_for(
    parameters: dict[str, bool], batch: Sequence[Completed], progress: Progress, as_chat: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the keyword arguments of one call, and the names of the callbacks to add to them.

    Unless the form is batched, `batch` holds one completion. A row that lacks a column has None for it.
    """
    form = form_of(parameters)
    rows = []
    for each in batch:
        offered = _trl_arguments(each, as_chat) if form is TRL else form.of_one(each)
        declared = {name: read(each) for name, read in _ON_REQUEST.items() if name in parameters}
        declared |= {name: value for name, value in _columns(each.case).items() if name in parameters}
        rows.append(declared | offered)
    names = dict.fromkeys([*(name for row in rows for name in row), *needed_columns(parameters)])
    arguments: dict[str, Any] = {
        name: [row.get(name) for row in rows] if form.is_batched else rows[0].get(name) for name in names
    }
    if form is TRL:
        arguments["trainer_state"] = SimpleNamespace(global_step=progress.step, max_steps=progress.steps)
        arguments |= dict.fromkeys(CALLBACKS)
    if ANY_KEYWORD not in parameters:
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    callbacks = [name for name in CALLBACKS if form is TRL and name in arguments]
    return {name: value for name, value in arguments.items() if name not in callbacks}, callbacks
