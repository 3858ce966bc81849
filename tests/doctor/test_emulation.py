"""Attention that is taken in fp32 gives float64's result, rounded once."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from workbench.nn.emulation import sums_in_fp32


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_attention_and_its_gradients(name, dtype, masked):
    torch.manual_seed(0)
    states = torch.randn(3, 2, 2, 40, 8).to(dtype)
    options = {"attn_mask": torch.rand(40, 40) < 0.7} if masked else {"is_causal": True}

    def attend(kind):
        inputs = states.to(kind, copy=True).requires_grad_()
        output = scaled_dot_product_attention(*inputs, **options)
        output.sum().backward()
        return output.detach(), inputs.grad

    with sums_in_fp32(SimpleNamespace(device="cpu", dtype=name, emulated=True)):
        output, gradient = attend(dtype)
    exact_output, exact_gradient = attend(torch.float64)
    assert (output.dtype, gradient.dtype) == (dtype, dtype)
    assert (output == exact_output.to(dtype)).float().mean() > 0.99
    assert (gradient - exact_gradient).norm() < torch.finfo(dtype).eps / 2 * exact_gradient.norm()
