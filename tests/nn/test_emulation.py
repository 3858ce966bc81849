import pytest
import torch

from workbench.ds.plan import Plan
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
