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


def group_advantages(rewards: np.ndarray, scale: str = "group") -> np.ndarray:
    """Return each completion's advantage within its group. `rewards` has one row for each prompt.

        A = (reward - mean(group)) / (std(group) + GROUP_EPSILON)

    (Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300.) With `scale` "batch" the standard deviation is that
    of all the rewards, and with "none" there is no division.
    """
    # Subtracting the first reward changes no advantage, but makes that of equal rewards exactly zero.
    shifted = rewards.astype(np.float64) - rewards[:, :1]
    centred = shifted - shifted.mean(1, keepdims=True)
    if scale == "none":
        return centred
    if scale == "batch":
        return centred / (rewards.std(ddof=1, dtype=np.float64) + GROUP_EPSILON)
    return centred / (shifted.std(1, ddof=1, keepdims=True) + GROUP_EPSILON)
