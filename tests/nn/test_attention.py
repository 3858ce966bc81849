"""Padding changes nothing and is never NaN: dtype × attention implementation × padding side."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from workbench.data.dataset import Example
from workbench.dtypes import DTYPES
from workbench.nn.batches import collate
from workbench.nn.forward import predict

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "gpt2": GPT2Config(**SIZES, **TOKENS),
    "llama": LlamaConfig(**SIZES, **TOKENS, intermediate_size=64),
}


def examples():
    rng = np.random.default_rng(0)
    for length in (2, 7, 24):
        ids = np.append(rng.integers(0, 64, length - 1), 0)  # ends on the id that also pads
        yield Example(ids, np.concatenate([[-100], ids[1:]]), "rows", length)


def loss_sum(model, batch):
    return -predict(model, batch).log_probs.sum()


def padded_on_the_left(batch):
    mask = batch.inputs["attention_mask"]
    shifts = (~mask).sum(1)
    inputs = {
        name: torch.stack([row.roll(int(shift)) for row, shift in zip(rows, shifts, strict=True)])
        for name, rows in batch.inputs.items()
    }
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return replace(
        batch,
        inputs=inputs,
        loss_positions=batch.loss_positions + shifts[batch.loss_positions // mask.shape[1]],
    )


def gradient(model):
    return torch.cat([parameter.grad.double().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
@pytest.mark.parametrize("family", CONFIGS)
def test_a_padded_batch_equals_its_rows_alone_in_fp32(family, dtype, attention, side):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(
        copy.deepcopy(CONFIGS[family]), attn_implementation="eager"
    ).eval()
    model = AutoModelForCausalLM.from_config(
        copy.deepcopy(CONFIGS[family]), attn_implementation=attention, dtype=getattr(torch, dtype.torch_name)
    ).eval()
    model.load_state_dict(plain.state_dict())
    rows = [torch.tensor(example.input_ids)[None] for example in examples()]
    expected = sum(plain(row, labels=row).loss * (row.numel() - 1) for row in rows)
    expected.backward()

    batch = collate(list(examples()), torch.device("cpu"))
    assert batch.inputs["attention_mask"].dtype == torch.bool
    assert batch.inputs["attention_mask"].sum(1).tolist() == [2, 7, 24]
    loss = loss_sum(model, batch if side == "right" else padded_on_the_left(batch))
    loss.backward()

    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=max(dtype.epsilon / 4, 1e-6))
    assert (gradient(model) - gradient(plain)).norm() < max(2 * dtype.epsilon, 1e-5) * gradient(plain).norm()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
def test_very_negative_scores_beside_the_mask_stay_finite(dtype, attention):
    # In fp16 a score below -16 plus the mask's -65504 is -inf, and a row of nothing else is NaN.
    model = AutoModelForCausalLM.from_config(
        copy.deepcopy(CONFIGS["gpt2"]), attn_implementation=attention, dtype=getattr(torch, dtype.torch_name)
    )
    with torch.no_grad():
        query_bias, key_bias, _ = model.transformer.h[0].attn.c_attn.bias.chunk(3)
        query_bias += 5
        key_bias -= 5
    for group in (list(examples()), []):
        loss = loss_sum(model, collate(group, torch.device("cpu")))
        loss.backward()
        assert loss.isfinite()
        assert gradient(model).isfinite().all()
