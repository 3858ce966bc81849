"""Shared prefixes through the GPU's own attention kernels, against each sequence alone in float64."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, MistralConfig

from tests.gpu.support import DEVICE, HAS_GPU, ON_GPU
from tests.nn.test_forward import VOCABULARY, gradient
from tests.nn.test_prefixes import each_alone, groups, weighted_sum
from tests.nn.test_self_check import packed
from workbench.nn import forward
from workbench.nn.batches import collate
from workbench.worker.determinism import deterministic_kernels

pytestmark = ON_GPU


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharing_is_as_exact_as_not_sharing_and_repeats_its_bits(dtype, window):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(vocab_size=VOCABULARY, num_hidden_layers=2, sliding_window=window, **sizes)
    plain = AutoModelForCausalLM.from_config(config)
    examples = groups([700, 40], [1, 300, 17, 130], opening=35) if HAS_GPU else groups([60], [1, 9, 4])
    _, expected = each_alone(plain, examples)
    model = packed(copy.deepcopy(plain), dtype).to(DEVICE)

    def gradient_of(shared):
        model.zero_grad()
        batch = collate(examples, torch.device(DEVICE), True, shared)
        weighted_sum(forward.predict(model, batch).log_probs).backward()
        return gradient(model).cpu().double()

    with deterministic_kernels(True):
        shared, again, unshared = map(gradient_of, (True, True, False))
    assert shared.equal(again)
    assert (shared - expected).norm() < 2 * (unshared - expected).norm()
