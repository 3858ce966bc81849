"""Proximal policy optimization, as used for RLHF (Ouyang et al. 2022, arXiv:2203.02155).

Each prompt gets one completion. Every token earns -kl_coef × (log p - log p_reference), and the last token
also earns the completion's reward. A critic's values turn those into advantages. The loss has one term for
each completion token:

    loss = clipped_policy_loss(ratio, advantage) + value_coef × clipped_value_loss

With `pretrain_data`, pretrain_coef times the mean next-token loss of a batch of plain text is added.

The policy (the actor) and the critic share one engine, so that an fp16 overflow in either skips the update
of both.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from workbench.data.dataset import Example, reopen_dataset
from workbench.nn.batches import MicroBatch, count_labels, count_tokens
from workbench.objectives import CRITIC
from workbench.worker.context import Context
from workbench.worker.ema import MovingAverage
from workbench.worker.engine import Engine, UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model
from workbench.worker.objectives import policy_gradient
from workbench.worker.objectives.online import Online, Rollout

WHITENING_EPSILON = 1e-8


@dataclass(frozen=True)
class Experience:
    """One micro-batch of completions, as the models saw it before the step's updates.

    The tensors have one value for each completion token.
    """

    indices: list[int]
    """Which of the step's completions it holds."""
    batch: MicroBatch
    critic_batch: MicroBatch
    """The same sequences. The critic may need them padded where the policy takes them packed."""
    log_probs: torch.Tensor
    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor
    """The critic's targets: advantage + value."""


class Ppo(Online):
    """The trainer of `objective: ppo`."""

    def __init__(self, context: Context) -> None:
        self.ppo = context.settings.ppo
        super().__init__(context)
        self.critic.engine = self.engine
        self.models[CRITIC.name] = self.critic
        self.ema = None
        if self.ppo.ema_decay:
            self.ema = MovingAverage(self.policy.module, self.ppo.ema_decay)
            self.state_bytes = self.ema.bytes
        manifest = context.job.extras.get("pretrain")
        self.pretraining_data = reopen_dataset(context.project, manifest) if manifest else None

    def _critic_lr_share(self) -> float:
        """The critic's learning rate as a multiple of the policy's, so that both follow one schedule."""
        if self.ppo.critic_lr is None:
            return 1.0
        if self.ppo.critic_lr == 0:  # train.lr may then be 0 as well
            return 0.0
        return self.ppo.critic_lr / self.context.settings.train.lr

    def _make_engine(self) -> Engine:
        start = self.policy
        if self.reward_model and self.reward_model.can_be_critic():
            start = self.reward_model.model
        print(f"the critic starts from {start.name}")
        self.critic = Model(self.context, start.name, "score")
        both = torch.nn.ModuleDict({"actor": self.policy.module, "critic": self.critic.module})
        lr_shares = {self.policy.module: 1.0, self.critic.module: self._critic_lr_share()}
        return Engine(both, self.context.deepspeed, lr_shares, self.context.settings.train.optimizer)

    def _advantages(
        self, log_ratios: torch.Tensor, values: torch.Tensor, final_rewards: np.ndarray, lengths: list[int]
    ) -> torch.Tensor:
        """Estimate each token's advantage in float64. The completions, of these `lengths`, lie end to end."""
        ppo = self.ppo
        rewards = -ppo.kl_coef * log_ratios.double().cpu().numpy()
        ends = np.cumsum(lengths, dtype=int)
        rewards[ends - 1] += final_rewards.clip(-ppo.reward_clip, ppo.reward_clip)
        estimates = values.double().cpu().numpy()
        advantages = np.zeros_like(rewards)
        for end, length in zip(ends, lengths, strict=True):
            tokens = slice(end - length, end)
            advantages[tokens] = policy_gradient.advantage_estimates(
                rewards[tokens], estimates[tokens], ppo.gamma, ppo.lam
            )
        return torch.from_numpy(advantages).to(values)

    @torch.no_grad()
    def _experience(self, rollout: Rollout, indices: list[int], metrics: Metrics) -> Experience:
        batch = self.policy.collate(rollout.examples, indices)
        critic_batch = self.critic.collate(rollout.examples, indices)
        log_probs, entropy, _ = self.policy.predict(batch, self.ppo.temperature, entropy=True)
        metrics.add("entropy", entropy)
        log_ratios = self.measure_kl(batch, log_probs, self.reference_log_probs(batch), metrics)
        values = self.critic.values(critic_batch)
        advantages = self._advantages(log_ratios, values, rollout.rewards[indices], batch.label_counts)
        return Experience(indices, batch, critic_batch, log_probs, values, advantages, advantages + values)

    def _whitened(self, experiences: list[Experience], token_count: int) -> list[Experience]:
        """Scale the advantages to mean 0 and variance 1 over the `token_count` tokens of all ranks."""
        local = torch.cat([experience.advantages for experience in experiences]).double()
        mean = self.engine.sum_over_ranks(local.sum()) / token_count
        variance = self.engine.sum_over_ranks((local - mean).square().sum()) / max(token_count - 1, 1)
        scale = (variance + WHITENING_EPSILON) ** -0.5
        return [replace(each, advantages=(each.advantages - mean) * scale) for each in experiences]

    def _loss_sum(self, old: Experience, metrics: Metrics) -> torch.Tensor:
        def run_both() -> tuple[torch.Tensor, torch.Tensor]:
            log_probs = self.policy.predict(old.batch, self.ppo.temperature).log_probs
            return log_probs, self.critic.values(old.critic_batch)

        log_probs, values = self.engine.run(run_both)  # DeepSpeed expects one forward for each backward
        value_terms = policy_gradient.clipped_value_loss(values, old.values, old.returns, self.ppo.value_clip)
        policy_terms = self.policy_loss(log_probs - old.log_probs, old.advantages, metrics)
        terms = policy_terms + self.ppo.value_coef * value_terms
        metrics.add("value_loss", value_terms)
        metrics.add_rows(old.indices, old.batch.sequence_sums(terms.detach()), old.batch.label_counts)
        return terms.sum()

    def _pretraining_micro_batches(
        self, step: int, token_count: int, metrics: Metrics
    ) -> list[Callable[[], torch.Tensor]]:
        if not self.pretraining_data:
            return []
        blocks = [self.pretraining_data.train[index] for index in self.pretraining_data.batch(step)]
        metrics.tokens += count_tokens(blocks)
        # The engine divides every sum by `token_count`. This turns the text's sum into its own mean.
        weight = self.ppo.pretrain_coef * token_count / count_labels(blocks)

        def loss_sum(indices: list[int]) -> torch.Tensor:
            foreseen = -weight * self.engine.gradient_of_sum
            terms = -self.policy.predict(self.policy.collate(blocks, indices), foreseen=foreseen).log_probs
            metrics.add("pretrain_loss", terms)
            return terms.sum() * weight

        return [partial(loss_sum, indices) for indices in self.policy.split_micro_batches(blocks)]

    def updates(self, step: int, examples: Sequence[Example], metrics: Metrics) -> Iterator[UpdateBatch]:
        rollout = self.roll_out(step, examples, 1, metrics)
        token_count = count_labels(rollout.examples)
        experiences = [
            self._experience(rollout, indices, metrics)
            for indices in self.policy.split_micro_batches(rollout.examples)
        ]
        if self.ppo.whiten:
            experiences = self._whitened(experiences, token_count)
        # The text goes first. ZeRO reduces the gradients during the last micro-batch, so that one has to
        # reach the critic's weights too.
        micro_batches = self._pretraining_micro_batches(step, token_count, metrics)
        micro_batches += [partial(self._loss_sum, experience, metrics) for experience in experiences]
        for _ in range(self.ppo.epochs):
            yield UpdateBatch(micro_batches, token_count)
        if self.ema:
            self.ema.update()

    def save_state(self, folder: Path) -> None:
        super().save_state(folder)
        if self.ema:
            self.ema.save(folder)

    def load_state(self, folder: Path) -> None:
        if self.ema:
            self.ema.load(folder)

    def weights(self) -> dict[str, torch.Tensor]:
        both = super().weights()
        return {name.removeprefix("actor."): both[name] for name in both if name.startswith("actor.")}

    def save_result(self) -> None:
        # The average goes first, since model/ is the sign that the run has finished.
        if self.ema:
            folder = self.context.run.ema_model
            weights = self.ema.unsharded(self.weights())
            if weights and not folder.exists():
                self.policy.save(folder, weights)
        super().save_result()
