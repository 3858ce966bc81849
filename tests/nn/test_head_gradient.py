"""The memory that the gradient of a large vocabulary's head and embeddings takes."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from workbench.nn import allocator, head


def tied_gradient(chunks):
    """Return the tied weight's gradient, and whether it lies where the first chunk's was computed."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes))
    headless = head.without_head(model, {"input_ids": torch.randint(99, (1, 12))})
    loss, addresses = 0, []
    for states in headless.hidden.chunk(chunks):
        logits = model.lm_head(states)
        logits.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[1].data_ptr()))
        loss = loss + headless.after_head(logits).logsumexp(-1).sum()
    sums = []
    model.lm_head.weight.register_hook(lambda gradient: sums.append(gradient.data_ptr()))
    loss.backward()
    return model.lm_head.weight.grad, sums == addresses[:1]


@pytest.mark.parametrize("chunks", [1, 3])
def test_the_gradients_of_chunks_and_tied_embeddings_are_summed_in_place(chunks):
    gradient, is_in_place = tied_gradient(chunks)
    with patch.object(head, "_sum_gradients_in_place"):
        plain, is_plain_in_place = tied_gradient(chunks)
    assert is_in_place
    assert gradient.equal(plain)
    if chunks == 1:  # with more, a later sum may land where the first gradient was
        assert not is_plain_in_place


@pytest.mark.parametrize(("rows", "is_trained", "releases"), [(64, True, 1), (63, True, 0), (64, False, 0)])
def test_freed_memory_goes_back_just_before_the_gradient_of_large_embeddings(rows, is_trained, releases):
    embeddings, gradients = torch.nn.Embedding(rows, 4).requires_grad_(is_trained), []
    with patch.multiple(
        allocator, LARGE_BLOCK=1024, release_freed_memory=lambda: gradients.append(embeddings.weight.grad)
    ):
        allocator.release_before_gradient(embeddings)
        output = embeddings(torch.arange(3)).requires_grad_()
        assert not gradients
        output.sum().backward()
    assert gradients == [None] * releases
