"""Group-relative policy optimisation: an answer is judged against the others to the same prompt."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from workbench.data.dataset import Example
from workbench.nn import losses
from workbench.nn.batches import count_labels
from workbench.worker.engine import UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.objectives.online import Online


class Grpo(Online):
    def updates(self, step: int, examples: Sequence[Example], tally: Metrics) -> Iterator[UpdateBatch]:
        size = self.context.settings.grpo.group_size
        rollout = self.roll_out(step, examples, size, tally)
        groups = rollout.rewards.reshape(-1, size)
        tally.add("no_signal", np.ptp(groups, axis=1) == 0)
        advantages = losses.group_advantages(groups).ravel()
        passes = self.model.split_micro_batches(rollout.examples)
        batches = [self.model.collate(rollout.examples, chosen) for chosen in passes]
        references = [self.reference_log_probs(batch) for batch in batches]
        # The first update starts from the weights that drew the answers, so these need no pass of their own.
        old: dict[int, torch.Tensor] = {}

        def loss_sum(number: int) -> torch.Tensor:
            chosen, batch, reference = passes[number], batches[number], references[number]
            log_probs, entropy, _ = self.model.predict(batch, self.settings.temperature, number not in old)
            if number not in old:
                old[number] = log_probs.detach()
                self.divergence(batch, old[number], reference, tally)
                tally.add("entropy", entropy)
            per_token = torch.from_numpy(advantages[chosen].repeat(batch.counts)).to(
                entropy, non_blocking=True
            )
            terms = self.policy_loss(log_probs, old[number], per_token, tally)
            if reference is not None:
                terms = terms + self.settings.kl_coef * losses.kl_penalty(log_probs, old[number], reference)
            tally.add_rows([place // size for place in chosen], batch.sums(terms.detach()), batch.counts)
            return terms.sum()

        work = UpdateBatch(
            [partial(loss_sum, number) for number in range(len(passes))], count_labels(rollout.examples)
        )
        yield from [work] * self.settings.epochs
