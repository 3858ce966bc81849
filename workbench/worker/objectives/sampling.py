"""Shares the sampling of a step's completions among the ranks."""

from collections.abc import Sequence

import numpy as np
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.nn.generation import Completion
from workbench.worker.model import Model

SAMPLES_SHOWN = 3
"""How many of a step's prompts are recorded, each with one completion, for the dashboard."""
EVALUATION_STEP = 0
"""Every evaluation samples with this step's seeds, so that two evaluations differ only by the weights."""


def sample_local(
    policy: Model, step: int, prompts: Sequence[Example], copies: int
) -> list[tuple[Example, Completion]]:
    """Sample this rank's consecutive share of the step's completions. Return each with its prompt."""
    context, settings = policy.context, policy.context.settings.sampling
    assert settings
    rank, world_size = dist.get_rank(), context.plan.world_size
    total = len(prompts) * copies
    local = []
    for index in range(total * rank // world_size, total * (rank + 1) // world_size):
        prompt = prompts[index // copies]
        max_tokens = min(settings.max_new_tokens, context.dataset.block_size - len(prompt.input_ids))
        random = np.random.RandomState([context.settings.seed, step, index, prompt.row])
        local.append((prompt, Completion(prompt.input_ids, max_tokens, random)))
    completions = [completion for _, completion in local]
    policy.sample(completions, settings.temperature, context.plan.micro_batch_size * copies)
    return local
