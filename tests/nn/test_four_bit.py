import pytest
import torch
from bitsandbytes import matmul_4bit
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from workbench.nn.four_bit import mend_cpu_unpacking


@pytest.mark.parametrize("shape", [(64, 32), (64, 96), (32, 64), (6, 20), (5, 14)])
def test_a_matrix_of_any_width_is_unpacked_to_what_its_codes_stand_for(shape):
    mend_cpu_unpacking()
    torch.manual_seed(0)
    weight = torch.randn(shape)
    packed, state = quantize_4bit(weight, blocksize=64, quant_type="nf4")
    codes = torch.cat([packed // 16, packed % 16], 1).long().flatten()
    expected = (state.code[codes] * state.absmax.repeat_interleave(64)[: len(codes)])[: weight.numel()].view(
        shape
    )
    torch.testing.assert_close(dequantize_4bit(packed, state), expected)

    inputs = torch.randn(3, shape[1], requires_grad=True)
    outputs = matmul_4bit(inputs, packed, quant_state=state)
    torch.testing.assert_close(outputs, inputs @ expected.T)
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), inputs)[0], expected.sum(0).expand(3, -1))
