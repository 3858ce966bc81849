"""The likeliest answers to fixed prompts, as training goes on."""

import time
from collections.abc import Iterator

import numpy as np

from workbench.data.dataset import IGNORED, Example
from workbench.data.tokenizer import opening_ids
from workbench.nn.generation import Completion
from workbench.schedule import is_evaluated
from workbench.worker.objectives.base import Objective
from workbench.worker.recorder import RunWriter

PROMPTS, OPENING_TOKENS, TRIAL_TOKENS, FEWEST_TOKENS = 3, 32, 3, 8
SHARE_OF_RUN, LEAST_SECONDS = 0.004, 0.25  # what `auto` may spend


def _prompt_of(example: Example) -> np.ndarray:
    """All before its first answer, or the opening of a text that is learnt whole."""
    learnt = np.flatnonzero(example.labels != IGNORED)
    end = learnt[0] if len(learnt) else len(example.input_ids)
    return example.input_ids[: end if end > 1 else min(OPENING_TOKENS, (len(example.input_ids) + 1) // 2)]


class FixedSamples:
    """Every rank draws the same answers: ZeRO-3 needs them all, and a fault then meets them all."""

    def __init__(self, objective: Objective, recorder: RunWriter) -> None:
        self.objective, self.context, self.recorder = objective, objective.context, recorder
        self.settings = self.context.settings.samples
        self._spent = 0.0
        self._cost: float | None = None

    def _prompts(self) -> Iterator[tuple[str | None, np.ndarray]]:
        tokenizer, dataset = self.context.tokenizer, self.context.dataset
        for text in self.settings.prompts:
            if all(store.facts["kind"] == "text" for store in dataset.stores):
                ids, opening = tokenizer.encode(text, add_special_tokens=False), opening_ids(tokenizer)
                ids = ids if ids[: len(opening)] == opening else opening + ids
            else:
                turns = [{"role": "user", "content": text}]
                whole = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
                ids = tokenizer.encode(whole, add_special_tokens=False)
            yield text, np.array(ids)
        if not self.settings.prompts:
            for example in next(iter(dataset.eval.values()), dataset.train)[:PROMPTS]:
                yield example.messages[-1]["content"] if example.messages else None, _prompt_of(example)

    def _answer(self, answers: list[Completion]) -> float:
        """Returns how long it took."""
        started = time.perf_counter()
        self.objective.model.sample(answers)
        self._spent += (seconds := time.perf_counter() - started)
        return seconds

    def _affordable(self, step_seconds: float) -> float:
        """How many whole samples there is still time for."""
        if self._cost is None:
            trial = [Completion(np.array([token]), TRIAL_TOKENS) for token in range(PROMPTS)]
            self._cost = self._answer(trial) * self.settings.max_new_tokens / TRIAL_TOKENS
        allowed = max(SHARE_OF_RUN * step_seconds * self.context.job.steps, LEAST_SECONDS)
        return (allowed - self._spent) / self._cost

    def _is_cheap(self, step_seconds: float) -> bool:
        return not self.objective.engine.sum_over_ranks(self._affordable(step_seconds) < 2)  # with the last

    def _most_tokens(self, step_seconds: float) -> int:
        most = self.settings.max_new_tokens
        if self.settings.every != "auto" or self.settings.prompts:
            return most
        return min(most, max(int(most * self._affordable(step_seconds)), FEWEST_TOKENS))

    def _is_due(self, step: int, step_seconds: float) -> bool:
        every, steps = self.settings.every, self.context.job.steps
        if not every or self.objective.head != "lm":
            return False
        if isinstance(every, int) or step == steps:
            return step == steps or step % int(every) == 0
        is_wanted = is_evaluated(self.context.settings.train, step, steps)
        return is_wanted and (bool(self.settings.prompts) or self._is_cheap(step_seconds))

    def _draw(self, most: int) -> list[dict[str, str]]:
        size = self.context.dataset.block_size
        texts, answers = [], []
        for text, ids in self._prompts():
            kept = ids[-max(size - most, size // 2) :].astype(np.int64)
            texts.append(text if text and len(kept) == len(ids) else self._text(kept))
            answers.append(Completion(kept, min(most, size - len(kept))))
        self._cost = self._answer(answers)
        return [
            {
                "prompt": text,
                "answer": self._text(answer.tokens[: -1 if answer.stopped or not answer.is_finite else None]),
            }
            for text, answer in zip(texts, answers, strict=True)
        ]

    def _text(self, ids: np.ndarray | list[int]) -> str:
        return str(self.context.tokenizer.decode(ids, skip_special_tokens=True))

    def draw_if_due(self, step: int, step_seconds: float) -> None:
        try:
            if self._is_due(step, step_seconds):
                self.recorder.samples(step, "fixed", self._draw(self._most_tokens(step_seconds)))
        except Exception as error:  # some models train well and cannot be sampled this way
            self.objective.module.train()
            print(f"step {step}: no samples: {type(error).__name__}: {error}")
