"""A CPU's attention for a row with borrowed prefixes, which copies no keys per sequence and repeats no pass.

A softmax can be taken in parts. Each sequence attends causally to its own tokens, and all the borrowers of a
prefix attend to it together, with no mask. With each part's output o and log-sum-exp s of the scores,

    s = log(exp s_own + exp s_prefix)        o = exp(s_own - s) o_own + exp(s_prefix - s) o_prefix

Given the merged o and s, the kernel's backward pass gives each part's share of the true gradients.
(Juravsky et al. 2024, "Hydragen", arXiv:2402.05099.)
"""

from typing import Any

import torch

# SDPA's own kernels. The public function does not return s.
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _by_sequence(lengths: list[int], *tensors: torch.Tensor) -> Any:
    return zip(*(tensor.split(lengths, 2) for tensor in tensors), strict=True)


def _joined(parts: Any) -> torch.Tensor:
    """Join [1, heads, tokens, ...] tensors, laid out by token as the kernels and the model have them."""
    return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)


class TwoPartAttention(torch.autograd.Function):
    """The states and the result are [1, heads, tokens, size].

    `prefixes` has the span of the row that each prefix's borrowers take, and the prefix's own positions.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        lengths: list[int],
        prefixes: list[tuple[slice, torch.Tensor]],
        scale: float | None,
    ) -> torch.Tensor:
        own = [
            _forward(*states, 0.0, True, scale=scale) for states in _by_sequence(lengths, query, key, value)
        ]
        output, log_sums = map(_joined, zip(*own, strict=True))
        for span, positions in prefixes:
            prefix = key.index_select(2, positions), value.index_select(2, positions)
            of_prefix, prefix_sums = _forward(query[:, :, span], *prefix, scale=scale)
            log_sums[:, :, span] = torch.logaddexp(log_sums[:, :, span], prefix_sums)
            weight = (prefix_sums - log_sums[:, :, span]).exp()[..., None]
            output[:, :, span] = torch.lerp(output[:, :, span].to(weight), of_prefix.to(weight), weight)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.layout = lengths, prefixes, scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        query, key, value, output, log_sums = saved = ctx.saved_tensors
        lengths, prefixes, scale = ctx.layout
        own = [_backward(*part, 0.0, True, scale=scale) for part in _by_sequence(lengths, upstream, *saved)]
        # In 16 bits the log-sum-exps are fp32, and so then are the sums of the gradients.
        of_query, of_key, of_value = (_joined(parts).to(log_sums) for parts in zip(*own, strict=True))
        for span, positions in prefixes:
            states = query[:, :, span], key.index_select(2, positions), value.index_select(2, positions)
            results = output[:, :, span], log_sums[:, :, span]
            more = _backward(upstream[:, :, span], *states, *results, 0.0, False, scale=scale)
            of_query[:, :, span] += more[0]
            of_key.index_add_(2, positions, more[1].to(of_key))
            of_value.index_add_(2, positions, more[2].to(of_value))
        return of_query.to(query), of_key.to(key), of_value.to(value), None, None, None
