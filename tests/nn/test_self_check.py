"""The self-check on a plain model: it sees faults in any dtype, and takes no rounding for one."""

from unittest.mock import patch

import pytest
import torch
import transformers

from tests.families.build import small_config, small_model
from tests.worker.faults import changed_packed_attention, leaky_packing, stale_cache
from workbench.errors import WorkbenchError
from workbench.nn import forward
from workbench.nn.attention import PACKED
from workbench.nn.self_check import check_model
from workbench.runs.self_check import FastPath

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def packed(model, dtype=torch.float32):
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.set_attn_implementation(PACKED)
    return model.train()


def check(model, **options):
    return check_model(model, "model", FastPath(), 64, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sound_model_with_dropout_passes_and_is_left_as_it_was(dtype):
    model = packed(small_model("llama", attention_dropout=0.5), dtype)
    state = torch.get_rng_state()
    result = check(model, samples=True)
    assert (result.path, result.warnings) == (FastPath(), [])
    assert result.differences.keys() == {"outputs", "input_gradient", "weight_gradient", "leak", "sampler"}
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_leak_and_a_stale_cache_show_in_a_frozen_model(dtype):
    with leaky_packing(), stale_cache():
        result = check(packed(small_model("llama"), dtype).requires_grad_(False), samples=True)
    assert result.path == FastPath(packed=False, cached=False)


def test_a_leak_far_below_bf16s_rounding_shows():
    def faintly_leaky(attend, *arguments, **options):
        output, _ = attend(*arguments, **options)
        return output + 1e-3 * output.roll(1, 1), None

    with changed_packed_attention(faintly_leaky):
        [warning] = check(packed(small_model("llama"), torch.bfloat16)).warnings
    assert "one example has an effect on another" in warning


def test_a_fault_in_the_backward_pass_alone_shows():
    def without_gradient_of_values(attend, module, query, key, value, *arguments, **options):
        return attend(module, query, key, value.detach(), *arguments, **options)

    with changed_packed_attention(without_gradient_of_values):
        [warning] = check(packed(small_model("llama"))).warnings
    assert "the gradients differ" in warning


def test_a_fault_shows_through_a_score_head_of_zeros():
    def halved(attend, *arguments, **options):
        return attend(*arguments, **options)[0] / 2, None

    model = packed(transformers.LlamaForSequenceClassification(small_config("llama", num_labels=1)))
    torch.nn.init.zeros_(model.score.weight)
    assert check(model).path.packed
    with changed_packed_attention(halved):
        assert "the scores differ" in check(model).warnings[0]


def test_an_example_outgrows_the_attention_window():
    def without_window(attend, module, query, key, value, _mask, packed_lengths, **options):
        parts = zip(*(state.split(packed_lengths, 2) for state in (query, key, value)), strict=True)
        attention = torch.nn.functional.scaled_dot_product_attention
        outputs = [attention(*part, is_causal=True, enable_gqa=True) for part in parts]
        return torch.cat(outputs, 2).transpose(1, 2), None

    with changed_packed_attention(without_window):
        assert check(packed(small_model("mistral", sliding_window=None))).path.packed
        assert not check(packed(small_model("mistral", sliding_window=40))).path.packed


@pytest.mark.parametrize(
    ("is_trained", "dropout", "recomputes", "spans_window", "has_gradient"),
    [
        (True, 0.0, True, True, True),
        (True, 0.1, False, True, True),
        (True, 0.1, True, False, True),
        (False, 0.0, False, True, False),
    ],
)
def test_a_long_example_keeps_no_activations_that_the_run_would_not(
    is_trained, dropout, recomputes, spans_window, has_gradient
):
    model = packed(small_model("mistral", sliding_window=40, attention_dropout=dropout))
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.requires_grad_(is_trained)
    lengths, kept = [], []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))

    def keep(tensor):
        kept.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = check(model)
    assert result.path == FastPath()
    assert (max(lengths) > 60, "input_gradient" in result.differences) == (spans_window, has_gradient)
    width = model.config.intermediate_size
    keeps_long_activations = any(len(shape) == 3 and shape[1] > 60 and shape[2] == width for shape in kept)
    assert keeps_long_activations == (is_trained and not recomputes)


def with_wrong_predictions(is_wrong):
    real = forward.predict

    def predict(model, batch, chunked):
        result = real(model, batch, chunked=chunked)
        return result._replace(log_probs=result.log_probs * 1.01) if is_wrong(chunked) else result

    return patch.object(forward, "predict", predict)


def test_a_fault_in_the_chunked_head_leads_to_whole_logits():
    with with_wrong_predictions(lambda chunked: chunked):
        assert not check(packed(small_model("llama"))).path.chunked


def test_a_model_that_is_wrong_with_no_shortcut_is_refused():
    with with_wrong_predictions(lambda _: True), pytest.raises(WorkbenchError, match="even with no shortcut"):
        check(packed(small_model("llama")))


def test_a_model_whose_outputs_are_not_finite_takes_no_shortcut():
    model = packed(small_model("llama"))
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    assert check(model, samples=True).path == FastPath(packed=False, chunked=False, cached=False)
