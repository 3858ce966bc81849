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
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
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
from workbench.scoring.number_answers import same_number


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


def missing_reference(check: str, case: Scorable) -> WorkbenchError:
    """Make the error for a row that has no reference for a check to compare with."""
    return WorkbenchError(
        f"has no reference answer for the {check} check",
        where=f"{case.file}:{case.line}",
        fix="Add one, or name its column in data.columns.reference.",
    )


def _compare(check: str, case: Scorable, completion: str) -> float:
    if case.reference is None:
        raise missing_reference(check, case)
    try:
        return _COMPARISONS[check](completion, case.reference)
    except TimeoutError as error:
        print(f"warning: {case.file}:{case.line}: {error}, so the completion scores 0", file=sys.stderr)
        return 0.0


class _UserFunction:
    """A scorer written as `file.py:name`. Making one runs the file."""

    def __init__(self, project: Project, name: str, logs_traceback: bool) -> None:
        file, _, function = name.rpartition(":")
        self._name, self._path, self._logs_traceback = name, project.path(file), logs_traceback
        # The file may import its neighbours. They go last on the path, so that they hide no library.
        sys.path.append(str(self._path.parent))
        with self._running("when its file was run"):
            self._function = runpy.run_path(str(self._path))[function]
            accepted = inspect.signature(self._function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        self._arguments = [key for key in REWARD_ARGUMENTS if takes_all or key in accepted]

    @contextmanager
    def _running(self, when: str) -> Iterator[None]:
        """Turn an exception in the user's code into a short error, and keep its prints out of wb's JSON."""
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:  # a scorer may run a completion's code, which may exit
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
            fix = f"Correct line {lines[-1]} of {self._path.name}" if lines else "Correct it"
            if self._logs_traceback:
                traceback.print_exc()
                fix += ", and resume the run. Its log has the traceback"
            raise WorkbenchError(f"raised {error!r:.200} {when}", where=self._name, fix=f"{fix}.") from None

    def __call__(self, case: Scorable, completion: str) -> float:
        messages = deepcopy(case.messages)  # which the function may change
        prompt = messages[-1]["content"] if messages else ""
        values = dict(zip(REWARD_ARGUMENTS, (prompt, completion, case.reference, messages), strict=True))
        row = f"the prompt at {case.file}:{case.line}"
        with self._running(f"on {row}"):
            score = self._function(**{key: values[key] for key in self._arguments})
        if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
            fix = "Return a finite number."
            raise WorkbenchError(f"returned {score!r:.80} for {row}", where=self._name, fix=fix)
        return float(score)


def _scorer(project: Project, rule: Reward, logs_traceback: bool = False) -> Callable[[Scorable, str], float]:
    """Return the function that scores a row's completion by one rule."""
    if rule.check == "json_valid":
        return lambda _, completion: json_valid(completion)
    if rule.check:
        return partial(_compare, rule.check)
    if pattern := rule.pattern:
        return lambda _, completion: bool(re.search(pattern, completion))
    return _UserFunction(project, str(rule.function), logs_traceback)


class Scorers:
    """The entries of `eval.metrics`, or of `--metric`. Making one runs the user's files."""

    def __init__(self, project: Project, entries: Sequence[MetricEntry]) -> None:
        rules = named_rules(entries)
        self.entries = entries
        self.names = list(rules)
        """The names of the scores. `json` gives three: `json`, `json_valid` and `json_fields`."""
        self.needs_reference = any(rule.needs_reference for rule in rules.values())
        self._scorers = {name: _scorer(project, rule) for name, rule in rules.items()}

    def score(self, case: Scorable, completion: str) -> dict[str, float]:
        """Return each score of the completion's text, by name. Higher is better."""
        return {name: float(score(case, completion)) for name, score in self._scorers.items()}


class RuleRewards:
    """The entries of an objective's `rewards` setting. Making one runs the user's files."""

    def __init__(self, project: Project, rewards: Sequence[Reward], logs_traceback: bool = True) -> None:
        self._scorers = [(reward.weight, _scorer(project, reward, logs_traceback)) for reward in rewards]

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
        problem = error.errors()[0]
        message = f"{text!r:.80}: {problem['msg']}"
        if problem["type"] == "extra_forbidden":
            message = f"{text!r:.80} has the unknown key {problem['loc'][0]}"
        elif problem["type"] == "broken_rule":
            message = f"{text!r:.80} {problem['msg']}"
        fix = "Give exact, number, math, json, pattern:REGEX or file.py:name."
        raise WorkbenchError(message, where="--metric", fix=fix) from None
