"""Group relative policy optimization (Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300).

Each prompt gets a group of completions. A completion's advantage is how its reward compares with the rest
of its group, so no critic is needed. The loss has one term for each completion token:

    term = clipped_policy_loss(ratio, advantage) + kl_coef × kl_penalty

`grpo.loss` says how the terms of the step's N completions are added up, where |y| is a completion's length:

    dapo     Σ term / Σ |y|                 (Yu et al. 2025, "DAPO", arXiv:2503.14476)
    grpo     Σ (term / |y|) / N
    dr_grpo  Σ term / (N × max_new_tokens)  (Liu et al. 2025, arXiv:2503.20783)
    gspo     as grpo, but each token's ratio is the geometric mean of its completion's ratios
             (Zheng et al. 2025, "Group Sequence Policy Optimization", arXiv:2507.18071)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from workbench.data.dataset import Example
from workbench.nn.batches import MicroBatch, count_labels
from workbench.worker.context import Context
from workbench.worker.engine import UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.objectives import policy_gradient
from workbench.worker.objectives.online import Online, Rollout

MAX_GROUP_SHOWN = 16
"""The most completions of a group that are recorded for the dashboard."""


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


def _for_each_token(of_completions: np.ndarray, batch: MicroBatch, like: torch.Tensor) -> torch.Tensor:
    """Give each token in the loss mask its completion's value, on the device and in the dtype of `like`."""
    per_token = torch.from_numpy(of_completions.repeat(batch.label_counts))
    return per_token.to(like.device, like.dtype, non_blocking=True)


def _completion_means(per_token: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Replace each token's value with the mean over its completion."""
    if not batch.label_counts:  # a filler
        return per_token
    return torch.cat([part.mean().expand_as(part) for part in per_token.split(batch.label_counts)])


class Grpo(Online):
    """The trainer of `objective: grpo`."""

    def __init__(self, context: Context) -> None:
        self.grpo = context.settings.grpo
        super().__init__(context)

    def _foreseen(self, grouped: _GroupedBatch) -> torch.Tensor | None:
        """Return the gradient that each token's log-probability is going to get, where that is known.

        In a step's first update every ratio is 1, so without a KL penalty it follows from the advantage.
        """
        batch, loss = grouped.batch, self.grpo.loss
        if grouped.old_log_probs is not None or grouped.reference_log_probs is not None or loss == "gspo":
            return None
        gradients = torch.full_like(batch.targets, self.engine.gradient_of_sum, dtype=torch.float32)
        if loss == "grpo":
            gradients = gradients / _for_each_token(np.array(batch.label_counts), batch, gradients)
        return gradients * -_for_each_token(grouped.advantages, batch, gradients)

    def _loss_sum(self, grouped: _GroupedBatch, metrics: Metrics) -> torch.Tensor:
        grpo, batch, reference = self.grpo, grouped.batch, grouped.reference_log_probs
        is_first_update = grouped.old_log_probs is None
        foreseen = self._foreseen(grouped)
        log_probs, entropy, _ = self.policy.predict(batch, grpo.temperature, is_first_update, foreseen)
        if grouped.old_log_probs is None:
            # The weights have not changed since sampling, which saves a forward pass.
            grouped.old_log_probs = log_probs.detach()
            self.measure_kl(batch, grouped.old_log_probs, reference, metrics)
            metrics.add("entropy", entropy)
        log_ratios = log_probs - grouped.old_log_probs
        if grpo.loss == "gspo":
            log_ratios = _completion_means(log_ratios, batch)
        advantages = _for_each_token(grouped.advantages, batch, log_probs)
        terms = self.policy_loss(log_ratios, advantages, metrics, grpo.clip_range_high)
        if reference is not None:
            terms = terms + grpo.kl_coef * policy_gradient.kl_penalty(
                log_probs, grouped.old_log_probs, reference
            )
        metrics.add_rows(grouped.prompt_indices, batch.sequence_sums(terms.detach()), batch.label_counts)
        if grpo.loss in ("grpo", "gspo"):
            terms = terms / _for_each_token(np.array(batch.label_counts), batch, terms)
        return terms.sum()

    def _divisor(self, completion_count: int, trained: Sequence[Example]) -> int:
        """Return the number by which the engine divides the sum of every `_loss_sum`."""
        if self.grpo.loss == "dapo":
            return max(count_labels(trained), 1)
        if self.grpo.loss == "dr_grpo":
            return completion_count * self.grpo.max_new_tokens
        return completion_count

    def _show_group(self, rollout: Rollout, advantages: np.ndarray, metrics: Metrics) -> None:
        """Give one of the step's samples its whole group: the first whose completions differ in reward."""
        group = int(advantages[: len(metrics.samples)].any(axis=1).argmax())
        members = []
        for index, advantage in enumerate(advantages[group, :MAX_GROUP_SHOWN], group * self.grpo.group_size):
            member = rollout.shown[index] | {"rewards": rollout.by_name[index], "advantage": advantage}
            if rollout.cut[index] and self.grpo.mask_truncated:
                member["masked"] = True
            members.append(member)
        metrics.samples[group]["group"] = members

    def updates(self, step: int, examples: Sequence[Example], metrics: Metrics) -> Iterator[UpdateBatch]:
        grpo = self.grpo
        rollout = self.roll_out(step, examples, grpo.group_size, metrics)
        groups = rollout.rewards.reshape(-1, grpo.group_size)
        is_rewarded = rollout.is_rewarded.reshape(groups.shape)
        advantages = policy_gradient.group_advantages(groups, grpo.scale_rewards, is_rewarded)
        metrics.add("no_signal", ~advantages.any(axis=1))  # equal rewards give no advantage
        self._show_group(rollout, advantages, metrics)
        advantages = advantages.ravel()
        kept = [index for index, cut in enumerate(rollout.cut) if not (cut and grpo.mask_truncated)]
        trained = [rollout.examples[index] for index in kept]
        # A prompt with no completion left has a loss of 0, where a mean of nothing would be recorded as NaN.
        idle = sorted(set(range(len(examples))) - {index // grpo.group_size for index in kept})
        metrics.add_rows(idle, torch.zeros(len(idle), device=self.engine.device), [1] * len(idle))
        micro_batches = []
        # If every completion is left out, a filler still gives the optimizer a gradient, of zero.
        for positions in self.policy.split_micro_batches(trained) or [[]]:
            batch = self.policy.collate(trained, positions)
            indices = [kept[position] for position in positions]
            prompt_indices = [index // grpo.group_size for index in indices]
            grouped = _GroupedBatch(
                batch, prompt_indices, advantages[indices], self.reference_log_probs(batch)
            )
            micro_batches.append(partial(self._loss_sum, grouped, metrics))
        for _ in range(grpo.epochs):
            yield UpdateBatch(micro_batches, self._divisor(len(rollout.examples), trained))
