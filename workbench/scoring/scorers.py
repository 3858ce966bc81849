"""The scorers of a completion: the built-in checks, regular expressions and the user's functions.

`Scorers` reports each by name, as a metric. `RuleRewards` adds them up, as a reward.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from workbench.config.document import Document
from workbench.config.project import Project
from workbench.config.scorer_settings import MetricEntry, Reward, named_rewards, named_rules
from workbench.errors import WorkbenchError
from workbench.scoring.cases import Completed, Scorable
from workbench.scoring.forms import Progress
from workbench.scoring.functions import Limits, Logged, ScoringFunction
from workbench.scoring.json_answers import json_equal, json_fields, json_valid
from workbench.scoring.math_answers import same_math
from workbench.scoring.number_answers import same_number
from workbench.scoring.user_code import UserCode

__all__ = ["Completed", "RewardScores", "RuleRewards", "Scorers", "missing_reference", "parse_metric"]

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


def _built_in_score(rule: Reward, each: Completed) -> float:
    if rule.check == "json_valid":
        return float(json_valid(each.text))
    if rule.check:
        return float(_compare(rule.check, each.case, each.text))
    return float(bool(re.search(str(rule.pattern), each.text)))


class _NamedRules:
    """Rules that score batches of completions. Making one imports the user's files, in a child process."""

    def __init__(self, project: Project, rules: dict[str, Reward], limits: Limits) -> None:
        self.rules = rules
        self.names = list(rules)
        """The names of the scores."""
        self._code = UserCode(project)
        self.functions = {
            name: ScoringFunction(self._code, rule, limits) for name, rule in rules.items() if rule.function
        }

    def scores_by(
        self, name: str, batch: Sequence[Completed], progress: Progress, logged: Logged
    ) -> list[float | None]:
        """Return each completion's score by one rule. Only a function can give None."""
        if name in self.functions:
            return self.functions[name](batch, progress, logged)
        return [_built_in_score(self.rules[name], each) for each in batch]

    def _by_name(
        self, batch: Sequence[Completed], progress: Progress, logged: Logged
    ) -> list[dict[str, float | None]]:
        columns = {name: self.scores_by(name, batch, progress, logged) for name in self.names}
        return [{name: scores[index] for name, scores in columns.items()} for index in range(len(batch))]

    def close(self) -> None:
        """End the process of the user's functions."""
        self._code.close()


class Scorers(_NamedRules):
    """The entries of `eval.metrics`, or of `--metric`. `json` also gives `json_valid` and `json_fields`."""

    def __init__(self, project: Project, entries: Sequence[MetricEntry]) -> None:
        limits = Limits(project.settings.eval.metric_timeout, "eval.metric_timeout", is_in_run=False)
        super().__init__(project, named_rules(entries), limits)
        self.entries = entries
        self.needs_reference = any(rule.needs_reference for rule in self.rules.values())

    def score_all(self, batch: Sequence[Completed]) -> list[dict[str, float]]:
        """Return each completion's scores by name, without those that are None. Higher is better."""
        return [
            {name: score for name, score in scores.items() if score is not None}
            for scores in self._by_name(batch, Progress(), {})
        ]

    def score(self, case: Scorable, completion: str) -> dict[str, float]:
        """Return the scores of one completion's text."""
        return self.score_all([Completed(case, completion)])[0]


class RewardScores(NamedTuple):
    """The rewards of a batch of completions."""

    by_name: list[dict[str, float | None]]
    """For each completion, each reward before its weight. None where a function gave none."""
    totals: list[float | None]
    """For each completion, the weighted sum of the rewards that it has. None if every reward was None."""
    logged: Logged
    """What the functions reported besides: through TRL's `log_metric`, or as other keys of verl's result."""


class RuleRewards(_NamedRules):
    """The entries of an objective's `rewards` setting."""

    def __init__(
        self,
        project: Project,
        rewards: Sequence[Reward],
        logs_traceback: bool = True,
        timeout: float | None = None,
    ) -> None:
        limits = Limits(timeout, project.settings.spec.key("reward_timeout"), logs_traceback)
        super().__init__(project, named_rewards(rewards), limits)

    def score(self, batch: Sequence[Completed], step: int = 0, steps: int = 0) -> RewardScores:
        """Reward a batch. `step` of the run's `steps` are done, which TRL's `trainer_state` tells."""
        logged: Logged = {}
        by_name = self._by_name(batch, Progress(step, steps), logged)
        return RewardScores(by_name, [self._total(scores) for scores in by_name], logged)

    def _total(self, scores: dict[str, float | None]) -> float | None:
        terms = [self.rules[name].weight * score for name, score in scores.items() if score is not None]
        return math.fsum(terms) if terms or not scores else None

    def reward(self, case: Scorable, completion: str) -> float:
        """Return the weighted sum of all rewards for one completion's text, or 0 if it has none."""
        return self.score([Completed(case, completion)]).totals[0] or 0.0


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
