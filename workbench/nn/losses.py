"""The losses of the objectives that learn from the data as it is, without sampling.

Training, `wb doctor` and `wb eval` all use these classes, and find the right one through the table in
`workbench.objectives`. The objectives that sample have their formulas in worker/objectives/.

A loss is always a sum over one micro-batch. The caller divides by the number of terms in the whole step,
because a mean of micro-batch means would depend on how the step was split.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid

from workbench.config.schema import Settings
from workbench.data.dataset import Example
from workbench.nn.batches import MicroBatch, count_labels
from workbench.nn.forward import Predictions

_EMPTY = torch.empty(0)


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

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def count_terms(self, examples: Sequence[Example]) -> int:
        """Count the terms that these examples add to the loss. The step's loss is the mean of its terms."""
        if self.settings.spec.loss_unit == "pair":
            return len(examples)
        return count_labels(examples)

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

    def __call__(self, outputs: Outputs) -> LossSum:
        total = -outputs.token_log_probs.sum()
        metrics = {}
        if outputs.router_loss is not None:
            tokens = len(outputs.token_log_probs)
            total = total + outputs.router_loss * tokens
            metrics["router_loss"] = MetricTerms(outputs.router_loss * tokens, tokens)
        return LossSum(total, -outputs.log_probs, outputs.label_counts, metrics)


def margins_of(rewards: torch.Tensor) -> torch.Tensor:
    """Compute reward(chosen) - reward(rejected) for each pair, from rewards that alternate between them."""
    return rewards[0::2] - rewards[1::2]


class PreferenceLoss(Loss):
    """The Bradley-Terry loss, with one term for each pair. A subclass says what a sequence's reward is.

        margin = reward(chosen) - reward(rejected)
        loss = -(1 - ε) log σ(margin) - ε log σ(-margin)

    ε is the label smoothing: the share of pairs that are taken to be labelled the wrong way round.
    (Bradley and Terry 1952, "Rank Analysis of Incomplete Block Designs".)
    """

    judged_by: str
    """The name that `wb eval` gives to this kind of reward."""

    @property
    def label_smoothing(self) -> float:
        """ε in the formula."""
        return 0.0

    @abstractmethod
    def rewards(self, outputs: Outputs) -> torch.Tensor:
        """Compute one reward for each sequence. `wb eval` passes no `token_log_probs`."""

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
