"""The formulas of PPO and GRPO. Each function gives one value for each token or completion, and no mean."""

import numpy as np
import torch

GROUP_EPSILON = 1e-4
"""Added to a group's standard deviation, so that equal rewards do not divide by zero."""


def clipped_policy_loss(
    ratios: torch.Tensor, advantages: torch.Tensor, clip_low: float, clip_high: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the clipped surrogate loss of each token, and whether the clip took its gradient away.

        ratio = p(token) / p_old(token)
        loss = max(-A ratio, -A clamp(ratio, 1 - ε_low, 1 + ε_high))

    A is the advantage, and p_old the policy that sampled the token.
    (Schulman et al. 2017, "Proximal Policy Optimization Algorithms", arXiv:1707.06347.)
    """
    unclipped = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def clipped_value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, clip_range: float
) -> torch.Tensor:
    """Return the critic's loss at each token, for the value V and the return R.

        loss = max((V - R)², (clamp(V, V_old - ε, V_old + ε) - R)²) / 2

    (Engstrom et al. 2020, "Implementation Matters in Deep Policy Gradients", arXiv:2005.12729.)
    """
    clipped = values.clamp(old_values - clip_range, old_values + clip_range)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def kl_penalty(
    log_probs: torch.Tensor, old_log_probs: torch.Tensor, reference_log_probs: torch.Tensor
) -> torch.Tensor:
    """Return an estimate of KL(policy || reference) at each token, which is never negative.

        d = log p_reference - log p
        penalty = (exp(d) - d - 1) p / p_old

    The first factor is the estimator of Shao et al. 2024 ("DeepSeekMath", arXiv:2402.03300). The importance
    ratio p / p_old makes the gradient unbiased as well as the value.
    """
    log_ratio = reference_log_probs - log_probs
    return (log_ratio.expm1() - log_ratio) * (log_probs - old_log_probs).exp()


def advantage_estimates(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Return the generalized advantage estimate (GAE) at each token t of one completion.

        δ_t = reward_t + γ V_(t+1) - V_t, with V = 0 after the last token
        A_t = δ_t + γ λ A_(t+1)

    (Schulman et al. 2015, "High-Dimensional Continuous Control Using Generalized Advantage Estimation",
    arXiv:1506.02438.)
    """
    advantages = rewards + gamma * np.append(values[1:], 0.0) - values
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * lam * advantages[token + 1]
    return advantages


def group_advantages(
    rewards: np.ndarray, scale: str = "group", is_rewarded: np.ndarray | None = None
) -> np.ndarray:
    """Return each completion's advantage within its group. `rewards` has one row for each prompt.

        A = (reward - mean(group)) / (std(group) + GROUP_EPSILON)

    (Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300.) With `scale` "batch" the standard deviation is that
    of all the rewards, and with "none" there is no division. A completion that is not `is_rewarded` counts
    in neither the mean nor the deviation, and has no advantage.
    """
    if is_rewarded is None:
        is_rewarded = np.ones(rewards.shape, bool)
    counts = is_rewarded.sum(1, keepdims=True)
    # Subtracting the first reward changes no advantage, but makes that of equal rewards exactly zero.
    first = np.take_along_axis(rewards, is_rewarded.argmax(1, keepdims=True), 1)
    shifted = np.where(is_rewarded, rewards.astype(np.float64) - first, 0)
    centred = np.where(is_rewarded, shifted - shifted.sum(1, keepdims=True) / counts.clip(min=1), 0)
    if scale == "none" or counts.sum() < 2:
        return centred
    if scale == "batch":
        return centred / (rewards[is_rewarded].std(ddof=1, dtype=np.float64) + GROUP_EPSILON)
    variances = np.square(centred).sum(1, keepdims=True) / (counts - 1).clip(min=1)
    return centred / (np.sqrt(variances) + GROUP_EPSILON)
