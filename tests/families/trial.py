"""Compares what wb computes for a model with what transformers does, on a few examples."""

import numpy as np
import torch

from workbench.data.dataset import IGNORED, Example
from workbench.nn import forward
from workbench.nn.batches import collate

CPU, BLOCK = torch.device("cpu"), 48


def examples():
    """Some are longer than a window and some shorter, and together they are longer than a block."""
    rng = np.random.default_rng(0)
    for length, prompt in ((29, 7), (2, 1), (9, 1), (41, 3)):
        ids = rng.integers(0, 256, length)
        yield Example(ids, np.where(np.arange(length) < prompt, IGNORED, ids), "rows", length)


def logits_of(model, ids):
    return model(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0].float()


def own_log_probs(model):
    """transformers' own, with each example alone, and so with neither packing nor padding."""
    parts = []
    for example in examples():
        labels = torch.tensor(example.labels[1:])
        losses = torch.nn.functional.cross_entropy(
            logits_of(model, example.input_ids)[:-1], labels, reduction="none"
        )
        parts.append(-losses[labels != IGNORED])
    return torch.cat(parts)


@torch.no_grad()
def sees_ahead(model):
    ids = next(examples()).input_ids
    before, after = (logits_of(model, np.append(ids[:20], rest))[:20] for rest in (ids[20:], 255 - ids[20:]))
    return not torch.allclose(before, after, atol=1e-4)


def gradient(model):
    parts = [x.grad if x.grad is not None else torch.zeros_like(x) for x in model.parameters()]
    return torch.cat([part.flatten() for part in parts]).double()


def assert_equal_to_transformers(model, plain, packed, chunked=True):
    expected = own_log_probs(plain)
    expected.mean().backward()
    actual = forward.predict(model, collate(list(examples()), CPU, packed), chunked=chunked).log_probs
    actual.mean().backward()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert abs(actual.mean() - expected.mean()) < 1e-5 * abs(expected.mean())
    assert (gradient(model) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()
