"""However completions are batched, each is what the plain model gives for it alone, with no cache."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families.build import POPULAR, small_model
from tests.nn.test_forward import CPU, VOCABULARY, build
from workbench.nn import decoding, kv_cache
from workbench.nn.attention import PACKED, plain_transformers
from workbench.nn.generation import Completion, sample

STOPS = range(8)
built = cache(build)


def like_a_gpu(is_fixed=True):
    return patch.dict(decoding.FIXED_SHAPES, cpu=is_fixed)


def completions_of(groups, start=0):
    """Each group is a prompt's length, its number of completions, and their limit."""
    random = np.random.RandomState(0)
    common, completions = random.randint(VOCABULARY, size=start), []
    for length, count, limit in groups:
        prompt = np.append(common, random.randint(VOCABULARY, size=length))
        for _ in range(count):
            completions.append(
                Completion(prompt, limit, np.random.RandomState(len(completions)), log_probs=[])
            )
    return completions


@torch.no_grad()
def assert_as_if_alone(plain, completions, stops=STOPS):
    for seed, completion in enumerate(completions):
        ids = torch.tensor([[*completion.prompt, *completion.tokens[:-1]]])
        logits = plain(input_ids=ids, use_cache=False).logits[0, len(completion.prompt) - 1 :]
        log_probs, random = logits.double().log_softmax(-1), np.random.RandomState(seed)
        expected = [int((row.exp().cumsum(0) <= random.random_sample()).sum()) for row in log_probs]
        assert completion.tokens == expected
        assert completion.log_probs == pytest.approx(
            log_probs[range(len(expected)), expected].tolist(), abs=2e-4
        )
        assert not any(token in stops for token in expected[:-1])
        assert completion.stopped == (expected[-1] in stops)
        assert len(expected) == completion.max_tokens or completion.stopped
        assert completion.random.random_sample() == random.random_sample()  # it drew no other number


def shapes_read(model, *arguments, **options):
    """Sample, and return the shape of the ids in each forward pass."""
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape)):
        sample(model, *arguments, **options)
    return shapes


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(["llama", "gpt2", "qwen with a window", "recurrent layers"]),
    groups=st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 2), st.integers(1, 20)), min_size=1, max_size=4
    ),
    copies=st.integers(1, 3),
    start=st.sampled_from([0, 9]),
    batch_size=st.none() | st.integers(1, 9),
    is_fixed=st.booleans(),
    prefill=st.sampled_from([20, 1000]),
)
def test_a_completion_depends_only_on_its_seed(name, groups, copies, start, batch_size, is_fixed, prefill):
    model, plain, _ = built(name)
    completions = completions_of([(length, count * copies, limit) for length, count, limit in groups], start)
    with like_a_gpu(is_fixed), patch.dict(decoding.PREFILL_TOKENS, cpu=prefill):
        sample(model, completions, STOPS, CPU, batch_size=batch_size)
    assert_as_if_alone(plain, completions)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_prompt_is_read_once_for_all_its_completions_and_a_common_start_once_for_all_prompts(is_fixed):
    completions = completions_of([(5, 4, 1), (7, 4, 1), (6, 4, 1)], start=20)
    with like_a_gpu(is_fixed):
        assert shapes_read(built("llama")[0], completions, (), CPU) == [(1, 20 + 5 + 7 + 6)]


def test_new_prompts_take_the_place_of_finished_ones():
    # In batches of two, each short completion would wait for a long one: 80 passes.
    completions = completions_of([(5, 1, 40), (6, 1, 2), (7, 1, 2), (8, 1, 40)])
    shapes = shapes_read(built("llama")[0], completions, (), CPU, batch_size=2)
    assert len(shapes) == 3 + 2 + 39  # for the prompts, and then the last one begins two tokens late
    assert sum(tokens for _, tokens in shapes) == 5 + 6 + 7 + 8 + 2 * 39 + 2


def test_a_completion_that_is_not_finite_leaves_nothing_to_the_next_in_its_row():
    model, plain, _ = build("llama")
    completions = completions_of([(3, 1, 6), (30, 1, 6)])
    spoilt = min(set(completions[1].prompt) - set(completions[0].prompt))
    model.model.embed_tokens.weight.data[spoilt] = torch.nan
    with like_a_gpu():
        sample(model, completions[::-1], (), CPU, batch_size=1)
    assert [each.is_finite for each in completions] == [True, False]
    assert_as_if_alone(plain, completions[:1], ())


class Operations(TorchDispatchMode):
    """For each step, every operation with its tensors' shapes and its other arguments."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def describe(value):
            if isinstance(value, list | tuple):
                return tuple(map(describe, value))
            return (value.shape, value.stride()) if torch.is_tensor(value) else value

        self.steps[-1].append((str(func), describe(args)))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["llama", "qwen with a window"])
def test_with_fixed_shapes_every_step_runs_the_same_operations_on_the_same_buffers(name):
    operations, buffers, step = Operations(), set(), kv_cache.KvCache._step

    def recorded(cache, *arguments):
        operations.steps.append([])
        stored = [tensor for layer in cache._layers for tensor in layer]
        buffers.add(tuple(tensor.data_ptr() for tensor in (cache._inputs, *stored)))
        with operations:
            return step(cache, *arguments)

    with like_a_gpu(), patch.object(kv_cache.KvCache, "_step", recorded):
        sample(built(name)[0], completions_of([(5, 2, 9), (19, 1, 3), (2, 3, 14)]), (), CPU, batch_size=4)
    assert len(operations.steps) > 10
    assert len(buffers) == len(set(map(tuple, operations.steps))) == 1
    assert not {"aten._local_scalar_dense.default", "aten.nonzero.default"} & dict(operations.steps[0]).keys()


def test_a_layer_with_a_window_keeps_only_the_window():
    completions = completions_of([(60, 1, 20)])
    batch = decoding.RefilledBatch(
        decoding.ModelCall(built("qwen with a window")[0], CPU, lambda f: f()), completions, 1
    )
    with torch.no_grad():
        batch.advance()
    assert [keys.shape[2] for keys, _ in batch._cache._layers] == [80, 16]


@pytest.mark.parametrize("family", ["mamba", "falcon_mamba"])
def test_a_model_with_no_attention_is_sampled_rightly_from_its_state(family):
    model = small_model(family)
    completions = completions_of([(9, 2, 6), (4, 1, 6)])
    assert shapes_read(model, completions, (), CPU) == [(2, 9)] + [(3, 1)] * 5
    assert_as_if_alone(model, completions, ())


def test_a_mask_that_is_no_sliding_window_is_followed():
    model = small_model("llama4_text", attn_temperature_tuning=False)  # it attends within chunks
    model.set_attn_implementation(PACKED)
    assert kv_cache.can_serve(model)
    completions = completions_of([(22, 2, 7), (9, 2, 7)])
    sample(model, completions, (), CPU)
    with plain_transformers(model):
        assert_as_if_alone(model, completions, ())


@pytest.mark.slow
@pytest.mark.parametrize("family", [*POPULAR, "gemma4_unified"])
def test_every_popular_family_is_sampled_rightly(family):
    # Past `floor_scale` tokens, Llama 4 counts left padding as positions. 8192 is its default.
    model = small_model(family, **({"floor_scale": 8192} if family == "llama4" else {}))
    model.set_attn_implementation(PACKED)
    completions = completions_of([(24, 2, 7), (2, 2, 16), (11, 2, 3)], start=3)
    sample(model, completions, STOPS, CPU, batch_size=4)
    with plain_transformers(model):
        assert_as_if_alone(model, completions)
