"""The influence of a sequence on a response, against its formula with real weight gradients in float64."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from workbench.config.schema import Train
from workbench.data.dataset import IGNORED, Example
from workbench.nn import influence
from workbench.nn.batches import collate
from workbench.nn.loading import attention_for

CPU = torch.device("cpu")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
CONFIGS = {
    "llama": {"intermediate_size": 24},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def examples(seed, count):
    numbers = np.random.default_rng(seed)
    all_ids = [numbers.integers(40, size=numbers.integers(5, 14)) for _ in range(count)]
    return [Example(ids, np.where(np.arange(len(ids)) < 3, IGNORED, ids), "", 0) for ids in all_ids]


def gradients(model, example):
    """By layer: the weight's gradient as outputs by inputs, the inputs, and the outputs' gradients."""
    seen = {}
    layers = {
        name: layer
        for name, layer in model.base_model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
    }
    hooks = [
        layer.register_forward_hook(
            lambda _, given, output, name=name: seen.update({name: (given[0], output)})
        )
        for name, layer in layers.items()
    ]
    ids = torch.from_numpy(example.input_ids)
    total = model(ids[None]).logits[0, 2:-1].log_softmax(-1).gather(-1, ids[3:, None]).sum()
    for hook in hooks:
        hook.remove()
    found = {}
    for name, layer in layers.items():
        inputs, output = seen[name]
        of_weight, of_output = torch.autograd.grad(total, [layer.weight, output], retain_graph=True)
        of_weight = of_weight.T if isinstance(layer, Conv1D) else of_weight
        found[name] = of_weight, inputs[0].detach(), of_output[0]
    return found


def inverse(rows, tokens):
    width = rows.shape[1]
    narrow = torch.eye(width) if width <= influence.MAX_WIDTH else influence._projection(width, CPU)
    narrow = narrow.double()
    covariance = (rows @ narrow).T @ (rows @ narrow) / tokens
    damping = influence.DAMPING * covariance.diagonal().mean() * torch.eye(len(covariance))
    return narrow @ (covariance + damping).inverse() @ narrow.T


def by_formula(model, rows, responses, sample):
    of_sample = [gradients(model, example) for example in sample]
    tokens = sum(len(example.input_ids) - 3 for example in sample)
    of_rows, of_responses = ([gradients(model, example) for example in some] for some in (rows, responses))
    total = torch.zeros(len(rows), len(responses), dtype=torch.float64)
    for name in of_sample[0]:
        inputs, outputs = (
            inverse(torch.cat([each[name][part] for each in of_sample]), tokens) for part in (1, 2)
        )
        for column, response in enumerate(of_responses):
            direction = outputs @ response[name][0] @ inputs
            total[:, column] += torch.stack([(direction * row[name][0]).sum() for row in of_rows])
    return total


@pytest.mark.parametrize(
    ("family", "packed", "recomputes", "max_width"),
    [
        ("llama", True, False, 99),
        ("llama", False, True, 99),
        ("llama", True, True, 20),
        ("gpt2", False, False, 99),
    ],
)
def test_influences_equal_the_formula(monkeypatch, family, packed, recomputes, max_width):
    monkeypatch.setattr(influence, "MAX_WIDTH", max_width)
    influence._projection.cache_clear()
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, initializer_range=0.2, **SIZES, **CONFIGS[family])
    model = AutoModelForCausalLM.from_config(config).eval()
    rows, responses, sample = examples(0, 5), examples(1, 2), examples(2, 12)
    expected = by_formula(copy.deepcopy(model).double(), rows, responses, sample)

    model.requires_grad_(False).set_attn_implementation(attention_for(Train(), packed))
    calls = []
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(None))
    batches = [collate(some, CPU, packed) for some in (responses, sample[:7], sample[7:], rows[:2], rows[2:])]
    with torch.no_grad():
        direction = influence.direction_of(model, batches[0], batches[1:3], chunked=True)
        found = torch.cat(list(influence.influences(model, batches[3:], direction, chunked=True)))
    influence._projection.cache_clear()
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4 * float(expected.abs().max()))
    assert len(calls) == (2 * len(batches) if recomputes else 0)
