"""How a scorer is written, as a reward or as a metric, and the `eval` section of wb.yaml.

A field's docstring is its row in docs/settings.md, so it stays on one line.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from workbench.config.traits import MAY_CHANGE_IN_FORK, MAY_CHANGE_ON_RESUME
from workbench.config.values import (
    LOWER_CASE,
    NOT_BOOLEAN,
    ONE_IS_LIST,
    Count,
    Name,
    Positive,
    PositiveCount,
    Section,
    should,
)
from workbench.errors import nearest

LARGEST_SCORE = 1e30
"""The limit on the size of a score or a weight, below which their products, sums and squares stay finite."""
Check = Literal["exact", "number", "math", "json", "json_valid", "json_fields"]
"""The built-in scorers."""
CHECKS: tuple[Check, ...] = get_args(Check)
RESERVED_NAMES = frozenset({
    "accuracy", "cut", "entropy", "finished", "kl", "length", "loss", "loss_by_source", "margin",
    "perplexity", "reward", "reward_truncated", "router_loss", "seconds", "step", "tokens",
    "bad_reward", "good_reward",
})  # fmt: skip
"""What `eval_NAME` or a column of `wb eval` already means, so that no score may have the name."""


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise should(f"be a regular expression ({error})") from None
    return pattern


def _check_function_name(text: str) -> str:
    if re.fullmatch(r".+\.py:\w+", text):
        return text
    rule = "be exact, number, math, json, a pattern, or a function written as file.py:name"
    if ":" not in text and (meant := nearest(text, CHECKS)):
        rule += f" (did you mean {meant}?)"
    raise should(rule)


def _check_file_and_name(text: str) -> str:
    if not re.fullmatch(r".+\.py:\w+", text):
        raise should("be a function written as file.py:name")
    return text


FunctionName = Annotated[Name, AfterValidator(_check_file_and_name)]
"""The type of a setting that names a user's function."""


def _check_score_name(name: str) -> str:
    if not re.fullmatch(r"\w{1,40}", name):
        raise should("be at most 40 letters, digits and underscores")
    if name in RESERVED_NAMES or name in CHECKS:
        raise should("be another name: wb reports a value of its own under this one")
    return name


class Reward(Section):
    """One entry of `rewards`: a rule that scores a completion without a model."""

    check: Annotated[Check, LOWER_CASE] | None = None
    """A built-in scorer. All but json_valid compare the completion with the row's reference answer."""
    pattern: Annotated[Name, AfterValidator(_check_regex)] | None = None
    """A regular expression. The score is 1 if it is found in the completion."""
    function: Annotated[Name, AfterValidator(_check_function_name)] | None = None
    """The user's own function, as file.py:name."""
    weight: Annotated[float, NOT_BOOLEAN, Field(ge=-LARGEST_SCORE, le=LARGEST_SCORE)] = 1.0
    """Multiplies this reward before the rewards are summed."""
    name: Annotated[Name, AfterValidator(_check_score_name)] | None = None
    """What the score is reported as. null: the check's name, the function's name, or `pattern`."""
    chat: bool = False
    """true: a function in TRL's form gets lists of messages even where the data's prompts are text."""

    @model_serializer(mode="wrap")
    def _without_unset_options(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out `name` and `chat` unless they are set, since programs compare whole entries."""
        return {key: value for key, value in serialize(self).items() if value or key not in ("name", "chat")}

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.strip().lower() in CHECKS:
            return {"check": value}
        return {"function": value}

    @model_validator(mode="after")
    def _has_one_source(self) -> "Reward":
        if [self.check, self.pattern, self.function].count(None) != 2:
            raise should("have one of check, pattern and function")
        return self

    @property
    def needs_reference(self) -> bool:
        """Whether it cannot score a row that has no reference. A user's function is given None for one."""
        return self.check not in (None, "json_valid")


class MetricEntry(Reward):
    """One entry of `eval.metrics`. It may have a weight, as a reward has, but no score is weighted."""

    def rules(self) -> list[Reward]:
        """List the rules that it reports: itself, and for `json` also its validity and its fields."""
        rules = [Reward(check=self.check, pattern=self.pattern, function=self.function, chat=self.chat)]
        if self.check == "json" and not self.name:
            rules += [Reward(check="json_valid"), Reward(check="json_fields")]
        return rules


def _natural_name(rule: Reward) -> str:
    if not rule.function:
        return rule.check or "pattern"
    name = rule.function.rpartition(":")[2]
    if name in RESERVED_NAMES or name in CHECKS:
        return f"{name}_score"
    return name


def named_rules(entries: Sequence[MetricEntry]) -> dict[str, Reward]:
    """Map each score's name to its rule, in the entries' order.

    A rule that is listed twice is scored once. Different rules of one name are numbered: `pattern_2`.
    """
    given = {entry.name for entry in entries}
    named: dict[str, Reward] = {}
    for entry in entries:
        for rule in entry.rules():
            if entry.name:
                named[entry.name] = rule
                continue
            name, number = _natural_name(rule), 1
            while name in given or named.get(name, rule) != rule:
                number += 1
                name = f"{_natural_name(rule)}_{number}"
            named[name] = rule
    return named


def named_rewards(rewards: Sequence[Reward]) -> dict[str, Reward]:
    """Map each reward's name to it, in order. Every entry counts, so a second of one name is numbered."""
    given = {reward.name for reward in rewards}
    named: dict[str, Reward] = {}
    for reward in rewards:
        first = name = reward.name or reward.check or (reward.function or "pattern").rpartition(":")[2]
        number = 1
        while name in named or (name in given and name != reward.name):
            number += 1
            name = f"{first}_{number}"
        named[name] = reward
    return named


def _check_distinct_names(entries: list[MetricEntry]) -> list[MetricEntry]:
    names = [entry.name for entry in entries if entry.name]
    for name in names:
        if names.count(name) > 1:
            raise should(f"give the name {name} to one metric only")
    return entries


class EvalSettings(Section):
    """What is scored at each evaluation, and which step counts as the best."""

    metrics: Annotated[
        list[MetricEntry], ONE_IS_LIST, AfterValidator(_check_distinct_names), MAY_CHANGE_ON_RESUME
    ] = []
    """Scorers of each held-out row's greedy completion, written as rewards are:
    `[exact, number, math, json, {pattern: "####"}, file.py:name]`.
    See [the scorers](evaluating.md#scorers)."""
    max_new_tokens: Annotated[PositiveCount, MAY_CHANGE_ON_RESUME] = 256
    """The most tokens in a completion that is scored."""
    metric_timeout: Annotated[Positive | None, MAY_CHANGE_ON_RESUME] = None
    """The seconds after which a call of a metric's function is ended. null: 60, and 2 for each completion."""
    best_by: Annotated[Name, MAY_CHANGE_IN_FORK] = "loss"
    """What picks the best step: the lowest `loss`, or the highest score of this name, such as exact."""
    patience: Annotated[Count, MAY_CHANGE_ON_RESUME] = 0
    """The run finishes after this many evaluations in a row with no new best. 0: off."""

    @property
    def score_names(self) -> list[str]:
        """The names of the scores that `metrics` give. A run reports each as `eval_NAME`."""
        return list(named_rules(self.metrics))
