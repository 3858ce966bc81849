"""Under `train.deterministic`, attention's backward pass repeats its bits over many blocks of keys."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.gpu.support import DEVICE, HAS_GPU, ON_GPU
from workbench.data.dataset import Example
from workbench.nn import forward
from workbench.nn.attention import PACKED
from workbench.nn.batches import collate
from workbench.worker.determinism import deterministic_kernels

pytestmark = ON_GPU

LENGTHS = (3000, 1700) if HAS_GPU else (30, 17)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_same_micro_batch_gives_the_same_gradients(dtype, packed):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=PACKED).to(DEVICE, dtype)
    rows = [torch.randint(64, (length,)).numpy() for length in LENGTHS]
    batch = collate([Example(ids, ids, "random", 1) for ids in rows], torch.device(DEVICE), packed)

    def gradients():
        loss = -forward.predict(model, batch).log_probs.mean()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    with deterministic_kernels(True):
        first = gradients()
        assert first.any()
        assert all(gradients().equal(first) for _ in range(5))
