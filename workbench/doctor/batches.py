"""The few batches that are examined, taken from the start of training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from workbench.data.dataset import Example
from workbench.doctor.training import Training
from workbench.doctor.trial import TrialBatch
from workbench.ds.plan import Plan
from workbench.nn.batches import count_tokens, split_micro_batches
from workbench.nn.generation import Completion, sample
from workbench.nn.prompts import with_completion

BATCHES, ANSWER_TOKENS, PROMPTS = 4, 32, 8
WORK = {"cpu": 1.8e11, "cuda": 1e14}
"""Parameters times tokens that are run in each dtype, unless a number of batches is asked for."""


@dataclass(frozen=True)
class Batches:
    passes: list[TrialBatch] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)

    def add(self, batch: TrialBatch, examples: Sequence[Example]) -> None:
        self.passes.append(batch)
        self.examples.extend(examples)


def groups(training: Training, step: Sequence[Example], plan: Plan, rank: int) -> list[list[Example]]:
    return [
        [step[index] for index in chosen]
        for chosen in split_micro_batches(step, plan, rank, training.is_packed)
        if chosen
    ]


def answered(training: Training, model: Any, prompts: Sequence[Example]) -> list[Example]:
    """Under ppo and grpo, each prompt with the start of an answer by this model."""
    rollouts, dataset = training.settings.rollouts, training.case.dataset
    if rollouts is None or training.case.is_built_in:
        return list(prompts)
    block_size, stops = (dataset.block_size, dataset.stop_token_ids) if dataset else (1024, [])
    most = min(rollouts.max_new_tokens, ANSWER_TOKENS)
    answers = [
        Completion(
            prompt.input_ids, min(most, block_size - len(prompt.input_ids)), np.random.RandomState(number)
        )
        for number, prompt in enumerate(prompts)
    ]
    for start in range(0, len(answers), PROMPTS):
        sample(model, answers[start : start + PROMPTS], stops, training.device, rollouts.temperature)
    return [with_completion(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]


def _steps(training: Training, model: Any) -> Iterator[tuple[list[Example], list[Example]]]:
    """The examples to run, and all that the step's loss is the mean of."""
    settings = training.settings
    for step in training.case.steps():
        if settings.rollouts is None:
            yield step, step
            continue
        some = answered(training, model, step[:PROMPTS])
        copies = settings.spec.sequences_per_example(settings)
        yield some, some * (copies * len(step) // len(some))


def first_batches(training: Training, asked: int | None, model: Any) -> Batches:
    """For a large model on a CPU they are fewer and smaller than training's."""
    budget = WORK[training.device.type] / sum(parameter.numel() for parameter in model.parameters())
    plan, batches = training.plan, Batches()
    if asked is None and budget / 3 < (plan.pass_tokens or 1024 * plan.micro_batch_size):
        plan = replace(plan, pass_tokens=int(budget / 3))
    candidates = (
        (group, whole)
        for step, whole in _steps(training, model)
        for rank in range(plan.world_size)
        for group in groups(training, step, plan, rank)
    )
    for group, whole in islice(candidates, asked or BATCHES):
        if batches.passes and asked is None and count_tokens([*batches.examples, *group]) > budget:
            break
        batches.add(training.as_pass(group, whole), group)
    return batches
