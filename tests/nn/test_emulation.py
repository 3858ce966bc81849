import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from workbench.ds.plan import Plan
from workbench.nn import emulation
from workbench.nn.emulation import sums_in_fp32


def test_emulated_fp16_products_round_and_overflow_as_fp16():
    a = torch.tensor([[300.0, 300.0], [1.0, 2**-12]], dtype=torch.float16)
    with sums_in_fp32(Plan("cpu", "fp16", True, 1, 2, 1, 1, None)):
        product = a @ a.T
    assert product.dtype == torch.float16
    assert product.tolist() == [[torch.inf, 300.0], [300.0, 1.0]]


@pytest.mark.parametrize("emulated", [True, False])
def test_a_frequent_tokens_embedding_gradient_is_not_summed_in_bf16(emulated):
    embedding = torch.nn.Embedding(2, 4, dtype=torch.bfloat16)
    with sums_in_fp32(Plan("cpu", "bf16", emulated, 1, 2, 1, 1, None)):
        embedding(torch.zeros(768, dtype=torch.long)).sum().backward()
    assert embedding.weight.grad[0].tolist() == [768] * 4


def test_the_embedding_gradient_is_that_of_fp32_rounded_once_and_leaves_out_padding():
    torch.manual_seed(0)
    ids, upstream = torch.randint(0, 6, (3, 40)) * 2, torch.randn(3, 40, 4).bfloat16()
    half, full = (torch.nn.Embedding(13, 4, 2, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    with sums_in_fp32(Plan("cpu", "bf16", False, 1, 2, 1, 1, None)):
        half(ids).backward(upstream)
    full(ids).backward(upstream.float())
    assert torch.equal(half.weight.grad, full.weight.grad.bfloat16())


@pytest.mark.parametrize(("rows", "inner", "columns"), [(99, 3, 5), (3, 99, 5), (3, 5, 99)])
def test_a_large_product_is_taken_in_blocks_and_rounded_once(rows, inner, columns, monkeypatch):
    monkeypatch.setattr(emulation, "MAX_BLOCK", 200)
    torch.manual_seed(0)
    left, right = (torch.randint(-99, 99, shape).bfloat16() for shape in ((rows, inner), (inner, columns)))
    with sums_in_fp32(Plan("cpu", "bf16", True, 1, 2, 1, 1, None)):
        product = left @ right
    assert torch.equal(product, (left.double() @ right.double()).bfloat16())


def test_native_bf16_leaves_other_operators_alone_and_torchs_kernel_comes_back():
    def frequent_gradient(dtype):
        embedding = torch.nn.Embedding(2, 4, dtype=dtype)
        embedding(torch.zeros(769, dtype=torch.long)).sum().backward()
        return embedding.weight.grad[0, 0].item()

    plan = Plan("cpu", "bf16", False, 1, 2, 1, 1, None)
    with sums_in_fp32(plan):
        assert not is_in_torch_dispatch_mode()
        with sums_in_fp32(plan):
            assert frequent_gradient(torch.float32) == 769
        assert frequent_gradient(torch.bfloat16) == 768
    assert frequent_gradient(torch.bfloat16) == 256
