"""Activations that are made again, and logits that are read in blocks, change no bit and take less memory."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.live_tensors import allocated
from tests.nn.test_forward import CPU, FAST, OTHERS, VOCABULARY, build, examples
from workbench.data.dataset import IGNORED, Example
from workbench.nn import forward, row_blocks
from workbench.nn.attention import packed_masks
from workbench.nn.batches import collate
from workbench.nn.cheap_activations import remade_in_backward


def results(model, batch, context=nullcontext, **options):
    model.zero_grad()
    with context():
        predictions = forward.predict(model, batch, **options)
    (predictions.log_probs * torch.linspace(1, 2, len(batch.targets))).sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert gradients
    return [predictions.log_probs, predictions.entropy, *gradients]


def are_equal(actual, expected):
    return all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))


def completions():
    rng = np.random.default_rng(0)
    prompt = rng.integers(0, VOCABULARY, 40)
    for length in (3, 9):
        tokens = rng.integers(0, VOCABULARY, length)
        yield Example(np.append(prompt, tokens), np.append(np.full(40, IGNORED), tokens), "", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", FAST | OTHERS)
def test_remade_activations_change_no_gradient(name, dtype):
    model, *_ = build(name, dtype=dtype)
    batches = [collate(list(examples()), CPU, packed) for packed in (True, False)]
    if name != "recurrent layers":
        batches.append(collate(list(completions()), CPU, packed=True, shared=True))
    for batch in batches:
        assert are_equal(results(model, batch, remade_in_backward), results(model, batch))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, y: (x * y).add_(1),
        lambda x, y: x.T * y.T,
        lambda x, y: (x * y)[1:, ::2].T,
        lambda x, y: x * y.detach(),
        lambda x, y: x[:1].double() * y,
        lambda x, y: torch.nn.functional.silu(x * y, inplace=True),
        lambda x, y: torch.nn.functional.silu(x * y) * x,
    ],
    ids=["changed", "transposed", "a view", "one factor kept", "broadcast", "in place", "a chain"],
)
def test_an_activation_comes_back_as_it_was_kept(compute):
    inputs = [torch.randn(4, 6, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)]

    def gradient(context):
        x, y = (tensor.clone().requires_grad_() for tensor in inputs)
        with context():
            loss = compute(x, y).sin().sum()
        return torch.autograd.grad(loss, x)

    assert are_equal(gradient(remade_in_backward), gradient(nullcontext))


def test_a_llama_layer_keeps_four_tensors_of_its_width_and_two_of_its_mlps_less():
    model, *_ = build("llama")
    batch = collate(list(examples()), CPU, packed=True)

    def kept(context):
        with context():
            return allocated(lambda: model.base_model(**batch.inputs, use_cache=False))[-1]

    with packed_masks(batch.inputs["packed_lengths"]):
        saving = kept(nullcontext) - kept(remade_in_backward)
    config = model.config
    features = config.num_hidden_layers * (4 * config.hidden_size + 2 * config.intermediate_size)
    assert saving >= 4 * features * batch.inputs["input_ids"].numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", ["llama", "capped logits", "scaled logits"])
def test_logits_in_blocks_change_no_result(monkeypatch, name, dtype):
    model, *_ = build(name, dtype=dtype)
    batch = collate(list(examples()), CPU, packed=True)
    whole = results(model, batch, temperature=0.7, entropy=True)
    monkeypatch.setattr(row_blocks, "BLOCK_LOGITS", 5 * VOCABULARY)
    assert are_equal(results(model, batch, temperature=0.7, entropy=True), whole)


def test_logits_in_blocks_need_room_only_for_their_gradient():
    logits = torch.zeros(256, 1 << 16, dtype=torch.bfloat16, requires_grad=True)

    def read(rows, targets):
        return [rows.float().log_softmax(-1).gather(-1, targets[:, None])[:, 0]]

    def both_passes():
        row_blocks.read_in_blocks(read, read, logits, torch.arange(256))[0].sum().backward()

    a_few_blocks = 4 * 4 * row_blocks.BLOCK_LOGITS
    assert logits.nbytes <= max(allocated(both_passes)) <= logits.nbytes + a_few_blocks
