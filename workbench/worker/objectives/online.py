"""What PPO and GRPO share: sampling completions from the policy, rewarding them, and the clipped loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from workbench.config.objective_settings import RolloutSettings
from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.nn.batches import MicroBatch, count_labels, count_tokens
from workbench.nn.prompts import with_completion
from workbench.nn.reward_text import CompletionDecoder
from workbench.nn.tool_use import Transcript, tool_use_of
from workbench.objectives import REFERENCE, REWARD_MODEL
from workbench.scoring.functions import Logged
from workbench.scoring.scorers import Completed, RuleRewards
from workbench.worker.context import Context
from workbench.worker.metrics import Metrics
from workbench.worker.model import Reference
from workbench.worker.objectives import policy_gradient
from workbench.worker.objectives.base import Objective, RewardError
from workbench.worker.objectives.sampling import EVALUATION_STEP, SAMPLES_SHOWN, Sampled, sample_local
from workbench.worker.reward_model import RewardModel

MODEL_REWARD = "reward-model"
"""The name of the reward model's score among the rewards. No rule's name has a hyphen."""


@dataclass(frozen=True)
class Rollout:
    """All the completions of one step, with their rewards. It is the same on every rank."""

    examples: list[Example]
    """Each is a prompt with one completion, which is its loss mask. Those of one prompt are adjacent."""
    rewards: np.ndarray
    cut: list[bool]
    """Whether each completion hit a limit before it had ended."""
    by_name: list[dict[str, float | None]]
    """For each completion, each of its rewards before its weight. None where a function gave none."""
    is_rewarded: np.ndarray
    """False for a completion whose rewards were all None. It has 0 in `rewards`."""
    shown: list[dict[str, Any]]
    """Each completion as samples.jsonl holds it, without its prompt."""


class _Scored(NamedTuple):
    """A completion as the ranks exchange it."""

    tokens: list[int]
    text: str
    """Like `tokens`, it is that of the last turn."""
    earlier: Transcript
    rule_reward: float | None
    by_name: dict[str, float | None]
    cut: bool
    """Whether it hit a limit."""


class Online(Objective):
    """The base of objectives that learn from completions which the policy samples at each step."""

    def __init__(self, context: Context) -> None:
        assert context.settings.rollouts
        self.settings: RolloutSettings = context.settings.rollouts
        roles = context.settings.roles
        self.rules = RuleRewards(context.project, self.settings.rewards, timeout=self.settings.reward_timeout)
        self._has_warned = False
        self._decoder = CompletionDecoder(context.tokenizer, context.settings.data.add_tokens)
        # It is loaded before the engine is made, since a critic may start from it.
        self.reward_model = RewardModel(context) if REWARD_MODEL in roles else None
        super().__init__(context)
        self.reference = Reference(self.policy) if REFERENCE in roles else None
        others = {REFERENCE.name: self.reference, REWARD_MODEL.name: self.reward_model}
        self.models |= {role: other.model for role, other in others.items() if other}
        self.tools = tool_use_of(context.project, context.tokenizer, self._on_any_rank, context.progress)
        if self.tools:
            self.tools.import_files()

    def _on_any_rank(self, has_turn: bool) -> bool:
        """Whether to sample another turn. Under ZeRO-3 a rank that has none takes part in the others'."""
        return self.engine.sum_over_ranks(has_turn) > 0 if self.context.plan.zero_stage == 3 else has_turn

    def _score(self, step: int, local: list[Sampled]) -> tuple[list[_Scored], Logged]:
        """Apply the rule-based rewards to this rank's completions, as one batch."""
        texts = [self._decoder.text(each.last_turn.text_tokens) for each in local]
        batch = [
            Completed(
                prompt,
                text,
                earlier.tokens + completion.tokens,
                earlier.messages(text) if self.tools else None,
            )
            for (prompt, completion, earlier), text in zip(local, texts, strict=True)
            if completion.is_finite
        ]
        scores = self.rules.score(batch, max(step - 1, 0), self.context.dataset.steps)
        results = zip(scores.totals, scores.by_name, strict=True)
        scored = []
        for (_, completion, earlier), text in zip(local, texts, strict=True):
            # Logits that were not finite give no true sample. A NaN reward makes the engine skip the step.
            total, by_name = next(results) if completion.is_finite else (math.nan, {})
            cut = completion.is_finite and not completion.stopped
            scored.append(_Scored(completion.tokens, text, earlier, total, by_name, cut))
        return scored, scores.logged

    def _score_and_gather(self, step: int, local: list[Sampled], metrics: Metrics) -> list[_Scored]:
        """Score this rank's completions, and return those of all ranks in order. Each reward gets a curve."""
        result, failure = None, None
        try:
            result = self._score(step, local)
        except WorkbenchError as error:  # shared with the other ranks, or they would wait for this one
            failure = (str(error), error.fix)
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (result, failure))
        for _, failure in gathered:
            if failure:
                message, fix = failure
                raise RewardError(message, fix=fix)
        scored: list[_Scored] = []
        for (of_rank, logged), _ in gathered:
            scored += of_rank
            for name, values in logged.items():
                metrics.add(f"rewards/logged/{name}", np.array(values))
        for name in self.rules.names:
            values = [each.by_name[name] for each in scored if each.by_name.get(name) is not None]
            metrics.add(f"rewards/{name}", np.array(values))
        return scored

    def roll_out(self, step: int, prompts: Sequence[Example], copies: int, metrics: Metrics) -> Rollout:
        """Sample `copies` completions of each prompt, and reward them: the rules plus the reward model."""
        local = sample_local(self.policy, step, prompts, copies, self.tools)
        scored = self._score_and_gather(step, local, metrics)
        repeated = [prompt for prompt in prompts for _ in range(copies)]
        texts = [each.text for each in scored]
        rewards = np.array([each.rule_reward or 0.0 for each in scored])
        by_name = [each.by_name for each in scored]
        is_rewarded = np.array([each.rule_reward is not None or bool(self.reward_model) for each in scored])
        if self.reward_model:
            of_model = self.reward_model.rewards(repeated, texts, metrics)
            rewards = rewards + of_model
            by_name = [each | {MODEL_REWARD: float(own)} for each, own in zip(by_name, of_model, strict=True)]
            if self.rules.names:
                metrics.add(f"rewards/{MODEL_REWARD}", of_model)
        if not is_rewarded.all():
            self._warn_of_no_reward(repeated[is_rewarded.argmin()])
        examples = [
            with_completion(prompt, each.earlier.tokens + each.tokens, each.earlier.labels + each.tokens)
            for prompt, each in zip(repeated, scored, strict=True)
        ]

        metrics.add("finished", [each.last_turn.stopped for each in local])
        metrics.add("reward", rewards[is_rewarded])
        metrics.add("length", [count_labels([example]) for example in examples])
        if self.tools:
            metrics.add("tool_calls", [len(each.earlier.failures) for each in scored])
            metrics.add("tool_errors", [failed for each in scored for failed in each.earlier.failures])
        metrics.tokens = count_tokens(examples)
        counts = is_rewarded.reshape(-1, copies).sum(1).clip(min=1)
        metrics.row_rewards = (rewards.reshape(-1, copies).sum(1) / counts).tolist()
        shown = [
            {"answer": each.text, "reward": reward}
            | ({"cut": True} if each.cut else {})
            | each.earlier.shown()
            for each, reward in zip(scored, rewards, strict=True)
        ]
        metrics.samples = [
            {"prompt": repeated[index].messages[-1]["content"]} | shown[index]
            for index in range(0, len(repeated), copies)[:SAMPLES_SHOWN]
        ]
        return Rollout(examples, rewards, [each.cut for each in scored], by_name, is_rewarded, shown)

    def _warn_of_no_reward(self, prompt: Example) -> None:
        if not self._has_warned:
            print(f"warning: {prompt.file}:{prompt.line}: every reward gave None. This is said only once")
        self._has_warned = True

    def reference_log_probs(self, batch: MicroBatch) -> torch.Tensor | None:
        """Return the reference's log-probability of each token. With no KL penalty there is no reference."""
        if not self.reference:
            return None
        return self.reference.log_probs(batch, self.settings.temperature)

    def measure_kl(
        self, batch: MicroBatch, log_probs: torch.Tensor, reference: torch.Tensor | None, metrics: Metrics
    ) -> torch.Tensor:
        """Return log p - log p_reference for each token, and report its sum over a completion as `kl`.

        The completions are samples of p, so the mean of that sum estimates KL(policy || reference).
        """
        if reference is None:
            return torch.zeros_like(log_probs)
        log_ratios = log_probs - reference
        metrics.add("kl", batch.sequence_sums(log_ratios))
        return log_ratios

    def policy_loss(
        self, log_ratios: torch.Tensor, advantages: torch.Tensor, metrics: Metrics, high: float | None = None
    ) -> torch.Tensor:
        """Return the clipped surrogate loss of each token, and report how often it was clipped.

        `log_ratios` is log p - log p_old. `high` is the upper clip range, if it differs from the lower.
        """
        ratios, low = log_ratios.exp(), self.settings.clip_range
        terms, is_clipped = policy_gradient.clipped_policy_loss(ratios, advantages, low, high or low)
        metrics.add("ratio", ratios)
        metrics.add("clipped", is_clipped)
        return terms

    def evaluate(self, examples: Sequence[Example], metrics: Metrics) -> None:
        """Sample one completion of each prompt. Its loss is -reward + kl_coef × KL."""
        rollout = self.roll_out(EVALUATION_STEP, examples, 1, metrics)
        metrics.rollouts += zip(rollout.examples, rollout.rewards.tolist(), strict=True)
        if self.tools:
            metrics.answers += rollout.shown
        for indices in self.policy.split_micro_batches(rollout.examples):
            metrics.add("loss", -rollout.rewards[indices])
            losses = torch.from_numpy(-rollout.rewards[indices]).to(self.engine.device)
            if self.reference:
                batch = self.policy.collate(rollout.examples, indices)
                log_probs = self.policy.predict(batch, self.settings.temperature).log_probs
                log_ratios = self.measure_kl(batch, log_probs, self.reference_log_probs(batch), metrics)
                # The completions have been counted above, so this only adds to their sum.
                metrics.add("loss", self.settings.kl_coef * log_ratios.double(), count=0)
                losses += self.settings.kl_coef * batch.sequence_sums(log_ratios)
            metrics.add_rows(indices, losses, [1] * len(indices))
