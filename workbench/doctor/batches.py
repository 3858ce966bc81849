"""Chooses the few micro-batches that the doctor runs, from the start of training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from workbench.data.dataset import Example
from workbench.doctor.training import DEFAULT_BLOCK_SIZE, TrainingSetup
from workbench.doctor.trial import TrialBatch
from workbench.ds.plan import Plan
from workbench.nn.batches import count_tokens, split_micro_batches
from workbench.nn.generation import Completion, sample
from workbench.nn.prompts import with_completion

DEFAULT_BATCH_COUNT = 4
MAX_COMPLETION_TOKENS = 32
MAX_PROMPTS = 8
"""How many of a step's prompts are examined, and how many are sampled from at once."""
WORK_BUDGET = {"cpu": 1.8e11, "cuda": 1e14}
"""By device: the limit on parameter count × token count for one dtype, unless --batches is given."""


@dataclass(frozen=True)
class ChosenBatches:
    """The micro-batches that every dtype is tried on."""

    batches: list[TrialBatch] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    """The examples of all of them."""

    def add(self, batch: TrialBatch, examples: Sequence[Example]) -> None:
        """Append a micro-batch and its examples."""
        self.batches.append(batch)
        self.examples.extend(examples)


def micro_batches_of(
    setup: TrainingSetup, step: Sequence[Example], plan: Plan, rank: int
) -> Iterator[list[Example]]:
    """Yield the examples of each micro-batch that this rank would run in a step, except empty ones."""
    for indices in split_micro_batches(step, plan, rank, setup.path.packed, setup.path.shared):
        if indices:
            yield [step[index] for index in indices]


def with_completions(setup: TrainingSetup, model: Any, examples: Sequence[Example]) -> list[Example]:
    """If the objective samples, extend each prompt by a short completion that `model` samples.

    The doctor's built-in text, which stands in when there is no data, is left as it is.
    """
    sampling = setup.settings.sampling
    if sampling is None or setup.case.uses_built_in_text:
        return list(examples)
    dataset = setup.case.dataset
    block_size = dataset.block_size if dataset else DEFAULT_BLOCK_SIZE
    stop_token_ids = dataset.stop_token_ids if dataset else []
    completions = []
    for seed, prompt in enumerate(examples):
        max_tokens = min(sampling.max_new_tokens, MAX_COMPLETION_TOKENS, block_size - len(prompt.input_ids))
        completions.append(Completion(prompt.input_ids, max_tokens, np.random.RandomState(seed)))
    for start in range(0, len(completions), MAX_PROMPTS):
        sample(
            model,
            completions[start : start + MAX_PROMPTS],
            stop_token_ids,
            setup.device,
            sampling.temperature,
            cached=setup.path.cached,
        )
    return [
        with_completion(prompt, completion.tokens)
        for prompt, completion in zip(examples, completions, strict=True)
    ]


def _in_training_order(
    setup: TrainingSetup, plan: Plan, model: Any
) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield each micro-batch's examples, and all of its step's, whose count of terms divides its loss."""
    settings = setup.settings
    for step in setup.case.steps():
        examples = whole_step = step
        if settings.spec.samples:
            # The loss is divided by the step's token count. Only a few completions are sampled, so they are
            # repeated to estimate that count, which keeps the gradients at the size that training gives them.
            examples = with_completions(setup, model, step[:MAX_PROMPTS])
            sequence_count = settings.spec.sequences_per_example(settings) * len(step)
            whole_step = examples * (sequence_count // len(examples))
        for rank in range(plan.world_size):
            for micro_batch in micro_batches_of(setup, examples, plan, rank):
                yield micro_batch, whole_step


def first_batches(setup: TrainingSetup, count: int | None, model: Any) -> ChosenBatches:
    """Return the first `count` micro-batches of training.

    With no `count`, return up to `DEFAULT_BATCH_COUNT`. They are made smaller than training's, and all but
    the first are left out, as far as `WORK_BUDGET` demands it.
    """
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    max_tokens = WORK_BUDGET[setup.device.type] / parameter_count
    plan = setup.plan
    tokens_per_batch = plan.pass_tokens or DEFAULT_BLOCK_SIZE * plan.micro_batch_size
    if count is None and max_tokens / 3 < tokens_per_batch:  # so that about three micro-batches fit
        plan = replace(plan, pass_tokens=int(max_tokens / 3), shared_tokens=0)
    chosen = ChosenBatches()
    for examples, whole_step in islice(_in_training_order(setup, plan, model), count or DEFAULT_BATCH_COUNT):
        is_over_budget = count is None and count_tokens([*chosen.examples, *examples]) > max_tokens
        if is_over_budget and chosen.batches:
            break
        chosen.add(setup.trial_batch(examples, whole_step), examples)
    return chosen
