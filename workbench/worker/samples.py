"""Greedy completions of a few fixed prompts, recorded now and then to show how the model changes.

Under `samples.every: auto` with no prompts given, they are kept to a small share of the run's time: there
are fewer of them, and they may be shorter than `samples.max_new_tokens`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from workbench.data.dataset import IGNORED, Example
from workbench.nn.generation import Completion
from workbench.nn.predictions import TEXT_PROMPT_TOKENS
from workbench.nn.prompts import chat_prompt, text_prompt
from workbench.nn.tool_use import Transcript, sample_turns
from workbench.schedule import is_evaluated
from workbench.worker.objectives.base import Objective
from workbench.worker.run_writer import RunWriter

DEFAULT_PROMPTS = 3
"""How many held-out examples serve as prompts if the user gives none."""
TRIAL_TOKENS = 3
"""The length of the completions that are timed to learn what sampling costs."""
MIN_TOKENS = 8
"""The time budget never makes a completion shorter than this."""
SHARE_OF_RUN = 0.004
MIN_BUDGET_SECONDS = 0.25
FAILURE_WAIT = timedelta(seconds=60)
"""Under ZeRO-3, how long a rank on which sampling failed waits to learn that it failed on the others too."""


def _prompt_of(example: Example) -> np.ndarray:
    """Return the tokens before the example's first completion or, for plain text, its opening."""
    in_loss_mask = np.flatnonzero(example.labels != IGNORED)
    end = in_loss_mask[0] if len(in_loss_mask) else len(example.input_ids)
    if end <= 1:  # the loss mask covers everything
        end = min(TEXT_PROMPT_TOKENS, (len(example.input_ids) + 1) // 2)
    return example.input_ids[:end]


class FixedSamples:
    """Decides when to sample, and records the samples.

    Every rank samples the same prompts, since ZeRO-3 needs all ranks in each forward pass.
    """

    def __init__(self, objective: Objective, writer: RunWriter) -> None:
        self.objective = objective
        self.context = objective.context
        self.writer = writer
        self.settings = self.context.settings.samples
        self._seconds_spent = 0.0
        self._seconds_per_round: float | None = None
        """How long it takes to complete all the prompts once."""

    def _prompts(self) -> Iterator[tuple[str | None, np.ndarray]]:
        """Yield each prompt's text, where it is known, and its tokens."""
        tokenizer, dataset = self.context.tokenizer, self.context.dataset
        is_plain_text = all(store.kind == "text" for store in dataset.stores)
        schemas = self.objective.tools.schemas if self.objective.tools else None
        for text in self.settings.prompts:
            if is_plain_text:
                yield text, np.array(text_prompt(tokenizer, text))
            else:
                data = self.context.settings.data
                messages = [{"role": "system", "content": data.system}] if data.system else []
                messages.append({"role": "user", "content": text})
                yield text, np.array(chat_prompt(tokenizer, messages, data.chat_template_kwargs, schemas))
        if not self.settings.prompts:
            examples = next(iter(dataset.eval.values()), dataset.train)
            for example in examples[:DEFAULT_PROMPTS]:
                yield example.messages[-1]["content"] if example.messages else None, _prompt_of(example)

    def _timed_sample(self, completions: list[Completion]) -> tuple[list[Transcript], float]:
        """Fill in the completions. Return their calls of tools, and how many seconds that took."""
        started = time.perf_counter()
        objective = self.objective
        transcripts = sample_turns(
            objective.tools, completions, objective.policy.sample, [None] * len(completions)
        )
        seconds = time.perf_counter() - started
        self._seconds_spent += seconds
        return transcripts, seconds

    def _rounds_left(self, step_seconds: float) -> float:
        """Estimate how many more times the time budget allows all the prompts to be completed."""
        if self._seconds_per_round is None:
            trial = [Completion(np.array([token]), TRIAL_TOKENS) for token in range(DEFAULT_PROMPTS)]
            _, seconds = self._timed_sample(trial)
            self._seconds_per_round = seconds * self.settings.max_new_tokens / TRIAL_TOKENS
        budget = max(SHARE_OF_RUN * step_seconds * self.context.job.steps, MIN_BUDGET_SECONDS)
        return (budget - self._seconds_spent) / self._seconds_per_round

    def _has_time(self, step: int, step_seconds: float) -> bool:
        """Whether every rank has time for a round now and for another at the last step."""
        lacks_time = True
        with self._surviving_failure(step):  # a rank that fails must still take part in the sum
            lacks_time = self._rounds_left(step_seconds) < 2
        return self.objective.engine.sum_over_ranks(lacks_time) == 0

    def _max_tokens(self, step_seconds: float) -> int:
        wanted = self.settings.max_new_tokens
        # With tools, a shortened completion would end within its first call.
        if self.settings.every != "auto" or self.settings.prompts or self.objective.tools:
            return wanted
        affordable = int(wanted * self._rounds_left(step_seconds))
        return min(wanted, max(affordable, MIN_TOKENS))

    def _is_due(self, step: int, step_seconds: float, is_last: bool) -> bool:
        every, steps = self.settings.every, self.context.job.steps
        if not every or self.context.settings.spec.head != "lm":
            return False
        if is_last:
            return True
        if isinstance(every, int):
            return step % every == 0
        if not is_evaluated(self.context.settings.train, step, steps):
            return False
        return bool(self.settings.prompts) or self._has_time(step, step_seconds)

    def _sample(self, max_tokens: int) -> list[dict[str, Any]]:
        block_size = self.context.dataset.block_size
        # A long prompt loses its start to leave room for the completion, but keeps at least half a block.
        max_prompt_tokens = max(block_size - max_tokens, block_size // 2)
        texts, completions = [], []
        for text, ids in self._prompts():
            kept = ids[-max_prompt_tokens:].astype(np.int64)
            texts.append(text if text and len(kept) == len(ids) else self._decode(kept))
            completions.append(Completion(kept, min(max_tokens, block_size - len(kept))))
        limits = [completion.max_tokens for completion in completions]
        transcripts, self._seconds_per_round = self._timed_sample(completions)
        samples = []
        for text, completion, limit, earlier in zip(texts, completions, limits, transcripts, strict=True):
            sample: dict[str, Any] = {"prompt": text, "answer": self._decode(completion.text_tokens)}
            if completion.is_finite and not completion.stopped:
                lacked_time = limit == max_tokens < self.settings.max_new_tokens
                sample |= {"cut": True, "limit": "time" if lacked_time else "tokens"}
            samples.append(sample | earlier.shown())
        return samples

    def _decode(self, ids: np.ndarray | list[int]) -> str:
        return str(self.context.tokenizer.decode(ids, skip_special_tokens=True))

    def _has_failed_on_all_ranks(self, step: int) -> bool:
        """Report this rank's failure, and wait for the others' reports.

        They go through the ranks' key-value store. A collective operation would be paired with whichever one
        the other ranks are waiting in.
        """
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        keys = [f"no samples/{self.writer.attempt.path}/{step}/{n}" for n in range(dist.get_world_size())]
        store.set(keys[dist.get_rank()], "")
        try:
            store.wait(keys, FAILURE_WAIT)
        except RuntimeError:
            return False
        return True

    @contextmanager
    def _surviving_failure(self, step: int, runs_model: bool = True) -> Iterator[None]:
        """Log an error in the block and go on, unless other ranks would wait for this one for ever."""
        try:
            yield
        except Exception as error:  # some models train well, yet cannot be sampled in this way
            needs_all_ranks = runs_model and self.context.plan.zero_stage == 3
            if needs_all_ranks and not self._has_failed_on_all_ranks(step):
                raise
            self.objective.module.train()
            print(f"step {step}: no samples: {type(error).__name__}: {error}")

    def sample_if_due(self, step: int, step_seconds: float, is_last: bool) -> None:
        """Sample and record, if it is time to. Call it on every rank."""
        if not self._is_due(step, step_seconds, is_last):
            return
        samples = []
        with self._surviving_failure(step):
            samples = self._sample(self._max_tokens(step_seconds))
        with self._surviving_failure(step, runs_model=False):
            self.writer.samples(step, "fixed", samples)
