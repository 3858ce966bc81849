"""A family of each kind of layer, packed and with a chunked head, against transformers' own."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families.build import VOCABULARY, small_model
from tests.families.trial import CPU, assert_equal_to_transformers, examples, gradient
from workbench.nn import attention, forward
from workbench.nn.batches import collate

CHUNK = 20


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(forward.CHUNK_LOGITS, "cpu", CHUNK * VOCABULARY)
    monkeypatch.setattr(attention, "MIN_QUERIES", 16)


def packed_and_plain(family, **settings):
    model, plain = small_model(family, **settings), small_model(family, **settings)
    model.set_attn_implementation(attention.PACKED)
    return model, plain


@pytest.mark.parametrize(
    "family", ["gemma2", "gemma4", "gpt_oss", "llama4", "qwen3_5", "deepseek_v3", "nemotron_h", "granite"]
)
def test_packed_loss_and_gradient_equal_transformers_own(family):
    assert_equal_to_transformers(*packed_and_plain(family), packed=True)


@pytest.mark.parametrize("family", ["gemma2", "lfm2", "llama4"])
def test_gradient_checkpointing_keeps_the_sequences_apart_when_it_runs_a_layer_again(family):
    model, plain = packed_and_plain(family)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_equal_to_transformers(model, plain, packed=True)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss"])
def test_inputs_that_are_not_packed_keep_their_caps_windows_and_sinks(family):
    model, plain = packed_and_plain(family)
    assert_equal_to_transformers(model, plain, packed=False)
    prompt = torch.tensor(next(examples()).input_ids)[None]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (own.generate(prompt, **options).logits for own in (model, plain))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_the_router_loss_is_that_of_the_padded_micro_batch(family):
    model, plain = packed_and_plain(family, output_router_logits=True, router_aux_loss_coef=0.5)
    expected = 0.5 * plain(**collate(list(examples()), CPU).inputs).aux_loss
    actual = forward.predict(model, collate(list(examples()), CPU, packed=True)).router_loss
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    assert (gradient(model) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


class NotingLogits(TorchDispatchMode):
    """Notes the most rows of any tensor that has a column for each token of the vocabulary."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_weight = torch.is_tensor(result) and 64 in result.shape
        if torch.is_tensor(result) and result.shape[-1:] == (VOCABULARY,) and not is_weight:
            self.most = max(self.most, np.prod(result.shape[:-1]))
        return result


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", ["gemma2", "falcon_h1"])
def test_capped_or_scaled_logits_exist_only_a_chunk_at_a_time(family, packed):
    model, _ = packed_and_plain(family)
    with NotingLogits() as logits:
        forward.predict(model, collate(list(examples()), CPU, packed)).log_probs.sum().backward()
    assert logits.most == CHUNK


def test_dropout_in_an_adapter_on_the_head_is_the_same_when_a_chunk_is_computed_again(monkeypatch):
    config = LoraConfig(target_modules=["lm_head"], lora_dropout=0.5, init_lora_weights=False)
    batch, gradients = collate(list(examples()), CPU, packed=True), []
    for _ in range(2):
        model = get_peft_model(packed_and_plain("llama")[0], config).train().get_base_model()
        forward.predict(model, batch).log_probs.sum().backward()
        gradients.append(gradient(model))
        monkeypatch.setattr(forward, "checkpoint", lambda compute, *chunk, **_: compute(*chunk))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("family", "why"), [("deepseek_v32", "`indices`"), ("mamba", "is not told")])
def test_what_cannot_be_packed_raises(family, why):
    model, _ = packed_and_plain(family)
    with pytest.raises(NotImplementedError, match=why):
        forward.predict(model, collate(list(examples()), CPU, packed=True))
