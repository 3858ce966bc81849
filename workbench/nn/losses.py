"""The losses of the objectives that need no rewards.

Training, `wb doctor` and `wb eval` all use these classes, and find the right one through the table in
`workbench.objectives`. The objectives with rewards have their formulas in worker/objectives/.

A loss is always a sum over one micro-batch. The caller divides by the number of terms in the whole step,
because a mean of micro-batch means would depend on how the step was split.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from workbench.config.schema import Settings
from workbench.data.dataset import IGNORED, Example
from workbench.nn.batches import MicroBatch, count_labels
from workbench.nn.distillation import kl_divergence
from workbench.nn.forward import Predictions

_EMPTY = torch.empty(0)

LogRatios = Callable[[Sequence[Example]], torch.Tensor]
"""Gives log p(y | x) - log p_reference(y | x) of each sequence, cut to the block size, with no gradient."""


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """What the models gave for some sequences. A field that does not apply to the objective is empty.

    The sequences of preference pairs alternate: chosen, rejected, chosen, rejected.
    """

    label_counts: Sequence[int] = ()
    """For each sequence, how many tokens are in the loss mask."""
    token_log_probs: torch.Tensor = _EMPTY
    """The policy's log-probability of each of those tokens, in fp32."""
    log_probs: torch.Tensor = _EMPTY
    """Their sum for each sequence, in float64: log p(completion | prompt)."""
    reference_log_probs: torch.Tensor = _EMPTY
    """The same sum under the reference model, if the objective has one."""
    scores: torch.Tensor = _EMPTY
    """One score for each sequence, if the policy has a `score` head."""
    comparisons: torch.Tensor = _EMPTY
    """With a teacher, in place of the log-probabilities: each sequence's float64 sum of `Loss.compare`."""
    is_good: Sequence[bool | None] = ()
    """For each example of feedback, whether its completion is labelled good."""
    router_loss: torch.Tensor | None = None
    """A mixture of experts' load-balancing loss, in training only."""

    @classmethod
    def of_predictions(cls, batch: MicroBatch, predictions: Predictions, is_training: bool) -> "Outputs":
        """Gather a language model's outputs for a micro-batch."""
        return cls(
            label_counts=batch.label_counts,
            token_log_probs=predictions.log_probs,
            log_probs=batch.sequence_sums(predictions.log_probs),
            router_loss=predictions.router_loss if is_training else None,
        )


class MetricTerms(NamedTuple):
    """One micro-batch's contribution to a metric that is reported as a mean."""

    values: torch.Tensor
    term_count: int | None = None
    """How many terms `values` stands for, if they are already summed."""


@dataclass(frozen=True)
class LossSum:
    """The loss of one micro-batch."""

    total: torch.Tensor
    """The fp32 sum of all terms, to be backpropagated."""
    per_example: torch.Tensor
    """The sum of each example's terms, for the run's record of rows."""
    term_counts: Sequence[int]
    """How many terms each example has."""
    metrics: dict[str, MetricTerms] = field(default_factory=dict)


class Loss(ABC):
    """Computes an objective's loss from its models' outputs."""

    token_weight: float | None = None
    """The derivative of the loss sum by each token's log-probability or comparison, if it is a constant."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def count_terms(self, examples: Sequence[Example]) -> int:
        """Count the terms that these examples add to the loss. The step's loss is the mean of its terms."""
        if self.settings.spec.loss_unit == "token":
            return count_labels(examples)
        return len(examples)

    def begin_step(self, examples: Sequence[Example], log_ratios: LogRatios) -> dict[str, float]:
        """Work out what the terms depend on besides their own micro-batch, and return it as metrics.

        It is called on every rank, with the examples of all ranks. The doctor does not call it.
        """
        return {}

    def compare(self, logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
        """Turn a chunk of both models' logits into a value for each row. An objective with a teacher does."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, outputs: Outputs) -> LossSum:
        """Sum the loss over one micro-batch, which may hold no example."""


def loss_for(settings: Settings) -> Loss:
    """Make the loss of the objective that `settings` names."""
    return resolve_name(settings.spec.loss)(settings)


class NextTokenLoss(Loss):
    """Cross-entropy, with one term for each token t in the loss mask:

        loss_t = -log p(x_t | x_<t)

    Pretraining and supervised fine-tuning differ only in that mask (Radford et al. 2018, "Improving Language
    Understanding by Generative Pre-Training"). A mixture of experts adds its load-balancing loss to every
    term (Fedus et al. 2021, "Switch Transformers", arXiv:2101.03961).
    """

    token_weight = -1.0

    def __call__(self, outputs: Outputs) -> LossSum:
        total = -outputs.token_log_probs.sum()
        metrics = {}
        if outputs.router_loss is not None:
            tokens = len(outputs.token_log_probs)
            total = total + outputs.router_loss * tokens
            metrics["router_loss"] = MetricTerms(outputs.router_loss * tokens, tokens)
        return LossSum(total, -outputs.log_probs, outputs.label_counts, metrics)


class DistillationLoss(Loss):
    """The generalized Jensen-Shannon divergence between the student's next-token distribution s and the
    teacher's t, with one term for each token in the loss mask:

        m = β t + (1 - β) s
        loss = β KL(t || m) + (1 - β) KL(s || m)

    That vanishes at either end, where the loss is instead KL(t || s) for β = 0, and KL(s || t) for β = 1.
    (Agarwal et al. 2024, "On-Policy Distillation of Language Models", arXiv:2306.13649.)
    """

    token_weight = 1.0

    def compare(self, logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
        own = self.settings.distill
        beta = float(own.on_policy) if own.beta is None else own.beta
        student, teacher = (
            (each.float() / own.temperature).log_softmax(-1) for each in (logits, teacher_logits)
        )
        if beta == 0:
            return kl_divergence(teacher, student)
        if beta == 1:
            return kl_divergence(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)

    def __call__(self, outputs: Outputs) -> LossSum:
        return LossSum(outputs.comparisons.sum().float(), outputs.comparisons, outputs.label_counts)


def margins_of(rewards: torch.Tensor) -> torch.Tensor:
    """Compute reward(chosen) - reward(rejected) for each pair, from rewards that alternate between them."""
    return rewards[0::2] - rewards[1::2]


class RewardLoss(Loss):
    """A loss that gives each sequence a reward, by which `wb eval` reads which completion a model prefers."""

    judged_by: str
    """The name that `wb eval` gives to this kind of reward."""

    @abstractmethod
    def rewards(self, outputs: Outputs) -> torch.Tensor:
        """Compute one reward for each sequence. `wb eval` passes no `token_log_probs`."""


class PreferenceLoss(RewardLoss):
    """The Bradley-Terry loss, with one term for each pair. A subclass says what a sequence's reward is.

        margin = reward(chosen) - reward(rejected)
        loss = -(1 - ε) log σ(margin) - ε log σ(-margin)

    ε is the label smoothing: the share of pairs that are taken to be labelled the wrong way round.
    (Bradley and Terry 1952, "Rank Analysis of Incomplete Block Designs".)
    """

    @property
    def label_smoothing(self) -> float:
        """ε in the formula."""
        return 0.0

    def __call__(self, outputs: Outputs) -> LossSum:
        margins = margins_of(self.rewards(outputs))
        smoothing = self.label_smoothing
        terms = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        metrics = {"accuracy": MetricTerms(margins > 0), "margin": MetricTerms(margins)}
        return LossSum(terms.sum().float(), terms, [1] * len(terms), metrics)


class RewardModelLoss(PreferenceLoss):
    """Trains a reward model. A sequence's reward is the model's score at its last token.

    (Ouyang et al. 2022, "Training language models to follow instructions with human feedback",
    arXiv:2203.02155.)
    """

    judged_by = "score"

    def rewards(self, outputs: Outputs) -> torch.Tensor:
        return outputs.scores


class DpoLoss(PreferenceLoss):
    """Direct preference optimization. A completion y of a prompt x has the implicit reward

        reward = β (log p(y | x) - log p_reference(y | x))

    (Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290.)
    """

    judged_by = "implicit_reward"

    @property
    def label_smoothing(self) -> float:
        return self.settings.dpo.label_smoothing

    def rewards(self, outputs: Outputs) -> torch.Tensor:
        return self.settings.dpo.beta * (outputs.log_probs - outputs.reference_log_probs)


class KtoLoss(RewardLoss):
    """Kahneman-Tversky optimization, with one term for each completion y, which is labelled good or bad:

        reward = β (log p(y | x) - log p_reference(y | x))
        loss = λ_good σ(β z - reward) if y is good, and λ_bad σ(reward - β z) if it is bad

    z estimates KL(p || p_reference), and has no gradient. It is the mean log-ratio of the step's completions,
    each put after the next example's prompt, or 0 if that mean is negative.
    (Ethayarajh et al. 2024, "KTO: Model Alignment as Prospect Theoretic Optimization", arXiv:2402.01306.)
    """

    judged_by = "implicit_reward"
    kl = 0.0
    """z in the formula. It is 0 while the policy is its own reference."""

    def rewards(self, outputs: Outputs) -> torch.Tensor:
        return self.settings.kto.beta * (outputs.log_probs - outputs.reference_log_probs)

    def begin_step(self, examples: Sequence[Example], log_ratios: LogRatios) -> dict[str, float]:
        self.kl = 0.0
        examples = [each for each in examples if count_labels([each])]  # a rerun may mask some
        if len(examples) > 1:  # a run's last step may have one example, and so no other prompt
            mismatched = [self._mismatch(each, examples[index - 1]) for index, each in enumerate(examples)]
            self.kl = float(log_ratios(mismatched).mean().clamp(min=0))
        return {"kl": self.kl}

    @staticmethod
    def _mismatch(of_prompt: Example, of_completion: Example) -> Example:
        """Join one example's prompt and another's completion."""
        end, start = (np.argmax(each.labels != IGNORED) for each in (of_prompt, of_completion))
        ids = np.concatenate([of_prompt.input_ids[:end], of_completion.input_ids[start:]])
        labels = np.concatenate([of_prompt.labels[:end], of_completion.labels[start:]])
        return Example(ids, labels, of_prompt.file, of_prompt.line)

    def __call__(self, outputs: Outputs) -> LossSum:
        own = self.settings.kto
        rewards = self.rewards(outputs)
        is_good = torch.tensor(outputs.is_good, dtype=torch.bool).to(rewards.device, non_blocking=True)
        gains = rewards - own.beta * self.kl
        terms = torch.where(
            is_good,
            own.desirable_weight * torch.sigmoid(-gains),
            own.undesirable_weight * torch.sigmoid(gains),
        )
        metrics = {
            "good_reward": MetricTerms(rewards * is_good, outputs.is_good.count(True)),
            "bad_reward": MetricTerms(rewards * ~is_good, outputs.is_good.count(False)),
        }
        return LossSum(terms.sum().float(), terms, [1] * len(terms), metrics)
