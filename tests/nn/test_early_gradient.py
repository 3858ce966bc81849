"""A head that takes its gradient in the forward pass, against one that computes its chunks again."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.nn.test_forward import CPU, VOCABULARY, NeverReadingTheDevice, build, examples, gradient
from workbench.nn import forward
from workbench.nn.batches import collate

BATCH = collate(list(examples()), CPU, packed=True)
WEIGHTS = torch.linspace(-3, 2, len(BATCH.targets))


@pytest.fixture(autouse=True)
def five_chunks(monkeypatch):
    monkeypatch.setitem(forward.CHUNK_LOGITS, "cpu", 5 * VOCABULARY)


def trained(model, foreseen, actual=WEIGHTS):
    model.zero_grad()
    log_probs, entropy, _ = forward.predict(model, BATCH, 0.7, entropy=True, foreseen=foreseen)
    log_probs.backward(actual)
    return log_probs, entropy, gradient(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "is_tied", "frozen"),
    [
        ("llama", True, None),
        ("llama", False, "lm_head"),
        ("llama", False, "model"),
        ("capped logits", True, None),
        ("scaled logits", False, None),
        ("phi", False, None),  # whose head has a bias
        ("phi", False, "lm_head"),
    ],
)
def test_the_bits_are_the_same(name, is_tied, frozen, dtype):
    model, *_ = build(name, dtype=dtype, tie_word_embeddings=is_tied)
    if frozen:
        model.get_submodule(frozen).requires_grad_(False)
    for early, recomputed in zip(trained(model, WEIGHTS), trained(model, None), strict=True):
        assert early.equal(recomputed)


def test_no_chunk_is_computed_twice_and_the_host_never_waits():
    model, *_ = build("llama")
    flops = []
    for foreseen in (None, WEIGHTS):
        with FlopCounterMode(display=False) as counter, NeverReadingTheDevice():
            trained(model, foreseen)
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] == 2 * (len(WEIGHTS) - 5) * model.lm_head.weight.numel()


@pytest.mark.parametrize("factor", [1.01, 0, torch.nan])
@pytest.mark.parametrize("frozen", ["lm_head", "model"])
def test_a_gradient_that_was_not_foreseen_is_never_trained_on(frozen, factor):
    model, *_ = build("llama", tie_word_embeddings=False)
    model.get_submodule(frozen).requires_grad_(False)
    assert trained(model, WEIGHTS, WEIGHTS * factor)[2].isnan().any()
