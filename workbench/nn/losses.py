"""The objectives' formulas. Each gives one term for each pair or token, and takes no mean."""

import numpy as np
import torch
from torch.nn.functional import logsigmoid

GROUP_EPSILON = 1e-4


def preference(margins: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    """Bradley-Terry: the loss of a reward model, and of DPO on its implicit rewards."""
    return -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)


def clipped_policy(
    ratios: torch.Tensor, advantages: torch.Tensor, clip_range: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and where the clip took its gradient away."""
    free, held = -advantages * ratios, -advantages * ratios.clamp(1 - clip_range, 1 + clip_range)
    return torch.maximum(free, held), held > free


def clipped_value(
    values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float
) -> torch.Tensor:
    held = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns).square(), (held - returns).square()) / 2


def kl_penalty(log_probs: torch.Tensor, old: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """An estimate of KL(policy, reference) that is never negative. The ratio makes its gradient right too."""
    gap = reference - log_probs
    return (gap.expm1() - gap) * (log_probs - old).exp()


def advantage_estimates(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """GAE for one answer, after whose last token nothing more is earned."""
    advantages = rewards + gamma * np.append(values[1:], 0.0) - values
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * lam * advantages[token + 1]
    return advantages


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """A row for each prompt. Measured from the first reward, equal rewards give exactly zero."""
    offsets = rewards.astype(np.float64) - rewards[:, :1]
    spread = offsets.std(1, ddof=1, keepdims=True)
    return (offsets - offsets.mean(1, keepdims=True)) / (spread + GROUP_EPSILON)
