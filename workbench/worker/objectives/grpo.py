"""Group relative policy optimization (Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300).

Each prompt gets a group of completions. A completion's advantage is how its reward compares with the rest
of its group, so no critic is needed. The loss has one term for each completion token:

    loss = clipped_policy_loss(ratio, advantage) + kl_coef × kl_penalty

The mean is over all tokens of the step, and not first within each completion, so a token of a long
completion counts as much as any other (Yu et al. 2025, "DAPO", arXiv:2503.14476).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from workbench.data.dataset import Example
from workbench.nn.batches import MicroBatch, count_labels
from workbench.worker.engine import UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.objectives import policy_gradient
from workbench.worker.objectives.online import Online


@dataclass
class _GroupedBatch:
    """One micro-batch of completions, with what stays fixed over the step's updates."""

    batch: MicroBatch
    prompt_indices: list[int]
    """For each completion, which of the step's prompts it belongs to."""
    advantages: np.ndarray
    """One for each completion."""
    reference_log_probs: torch.Tensor | None
    old_log_probs: torch.Tensor | None = None
    """Under the weights that sampled the completions. The step's first update fills it in."""


class Grpo(Online):
    """The trainer of `objective: grpo`."""

    def _loss_sum(self, grouped: _GroupedBatch, metrics: Metrics) -> torch.Tensor:
        batch, reference = grouped.batch, grouped.reference_log_probs
        is_first_update = grouped.old_log_probs is None
        log_probs, entropy, _ = self.policy.predict(batch, self.settings.temperature, entropy=is_first_update)
        if grouped.old_log_probs is None:
            # The weights have not changed since sampling, which saves a forward pass.
            grouped.old_log_probs = log_probs.detach()
            self.measure_kl(batch, grouped.old_log_probs, reference, metrics)
            metrics.add("entropy", entropy)
        per_token = torch.from_numpy(grouped.advantages.repeat(batch.label_counts))
        advantages = per_token.to(log_probs.device, log_probs.dtype, non_blocking=True)
        terms = self.policy_loss(log_probs, grouped.old_log_probs, advantages, metrics)
        if reference is not None:
            penalty = policy_gradient.kl_penalty(log_probs, grouped.old_log_probs, reference)
            terms = terms + self.settings.kl_coef * penalty
        metrics.add_rows(grouped.prompt_indices, batch.sequence_sums(terms.detach()), batch.label_counts)
        return terms.sum()

    def updates(self, step: int, examples: Sequence[Example], metrics: Metrics) -> Iterator[UpdateBatch]:
        group_size = self.context.settings.grpo.group_size
        rollout = self.roll_out(step, examples, group_size, metrics)
        groups = rollout.rewards.reshape(-1, group_size)
        metrics.add("no_signal", np.ptp(groups, axis=1) == 0)  # equal rewards give no advantage
        advantages = policy_gradient.group_advantages(groups).ravel()
        micro_batches = []
        for indices in self.policy.split_micro_batches(rollout.examples):
            batch = self.policy.collate(rollout.examples, indices)
            prompt_indices = [index // group_size for index in indices]
            grouped = _GroupedBatch(
                batch, prompt_indices, advantages[indices], self.reference_log_probs(batch)
            )
            micro_batches.append(partial(self._loss_sum, grouped, metrics))
        for _ in range(self.settings.epochs):
            yield UpdateBatch(micro_batches, count_labels(rollout.examples))
