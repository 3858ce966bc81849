"""The CPU's quicker bf16 kernels, against float64."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import grouped_mm, scaled_dot_product_attention

from workbench.nn.cpu_bf16 import quick_kernels


def results(function, inputs, context=nullcontext):
    """The output, and the inputs' gradients under a fixed random one of the output."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    with context():
        output = function(*inputs)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def assert_close(actual, expected):
    for one, exact in zip(actual, expected, strict=True):
        assert one.dtype == torch.bfloat16
        assert (one.double() - exact).norm() <= 2**-7 * exact.norm() + 1e-4


@pytest.mark.parametrize(
    ("queries", "keys", "masking"),
    [(2, 2, "causal"), (96, 96, "causal"), (193, 193, "causal"), (20, 130, "none"), (20, 130, "mask")],
)
def test_attention_has_the_gradients_of_float64(queries, keys, masking):
    torch.manual_seed(keys)
    sizes = [(queries, 4), (keys, 2), (keys, 2)]
    states = [torch.randn(2, *size, 32).bfloat16().transpose(1, 2) for size in sizes]
    mask = torch.rand(queries, keys) < 0.7 if masking == "mask" else None

    def attend(*states):
        return scaled_dot_product_attention(*states, mask, 0, masking == "causal", scale=0.1, enable_gqa=True)

    quick = results(attend, states, quick_kernels)
    assert_close(quick, results(attend, [each.double() for each in states]))
    assert keys == 2 or not quick[1].equal(results(attend, states)[1])


@pytest.mark.parametrize("counts", [[0, 17, 3, 0, 32, 45], [50, 0, 0, 0, 0, 0]])
def test_each_expert_multiplies_its_own_tokens_and_an_idle_one_has_no_gradient(counts):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(counts), 16).bfloat16(), torch.randn(6, 24, 16).bfloat16()]
    ends = torch.tensor(counts).cumsum(0).int()

    def one_by_one(rows, weights):
        return torch.cat([part @ weight.T for part, weight in zip(rows.split(counts), weights, strict=True)])

    quick = results(lambda rows, weights: grouped_mm(rows, weights.mT, offs=ends), inputs, quick_kernels)
    assert_close(quick, results(one_by_one, [each.double() for each in inputs]))
    assert not quick[2][3].any()
