"""Proximal policy optimisation. Actor and critic share an engine, so an overflow in either skips both."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from workbench.data.dataset import Example, open_dataset
from workbench.nn import losses
from workbench.nn.batches import MicroBatch, count_labels, count_tokens
from workbench.worker.context import Context
from workbench.worker.ema import MovingAverage
from workbench.worker.engine import Engine, UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model
from workbench.worker.objectives.online import Online, Rollout


@dataclass(frozen=True)
class Experience:
    """One pass's answers, as the models saw them when they were drawn."""

    chosen: list[int]
    batch: MicroBatch
    critic_batch: MicroBatch
    log_probs: torch.Tensor
    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


class Ppo(Online):
    def __init__(self, context: Context) -> None:
        self.own = context.settings.ppo
        super().__init__(context)
        self.critic.engine = self.engine
        self.average = MovingAverage(self.model.module, self.own.ema_decay) if self.own.ema_decay else None
        self.state_bytes = self.average.bytes if self.average else 0
        manifest = context.job.extras.get("pretrain")
        self.pretraining = open_dataset(manifest, context.project.cache) if manifest else None

    def _make_engine(self) -> Engine:
        context, rate = self.context, self.context.settings.train.lr
        start = self.judge.model if self.judge and self.judge.can_be_critic() else self.model
        print(f"the critic starts from {start.name}")
        self.critic = Model(context, start.name, "score")
        both = torch.nn.ModuleDict({"actor": self.model.module, "critic": self.critic.module})
        share = 1.0 if self.own.critic_lr is None else self.own.critic_lr and self.own.critic_lr / rate
        return Engine(both, context.deepspeed, {self.model.module: 1.0, self.critic.module: share})

    @torch.no_grad()
    def _experience(self, rollout: Rollout, chosen: list[int], tally: Metrics) -> Experience:
        own = self.own
        batch, critic_batch = (model.collate(rollout.examples, chosen) for model in (self.model, self.critic))
        log_probs, entropy, _ = self.model.predict(batch, own.temperature, entropy=True)
        tally.add("entropy", entropy)
        gaps = self.divergence(batch, log_probs, self.reference_log_probs(batch), tally)
        values = self.critic.values(critic_batch)
        rewards, estimates = -own.kl_coef * gaps.double().cpu().numpy(), values.double().cpu().numpy()
        advantages, ends = np.zeros_like(rewards), np.cumsum(batch.counts, dtype=int)
        rewards[ends - 1] += rollout.rewards[chosen].clip(-own.reward_clip, own.reward_clip)
        for answer in map(slice, ends - batch.counts, ends) if chosen else []:
            advantages[answer] = losses.advantage_estimates(
                rewards[answer], estimates[answer], own.gamma, own.lam
            )
        on_device = torch.from_numpy(advantages).to(values)
        return Experience(chosen, batch, critic_batch, log_probs, values, on_device, on_device + values)

    def _whitened(self, passes: list[Experience], count: int) -> list[Experience]:
        own = torch.cat([experience.advantages for experience in passes]).double()
        mean = self.engine.sum_over_ranks(own.sum()) / count
        variance = self.engine.sum_over_ranks((own - mean).square().sum()) / max(count - 1, 1)
        return [replace(x, advantages=(x.advantages - mean) * (variance + 1e-8) ** -0.5) for x in passes]

    def _loss_sum(self, old: Experience, tally: Metrics) -> torch.Tensor:
        def both() -> tuple[torch.Tensor, torch.Tensor]:
            return self.model.predict(old.batch, self.own.temperature).log_probs, self.critic.values(
                old.critic_batch
            )

        log_probs, values = self.engine.run(both)
        value_terms = losses.clipped_value(values, old.values, old.returns, self.own.value_clip)
        terms = (
            self.policy_loss(log_probs, old.log_probs, old.advantages, tally)
            + self.own.value_coef * value_terms
        )
        tally.add("value_loss", value_terms)
        tally.add_rows(old.chosen, old.batch.sums(terms.detach()), old.batch.counts)
        return terms.sum()

    def _pretraining_passes(self, step: int, weight: int, tally: Metrics) -> list[Callable[[], torch.Tensor]]:
        if not self.pretraining:
            return []
        blocks = [self.pretraining.train[index] for index in self.pretraining.batch(step)]
        tally.tokens += count_tokens(blocks)

        def loss_sum(chosen: list[int]) -> torch.Tensor:
            terms = -self.model.predict(self.model.collate(blocks, chosen)).log_probs
            tally.add("pretrain_loss", terms)
            return terms.sum() * (self.own.pretrain_coef * weight / count_labels(blocks))  # a mean of its own

        return [partial(loss_sum, chosen) for chosen in self.model.split_micro_batches(blocks)]

    def updates(self, step: int, examples: Sequence[Example], tally: Metrics) -> Iterator[UpdateBatch]:
        rollout = self.roll_out(step, examples, 1, tally)
        weight = count_labels(rollout.examples)
        experiences = [
            self._experience(rollout, chosen, tally)
            for chosen in self.model.split_micro_batches(rollout.examples)
        ]
        if self.own.whiten:
            experiences = self._whitened(experiences, weight)
        # The last pass must reach every trained weight, since ZeRO sums the gradients during it.
        passes = self._pretraining_passes(step, weight, tally)
        passes += [partial(self._loss_sum, experience, tally) for experience in experiences]
        yield from [UpdateBatch(passes, weight)] * self.own.epochs
        if self.average:
            self.average.update()

    def save_state(self, folder: Path) -> None:
        super().save_state(folder)
        if self.average:
            self.average.save(folder)

    def load_state(self, folder: Path) -> None:
        if self.average:
            self.average.load(folder)

    def weights(self) -> dict[str, torch.Tensor]:
        both = super().weights()
        return {name.removeprefix("actor."): both[name] for name in both if name.startswith("actor.")}

    def save_result(self) -> None:
        folder = self.context.run.model.with_name("model-ema")
        if self.average and (weights := self.average.whole(self.weights())) and not folder.exists():
            self.model.save(folder, weights)
        super().save_result()
