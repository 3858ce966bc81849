"""Rule-based rewards for a completion: the built-in checks, regular expressions and the user's functions."""

import inspect
import math
import numbers
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from workbench.config.objective_settings import REWARD_ARGUMENTS, Reward
from workbench.config.project import Project
from workbench.data.dataset import Example
from workbench.errors import WorkbenchError

# Matches 7, -7, -$7, 1,234.5 and .5. A minus after a word or a bracket is a dash or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """Return the last number in `text`, or None if it has none."""
    found = _NUMBER.findall(text.replace("−", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _is_exact(prompt: Example, completion: str) -> bool:
    return completion.strip() == str(prompt.reference).strip()


def _has_right_number(prompt: Example, completion: str) -> bool:
    number = final_number(completion)
    return number is not None and number == final_number(str(prompt.reference))


@contextmanager
def _reporting_errors(name: str, when: str) -> Iterator[None]:
    """Turn an exception in the user's function `name` into a short error, and log its traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a reward may run a completion's code, which may exit
        traceback.print_exc()
        fix = "Correct it, and resume the run. Its log has the traceback."
        raise WorkbenchError(f"raised {error!r:.200} {when}", where=name, fix=fix) from None


def _call(name: str, function: Callable[..., Any], prompt: Example, completion: str) -> float:
    """Call the user's function with those of `REWARD_ARGUMENTS` that it accepts."""
    messages = [dict(message) for message in prompt.messages]  # a copy, which the function may change
    values = (messages[-1]["content"], completion, prompt.reference, messages)
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    arguments = {
        key: value
        for key, value in zip(REWARD_ARGUMENTS, values, strict=True)
        if takes_all or key in accepted
    }
    row = f"the prompt at {prompt.file}:{prompt.line}"
    with _reporting_errors(name, f"on {row}"):
        reward = function(**arguments)
    if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
        raise WorkbenchError(f"returned {reward!r:.80} for {row}", where=name, fix="Return a finite number.")
    return float(reward)


def _scorer(project: Project, reward: Reward) -> Callable[[Example, str], float]:
    """Return the function that scores a prompt's completion for one entry of `rewards`."""
    if reward.check:
        return _is_exact if reward.check == "exact" else _has_right_number
    if pattern := reward.pattern:
        return lambda _, completion: bool(re.search(pattern, completion))
    file, _, name = str(reward.function).rpartition(":")
    # The file may import its neighbours. They go last on the path, so that they hide no library.
    sys.path.append(str(project.path(file).parent))
    with _reporting_errors(str(reward.function), "when its file was run"):
        function = runpy.run_path(str(project.path(file)))[name]
    return partial(_call, str(reward.function), function)


class RuleRewards:
    """The entries of an objective's `rewards` setting. Making one runs the user's reward files."""

    def __init__(self, project: Project, rewards: Sequence[Reward]) -> None:
        self._scorers = [(reward.weight, _scorer(project, reward)) for reward in rewards]

    def reward(self, prompt: Example, completion: str) -> float:
        """Return the weighted sum of all rewards for the completion's text."""
        return math.fsum(weight * score(prompt, completion) for weight, score in self._scorers)
