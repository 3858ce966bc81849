"""A tiled MLP and offloaded activations, against the model as transformers runs it."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families.build import small_model
from tests.families.trial import CPU, assert_equal_to_transformers, examples, gradient
from workbench.memory import long_context
from workbench.models.shape import shape_from
from workbench.nn import forward, offloading, tiling
from workbench.nn.batches import collate


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(long_context, "MIN_TILE_TOKENS", 1)
    monkeypatch.setattr(offloading, "OFFLOAD_BLOCK_BYTES", 1 << 12)


def checkpointed(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    return model


def gradient_of_step(model):
    torch.manual_seed(1)
    forward.predict(model, collate(list(examples()), CPU)).log_probs.mean().backward()
    return gradient(model)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_loss_and_gradient_equal_transformers_own(family):
    model = checkpointed(small_model(family))
    assert len(tiling.tile_mlps(model)) == model.config.num_hidden_layers
    offloading.offload_layer_inputs(model)
    assert_equal_to_transformers(model, small_model(family), packed=False)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "bloom", "opt", "mpt", "gpt2", "llama"])
def test_experts_and_mlps_that_are_no_plain_module_are_left_alone_as_the_estimate_expects(family):
    model = small_model(family)
    network = SimpleNamespace(shape=shape_from(model.config.to_dict()))
    assert bool(tiling.tile_mlps(model)) == long_context.can_tile(network) == (family in ("gpt2", "llama"))


def test_the_gradient_under_dropout_is_the_slope_of_the_loss_that_was_computed():
    adapter = LoraConfig(r=2, lora_dropout=0.5, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(small_model("llama"), adapter).get_base_model().double().train()
    mlp = tiling.tile_mlps(model)[0]
    trained = [weight for weight in mlp.parameters() if weight.requires_grad]

    def output(hidden, *_):
        torch.manual_seed(0)
        return mlp(hidden)

    hidden = torch.randn(2, 5, 64, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(output, [hidden, *trained], fast_mode=True)
    assert all(weight.grad is None for weight in trained)  # gradcheck asks through torch.autograd.grad

    result = output(hidden).sum()
    torch.rand(1)
    state = torch.get_rng_state()
    result.backward()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_tiles_gradients_are_summed_in_fp32():
    """Sixteen equal tiles have sixteen times the gradient of one, which a sum in bf16 would miss."""
    model = small_model("llama").bfloat16()
    alone = copy.deepcopy(model.model.layers[0].mlp)
    mlp = tiling.tile_mlps(model)[0]
    tile = torch.randn(1, 3, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    alone(tile).sum().backward()
    mlp(tile.repeat(1, 16, 1)).sum().backward()
    assert torch.equal(gradient(mlp), 16 * gradient(alone))


class Multiplications(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.count += args[0].numel() * args[1].shape[1]
        return func(*args, **kwargs or {})


def test_tiling_adds_only_the_down_projection_to_what_checkpointing_computes():
    plain, tiled = checkpointed(small_model("llama")), checkpointed(small_model("llama"))
    tiling.tile_mlps(tiled)
    counts = []
    for model in (plain, tiled):
        with Multiplications() as counter:
            gradient_of_step(model)
        counts.append(counter.count)
    tokens = collate(list(examples()), CPU).inputs["input_ids"].numel()
    weights = sum(layer.mlp.down_proj.weight.numel() for layer in plain.model.layers)
    assert counts[1] - counts[0] == tokens * weights


def test_offloading_changes_no_bit_under_dropout():
    plain = checkpointed(small_model("llama", attention_dropout=0.3))
    offloaded = checkpointed(small_model("llama", attention_dropout=0.3))
    offloading.offload_layer_inputs(offloaded)
    assert torch.equal(gradient_of_step(offloaded), gradient_of_step(plain))


@pytest.mark.parametrize("offloads", [False, True])
def test_offloading_frees_a_layers_input(offloads):
    """This also pins transformers' private `_gradient_checkpointing_func`."""
    model = checkpointed(small_model("llama"))
    if offloads:
        offloading.offload_layer_inputs(model)
    inputs = []
    model.model.layers[1].register_forward_pre_hook(
        lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage()))
    )
    log_probs = forward.predict(model, collate(list(examples()), CPU)).log_probs
    assert log_probs.requires_grad
    assert (inputs[0]() is None) == offloads
