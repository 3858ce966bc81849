"""What PPO and GRPO share: answers are drawn from the model, rewarded, and learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from workbench.config.objective_settings import RolloutSettings
from workbench.data.dataset import IGNORED, Example
from workbench.errors import WorkbenchError
from workbench.nn import losses
from workbench.nn.batches import MicroBatch, count_tokens
from workbench.nn.generation import Completion
from workbench.nn.scorers import RuleRewards
from workbench.worker.context import Context
from workbench.worker.metrics import Metrics
from workbench.worker.model import Reference
from workbench.worker.objectives.base import Objective, RewardError
from workbench.worker.reward_model import RewardModel

SAMPLES_SHOWN = 3
EVALUATION = 0
"""In place of a step's number, so that every evaluation uses the same random numbers."""


@dataclass(frozen=True)
class Rollout:
    """The same on every rank."""

    examples: list[Example]
    """Each prompt with an answer, whose tokens are the labels."""
    rewards: np.ndarray


class Online(Objective):
    def __init__(self, context: Context) -> None:
        assert context.settings.rollouts
        self.settings: RolloutSettings = context.settings.rollouts
        self.checks = RuleRewards(context.project, self.settings.rewards)
        self.judge = RewardModel(context) if self.settings.reward_model else None
        super().__init__(context)
        self.reference = Reference(self.model) if self.settings.kl_coef else None
        self.frozen += [part.model for part in (self.judge, self.reference) if part]

    def _own_answers(self, step: int, prompts: Sequence[Example], copies: int) -> dict[int, Completion]:
        context, answers = self.context, {}
        rank, ranks, size = dist.get_rank(), context.plan.world_size, context.plan.micro_batch_size * copies
        total = len(prompts) * copies
        for place in range(total * rank // ranks, total * (rank + 1) // ranks):
            prompt = prompts[place // copies]
            room = min(self.settings.max_new_tokens, context.dataset.block_size - len(prompt.input_ids))
            random = np.random.RandomState([context.settings.seed, step, place, prompt.row])
            answers[place] = Completion(prompt.input_ids, room, random)
        for start in range(0, -(-total // ranks), size):
            self.model.sample(list(answers.values())[start : start + size], self.settings.temperature)
        return answers

    def roll_out(self, step: int, prompts: Sequence[Example], copies: int, tally: Metrics) -> Rollout:
        own, failure = [], None
        for place, answer in self._own_answers(step, prompts, copies).items():
            written = answer.tokens[: -1 if answer.stopped else None]
            text = self.context.tokenizer.decode(written, skip_special_tokens=True)
            try:
                # An answer from logits that were not finite is no sample, and must skip the step.
                reward = self.checks.reward(prompts[place // copies], text) if answer.is_finite else np.nan
            except WorkbenchError as error:
                failure = str(error), error.fix
                break
            own.append((answer.tokens, text, reward))
            tally.add("finished", answer.stopped)
        tally.add("finished", [])
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, (own, failure))
        if failures := [failure for _, failure in shares if failure]:
            raise RewardError(failures[0][0], fix=failures[0][1])
        answers, texts, checked = zip(*(answer for share, _ in shares for answer in share), strict=True)
        asked = [prompt for prompt in prompts for _ in range(copies)]
        rewards = np.array(checked) + (self.judge.rewards(asked, texts, tally) if self.judge else 0)
        examples = [_answered(prompt, tokens) for prompt, tokens in zip(asked, answers, strict=True)]
        tally.add("reward", rewards)
        tally.add("length", [*map(len, answers)])
        tally.tokens, tally.row_rewards = count_tokens(examples), rewards.reshape(-1, copies).mean(1).tolist()
        tally.samples = [
            {"prompt": asked[place].messages[-1]["content"], "answer": texts[place], "reward": rewards[place]}
            for place in range(0, len(asked), copies)[:SAMPLES_SHOWN]
        ]
        return Rollout(examples, rewards)

    def reference_log_probs(self, batch: MicroBatch) -> torch.Tensor | None:
        """With no penalty there is no reference, and no KL to report."""
        return self.reference.log_probs(batch, self.settings.temperature) if self.reference else None

    def divergence(
        self, batch: MicroBatch, log_probs: torch.Tensor, reference: torch.Tensor | None, tally: Metrics
    ) -> torch.Tensor:
        """For each token. Summed over an answer, it is the KL that is reported."""
        if reference is None:
            return torch.zeros_like(log_probs)
        tally.add("kl", batch.sums(log_probs - reference))
        return log_probs - reference

    def policy_loss(
        self, log_probs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, tally: Metrics
    ) -> torch.Tensor:
        ratios = (log_probs - old).exp()
        terms, is_clipped = losses.clipped_policy(ratios, advantages, self.settings.clip_range)
        tally.add("ratio", ratios)
        tally.add("clipped", is_clipped)
        return terms

    def evaluate(self, examples: Sequence[Example], tally: Metrics) -> None:
        rollout = self.roll_out(EVALUATION, examples, 1, tally)
        for chosen in self.model.split_micro_batches(rollout.examples):
            tally.add("loss", -rollout.rewards[chosen])
            if self.reference:
                batch = self.model.collate(rollout.examples, chosen)
                log_probs = self.model.predict(batch, self.settings.temperature).log_probs
                gaps = self.divergence(batch, log_probs, self.reference_log_probs(batch), tally)
                tally.add("loss", self.settings.kl_coef * gaps.double(), count=0)


def _answered(prompt: Example, tokens: list[int]) -> Example:
    labels = np.concatenate([np.full(len(prompt.input_ids), IGNORED), tokens])
    return Example(np.concatenate([prompt.input_ids, tokens]), labels, prompt.file, prompt.line, prompt.row)
