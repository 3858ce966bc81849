"""Shares the sampling of a step's completions among the ranks."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.nn.generation import Completion
from workbench.nn.tool_use import ToolUse, Transcript, sample_turns
from workbench.worker.model import Model

SAMPLES_SHOWN = 3
"""How many of a step's prompts are recorded, each with one completion, for the dashboard."""
EVALUATION_STEP = 0
"""Every evaluation samples with this step's seeds, so that two evaluations differ only by the weights."""


class Sampled(NamedTuple):
    """A completion on the rank that sampled it."""

    prompt: Example
    last_turn: Completion
    earlier: Transcript
    """It is empty unless the policy called tools."""


def sample_local(
    policy: Model, step: int, prompts: Sequence[Example], copies: int, tools: ToolUse | None = None
) -> list[Sampled]:
    """Sample this rank's consecutive share of the step's completions."""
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
    batch_size = context.plan.micro_batch_size * copies
    sample = partial(policy.sample, temperature=settings.temperature, batch_size=batch_size)
    transcripts = sample_turns(tools, completions, sample, [prompt.template_kwargs for prompt, _ in local])
    return [Sampled(*each, earlier) for each, earlier in zip(local, transcripts, strict=True)]
