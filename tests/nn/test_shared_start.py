"""Reading a batch's common first tokens once gives what transformers gives for each row alone."""

import numpy as np
import pytest
import torch
import transformers

from tests.families.build import CLASSES, POPULAR, save_small
from workbench.data.dataset import IGNORED, Example
from workbench.nn.generation import Completion, sample
from workbench.nn.shared_start import SharedStartModel
from workbench.runs.self_check import FastPath

START, ROWS, NEW_TOKENS = 30, 12, 3
QUICK = ["llama", "gemma2"]  # the second has a window that is shorter than the start


def load(family, folder):
    # Past `floor_scale` tokens, Llama 4 counts left padding as positions. 8192 is its default.
    save_small(family, folder, **({"floor_scale": 8192} if family == "llama4" else {}))
    published = getattr(transformers, CLASSES[family])
    return published.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def draw_prompts():
    random = np.random.RandomState(0)
    start = random.randint(5, 250, START)
    return [np.append(start, random.randint(5, 250, 1 + row % 3 * 2)) for row in range(ROWS)]


@torch.no_grad()
def assert_as_row_by_row(model):
    """Sample and score with the shortcut on offer. Return whether it still is, and the tokens read."""
    sharing = SharedStartModel(model, FastPath(packed=False))
    counts = []
    hook = model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.append(ids[0].numel())
    )
    completions = [Completion(prompt, NEW_TOKENS, log_probs=[]) for prompt in draw_prompts()]
    sample(sharing, completions, (), model.device)
    examples = [
        Example(
            np.append(each.prompt, each.tokens), np.append([IGNORED] * len(each.prompt), each.tokens), "", 0
        )
        for each in completions
    ]
    totals = sharing.log_probs(examples).tolist()
    hook.remove()
    for completion, example, total in zip(completions, examples, totals, strict=True):
        logits = model(input_ids=torch.tensor(example.input_ids[None]), use_cache=False).logits[0]
        best = logits[-NEW_TOKENS - 1 : -1].double().log_softmax(-1).max(-1)
        assert completion.tokens == best.indices.tolist()
        assert completion.log_probs == pytest.approx(best.values.tolist(), abs=1e-4)
        assert total == pytest.approx([best.values.sum().item(), NEW_TOKENS], abs=1e-4)
    return sharing.shares, sum(counts)


@pytest.mark.parametrize("family", QUICK)
def test_the_results_are_the_same_for_under_half_of_the_tokens(family, tmp_path):
    shares, tokens = assert_as_row_by_row(load(family, tmp_path))
    unshared = 2 * sum(len(prompt) + NEW_TOKENS for prompt in draw_prompts())  # to sample, and to score
    assert shares and tokens < unshared / 2


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(POPULAR) - set(QUICK)))
def test_every_popular_family_takes_the_shortcut_rightly_or_not_at_all(family, tmp_path):
    assert_as_row_by_row(load(family, tmp_path))


def test_a_model_that_misreads_tokens_on_top_of_a_cache_is_read_whole(tmp_path):
    model = load("llama", tmp_path)

    def forget_the_cache(_, arguments, options):
        cache = options.get("cache", options.get("past_key_values"))
        if cache is not None and options["input_ids"].shape[1] > 1:
            cache.layers[0].values.zero_()

    model.model.register_forward_pre_hook(forget_the_cache, with_kwargs=True)
    assert not assert_as_row_by_row(model)[0]
    sharing = SharedStartModel(model, FastPath(packed=False))
    sharing.log_probs(
        [Example(ids, np.where(np.arange(len(ids)) < START, IGNORED, ids), "", 0) for ids in draw_prompts()]
    )
    assert not sharing.shares


def test_a_16_bit_model_is_read_whole(tmp_path):
    assert not SharedStartModel(load("llama", tmp_path).bfloat16(), FastPath()).shares
