"""The scorers of a completion: the built-in checks, regular expressions and the user's functions.

`Scorers` reports each by name, as a metric. `RuleRewards` adds them up, as a reward.
"""

import inspect
import math
import numbers
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
from pydantic import ValidationError

from workbench.config.document import Document
from workbench.config.project import Project
from workbench.config.scorer_settings import REWARD_ARGUMENTS, MetricEntry, Reward, named_rules
from workbench.errors import WorkbenchError
from workbench.scoring.json_answers import json_equal, json_fields, json_valid
from workbench.scoring.math_answers import same_math
from workbench.scoring.numbers import same_number


class Scorable(Protocol):
    """A row whose completion is scored."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns of the prompt, without the answer."""

    @property
    def reference(self) -> str | None:
        """The right answer, if the row has one."""

    @property
    def file(self) -> str:
        """The data file that holds the row."""

    @property
    def line(self) -> int:
        """The row's line in that file."""


_COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "exact": lambda completion, reference: completion.strip() == reference.strip(),
    "number": same_number,
    "math": same_math,
    "json": json_equal,
    "json_fields": json_fields,
}


def _compare(check: str, case: Scorable, completion: str) -> float:
    if case.reference is None:
        raise WorkbenchError(
            f"has no reference answer for the {check} check",
            where=f"{case.file}:{case.line}",
            fix="Add one, or name its column in data.columns.reference.",
        )
    return _COMPARISONS[check](completion, case.reference)


@contextmanager
def _reporting_errors(name: str, when: str) -> Iterator[None]:
    """Turn an exception in the user's function `name` into a short error, and log its traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a reward may run a completion's code, which may exit
        traceback.print_exc()
        fix = "Correct it, and resume the run. Its log has the traceback."
        raise WorkbenchError(f"raised {error!r:.200} {when}", where=name, fix=fix) from None


def _call(name: str, function: Callable[..., Any], case: Scorable, completion: str) -> float:
    """Call the user's function with those of `REWARD_ARGUMENTS` that it accepts."""
    messages = [dict(message) for message in case.messages]  # a copy, which the function may change
    values = (messages[-1]["content"], completion, case.reference, messages)
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    arguments = {
        key: value
        for key, value in zip(REWARD_ARGUMENTS, values, strict=True)
        if takes_all or key in accepted
    }
    row = f"the prompt at {case.file}:{case.line}"
    with _reporting_errors(name, f"on {row}"):
        reward = function(**arguments)
    if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
        raise WorkbenchError(f"returned {reward!r:.80} for {row}", where=name, fix="Return a finite number.")
    return float(reward)


def _scorer(project: Project, rule: Reward) -> Callable[[Scorable, str], float]:
    """Return the function that scores a row's completion by one rule."""
    if rule.check == "json_valid":
        return lambda _, completion: json_valid(completion)
    if rule.check:
        return partial(_compare, rule.check)
    if pattern := rule.pattern:
        return lambda _, completion: bool(re.search(pattern, completion))
    file, _, name = str(rule.function).rpartition(":")
    # The file may import its neighbours. They go last on the path, so that they hide no library.
    sys.path.append(str(project.path(file).parent))
    with _reporting_errors(str(rule.function), "when its file was run"):
        function = runpy.run_path(str(project.path(file)))[name]
    return partial(_call, str(rule.function), function)


class Scorers:
    """The entries of `eval.metrics`, or of `--metric`. Making one runs the user's files."""

    def __init__(self, project: Project, entries: Sequence[MetricEntry]) -> None:
        rules = named_rules(entries)
        self.names = list(rules)
        """The names of the scores. `json` gives three: `json`, `json_valid` and `json_fields`."""
        self.needs_reference = any(rule.needs_reference for rule in rules.values())
        self._scorers = {name: _scorer(project, rule) for name, rule in rules.items()}

    def score(self, case: Scorable, completion: str) -> dict[str, float]:
        """Return each score of the completion's text, by name. Higher is better."""
        return {name: float(score(case, completion)) for name, score in self._scorers.items()}


class RuleRewards:
    """The entries of an objective's `rewards` setting. Making one runs the user's files."""

    def __init__(self, project: Project, rewards: Sequence[Reward]) -> None:
        self._scorers = [(reward.weight, _scorer(project, reward)) for reward in rewards]

    def reward(self, case: Scorable, completion: str) -> float:
        """Return the weighted sum of all rewards for the completion's text."""
        return math.fsum(weight * score(case, completion) for weight, score in self._scorers)


def parse_metric(text: str) -> MetricEntry:
    """Read one `--metric`: a check, `file.py:name`, `pattern:REGEX`, or a mapping as in wb.yaml."""
    value: Any = text
    if text.lstrip().startswith("{"):
        value = Document(text, "--metric").values
    elif prefix := re.match(r"pattern(=|: ?)", text):
        value = {"pattern": text[prefix.end() :]}
    try:
        return MetricEntry.model_validate(value)
    except ValidationError as error:
        fix = "Give exact, number, math, json, pattern:REGEX or file.py:name."
        raise WorkbenchError(f"{text!r:.80}: {error.errors()[0]['msg']}", where="--metric", fix=fix) from None
