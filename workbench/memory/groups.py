"""Counts the tokens of a prompt and its sampled completions, when the prompt is computed once for all."""

import math
from typing import NamedTuple

from workbench.config.schema import Settings
from workbench.memory.workload import Workload

MIN_PREFIX_TOKENS = 32
MIN_PREFIX_SHARE = 0.1
"""A prefix is shared if it has `MIN_PREFIX_TOKENS`, and is this share of its sequence. Sharing makes
attention cost more, which a shorter prefix would not pay for."""


class Group(NamedTuple):
    """The longest prompt with its completions, all of the greatest length."""

    prompt: int
    completion: int
    """It includes the prompt's last token, which each completion has a copy of."""
    completions: int

    @property
    def tokens(self) -> int:
        """The tokens that the whole group puts in a micro-batch."""
        return self.prompt + self.completions * self.completion

    def micro_batches(self, groups: int, max_tokens: int) -> int:
        """Count the micro-batches for this many groups. One that is parted has its prompt in each part."""
        if max_tokens >= self.tokens:
            return math.ceil(groups / (max_tokens // self.tokens))
        return groups * math.ceil(self.completions / max((max_tokens - self.prompt) // self.completion, 1))


def shared_group(workload: Workload, settings: Settings) -> Group | None:
    """Describe a run's largest group. Return None if it samples none, or is not expected to share prompts."""
    policy, completions = workload.policy, settings.spec.sequences_per_example(settings)
    if not settings.rollouts or completions == 1 or not policy.is_packed or any(policy.shape.state):
        return None
    completion = settings.rollouts.max_new_tokens + 1
    prompt = workload.block_size - completion
    is_shared = prompt >= max(MIN_PREFIX_TOKENS, MIN_PREFIX_SHARE * workload.block_size)
    return Group(prompt, completion, completions) if is_shared else None
