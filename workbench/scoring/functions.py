"""Scores completions with a user's function, checks what it returns, and names the row on which it fails."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.config.scorer_settings import LARGEST_SCORE, Reward
from workbench.errors import WorkbenchError
from workbench.scoring.cases import Completed, is_chat
from workbench.scoring.forms import TRL, Progress, arguments_for, form_of
from workbench.scoring.user_code import CallFailed, UserCode, correction

CALL_SECONDS = 60.0
SECONDS_PER_COMPLETION = 2.0

Logged = dict[str, list[float]]
"""By name, the values that functions report beside their scores."""


class Limits(NamedTuple):
    """How long a call may take, and how its failure is reported."""

    timeout: float | None
    """The seconds for one call. None: `CALL_SECONDS`, and `SECONDS_PER_COMPLETION` for each completion."""
    setting: str
    """The key that sets `timeout`."""
    is_in_run: bool
    """Whether there is a log for the traceback, and a run to resume."""


class ScoringFunction:
    """A scorer written as `file.py:name`. Making one imports the file."""

    def __init__(self, code: UserCode, rule: Reward, limits: Limits) -> None:
        self.name = str(rule.function)
        self.parameters = code.parameters(self.name)
        self._form = form_of(self.parameters)
        self._code, self._as_chat, self._limits = code, rule.chat, limits

    def __call__(self, batch: Sequence[Completed], progress: Progress, logged: Logged) -> list[float | None]:
        """Return each completion's score, or None where the function gives none. It may add to `logged`."""
        scores: list[float | None] = []
        for part in [batch] if self._form.is_batched and batch else [[each] for each in batch]:
            try:
                result, reported = self._call(part, progress)
            except CallFailed as failure:
                raise self._error(failure, part, progress) from None
            for each, value in zip(part, self._one_for_each(result, part), strict=True):
                scores.append(self._checked(value, each))
                if isinstance(value, dict):
                    reported += [(key, item) for key, item in value.items() if key != "score"]
            for key, value in reported:
                if _is_in_range(value):
                    logged.setdefault(key, []).append(float(value))
        return scores

    def _seconds(self, count: int) -> float:
        return self._limits.timeout or CALL_SECONDS + SECONDS_PER_COMPLETION * count

    def _call(self, batch: Sequence[Completed], progress: Progress) -> tuple[Any, list[tuple[str, Any]]]:
        arguments, callbacks = arguments_for(self.parameters, batch, progress, self._as_chat)
        return self._code.call_and_log(self.name, arguments, self._seconds(len(batch)), callbacks)

    def _one_for_each(self, result: Any, batch: Sequence[Completed]) -> list[Any]:
        if not self._form.is_batched:
            return [result]
        if isinstance(result, list) and len(result) == len(batch):
            return result
        what = f"a list of {len(result):,}" if isinstance(result, list) else f"{result!r:.80}"
        message = f"returned {what} for a batch of {len(batch):,}, which begins at {batch[0].place}"
        raise WorkbenchError(
            message, where=self.name, fix="Return a list with a number, or None, for each completion."
        )

    def _checked(self, result: Any, each: Completed) -> float | None:
        score = result.get("score", result) if isinstance(result, dict) else result
        # TRL turns None into NaN, so its functions may give either.
        if score is None or (self._form is TRL and isinstance(score, float) and math.isnan(score)):
            return None
        if _is_in_range(score):
            return float(score)
        fix = f"Return a finite number within ±{LARGEST_SCORE:g}, or None to give no score."
        shown = "a huge integer" if isinstance(score, int) else f"{result!r:.80}"
        raise WorkbenchError(f"returned {shown} for the prompt at {each.place}", where=self.name, fix=fix)

    def _culprit(
        self, failure: CallFailed, batch: Sequence[Completed], progress: Progress
    ) -> Completed | None:
        """Find the completion that fails by itself as the batch did, in about the time of one more call."""
        if len(batch) == 1:
            return batch[0]
        self._code.parameters(self.name)  # its process may have been killed, and importing may be slow
        deadline = time.monotonic() + self._seconds(len(batch))
        for each in batch:
            try:
                self._call([each], progress)
            except CallFailed as alone:
                if alone.problem == failure.problem or (alone.is_hang and failure.is_hang):
                    return each
            if time.monotonic() > deadline:
                break
        return None

    def _error(self, failure: CallFailed, batch: Sequence[Completed], progress: Progress) -> WorkbenchError:
        if culprit := self._culprit(failure, batch, progress):
            message = f"{failure.problem} on the prompt at {culprit.place}"
        else:
            message = f"{failure.problem} on a batch of {len(batch):,}, which begins at {batch[0].place}"
        fix = correction(self.name, failure)
        if failure.is_hang:
            fix += f", or raise {self._limits.setting}"
        elif "string indices" in failure.problem and self._gets_text(batch[0]):
            entry = f"{{function: {self.name}, chat: true}}"
            fix = f"These prompts are text, so completions are text too. For lists of messages, write {entry}"
            return WorkbenchError(message, where=self.name, fix=f"{fix}.")
        if self._limits.is_in_run:
            if culprit:
                print(f"The completion was {culprit.text!r:.2000}", file=sys.stderr)
            print(failure.trace, file=sys.stderr)
            fix += ", and resume the run. Its log has the traceback"
        return WorkbenchError(message, where=self.name, fix=f"{fix}.")

    def _gets_text(self, each: Completed) -> bool:
        return self._form is TRL and not (self._as_chat or each.messages or is_chat(each.case))


def _is_in_range(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= LARGEST_SCORE
