"""What an answer is worth: by the built-in checks and the user's functions."""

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

# A minus that follows a word or a bracket is a dash or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("−", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _is_exact(prompt: Example, completion: str) -> bool:
    return completion.strip() == str(prompt.reference).strip()


def _has_number(prompt: Example, completion: str) -> bool:
    number = final_number(completion)
    return number is not None and number == final_number(str(prompt.reference))


@contextmanager
def _blaming(name: str, when: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # code that an answer wrote may call exit()
        traceback.print_exc()
        fix = "Correct it, and resume the run. Its log has the traceback."
        raise WorkbenchError(f"raised {error!r:.200} {when}", where=name, fix=fix) from None


def _call(name: str, function: Callable[..., Any], prompt: Example, completion: str) -> float:
    messages = [dict(message) for message in prompt.messages]
    given = (messages[-1]["content"], completion, prompt.reference, messages)
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    named = zip(REWARD_ARGUMENTS, given, strict=True)
    row = f"the prompt at {prompt.file}:{prompt.line}"
    with _blaming(name, f"on {row}"):
        reward = function(**{key: value for key, value in named if takes_all or key in accepted})
    if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
        raise WorkbenchError(f"returned {reward!r:.80} for {row}", where=name, fix="Return a finite number.")
    return float(reward)


def _scorer(project: Project, reward: Reward) -> Callable[[Example, str], float]:
    if reward.check:
        return _is_exact if reward.check == "exact" else _has_number
    if pattern := reward.pattern:
        return lambda _, completion: bool(re.search(pattern, completion))
    file, _, name = str(reward.function).rpartition(":")
    sys.path.append(str(project.path(file).parent))  # last, so that its neighbours hide no library
    with _blaming(str(reward.function), "when its file was run"):
        return partial(_call, str(reward.function), runpy.run_path(str(project.path(file)))[name])


class RuleRewards:
    def __init__(self, project: Project, rewards: Sequence[Reward]) -> None:
        self._scorers = [(reward.weight, _scorer(project, reward)) for reward in rewards]

    def reward(self, prompt: Example, completion: str) -> float:
        return math.fsum(weight * score(prompt, completion) for weight, score in self._scorers)
