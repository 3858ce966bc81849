"""The private names of Python, torch, transformers and Jinja that wb uses, and error texts that it reads.

None has a public equivalent. Each test names the code that depends on it, and fails if a release drops the
name or changes its meaning. Most of DeepSpeed's private names are held instead by its narrow version range.
"""

import sys
import threading
from collections import OrderedDict
from unittest.mock import patch

import pytest
import torch
import transformers
from jinja2.utils import Namespace
from safetensors.torch import load_file

from workbench.doctor.attention import implementation_of
from workbench.doctor.trial import is_constant_overflow
from workbench.inference.loading import is_shape_mismatch, modules_kept_in_fp32, use_published_weight_names
from workbench.integrations.ending import TRAINING_LOOPS, TrainCall
from workbench.integrations.writer import is_flattened_by_fsdp

SIZES = {
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def test_config_attn_implementation_follows_a_switch():
    """doctor/attention.py"""
    model = llama()
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert implementation_of(model) == name


@pytest.mark.parametrize("attribute", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_keep_in_fp32_modules_are_those_that_load_in_fp32(tmp_path, monkeypatch, attribute):
    """inference/loading.py"""
    llama().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.LlamaForCausalLM, attribute, ["input_layernorm"])
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    in_fp32 = [name for name, weight in model.named_parameters() if weight.dtype == torch.float32]
    assert in_fp32 == ["model.layers.0.input_layernorm.weight"]
    assert modules_kept_in_fp32(model) == {"input_layernorm"}


def test_clearing_weight_conversions_saves_the_published_names(tmp_path):
    """inference/loading.py"""
    config = transformers.MixtralConfig(num_local_experts=2, **SIZES)
    weights = transformers.MixtralForCausalLM(config).state_dict()
    model = transformers.MixtralForCausalLM.from_pretrained(None, config=config, state_dict=weights)
    assert hasattr(model, "_weight_conversions")
    use_published_weight_names(model)
    model.save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.1.w1.weight" in load_file(tmp_path / "model.safetensors")


def test_weight_conversions_say_whether_they_were_used(tmp_path):
    """nn/loading.py"""
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES)).save_pretrained(tmp_path)
    recorded = transformers.MixtralForCausalLM.from_pretrained(tmp_path)._weight_conversions
    assert recorded
    assert all(renaming.was_used() for renaming in recorded)


def test_tied_weights_keys_name_the_head_of_a_model_built_from_its_config():
    """nn/score_head.py"""
    model = transformers.LlamaForCausalLM._from_config(transformers.LlamaConfig(**SIZES))
    assert model._tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}


def test_inner_training_loop_is_the_frame_that_calls_callbacks(tmp_path):
    """integrations/ending.py"""
    seen = {}

    class Callback(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            call = TrainCall()
            seen.update(call=call, had_ended=call.has_ended())

    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    trainer = transformers.Trainer(llama(), arguments, train_dataset=rows, callbacks=[Callback()])
    trainer.train()
    call = seen["call"]
    assert call._frame.f_code.co_name == TRAINING_LOOPS[0]
    assert (call.trainer, seen["had_ended"], call.has_ended()) == (trainer, False, True)


def test_current_frames_has_each_threads_innermost_frame():
    """integrations/ending.py"""
    frame = sys._current_frames()[threading.get_ident()]
    assert frame.f_code is test_current_frames_has_each_threads_innermost_frame.__code__


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("use_orig_params", [False, True], ids=["_is_flat_param", "_fsdp_flattened"])
def test_fsdp1_marks_the_parameters_that_it_flattens(use_orig_params):
    """integrations/writer.py"""
    import torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel

    layer = torch.nn.Linear(2, 2)
    assert not any(map(is_flattened_by_fsdp, layer.parameters()))
    with pytest.MonkeyPatch.context() as patch:
        is_first_group = not dist.is_initialized()
        if is_first_group:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        assert {is_flattened_by_fsdp(weight) for weight in layer.parameters()} == {True}
    finally:
        if is_first_group:
            dist.destroy_process_group()


def test_python_dispatch_sees_the_cpus_private_attention_operators():
    """nn/emulation.py and nn/two_part_attention.py"""
    from torch.utils._python_dispatch import TorchDispatchMode

    results = {}

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results[func] = func(*args, **(kwargs or {}))
            return results[func]

    states = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    with Recording():
        torch.nn.functional.scaled_dot_product_attention(states, states, states).sum().backward()
    output, logsumexp = results[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    assert (output.dtype, logsumexp.dtype) == (torch.bfloat16, torch.float32)
    assert torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default in results


def test_backward_hooks_hold_a_modules_full_backward_hooks_and_can_be_set_aside():
    """worker/engine.py"""
    layer, calls = torch.nn.Linear(1, 1), []
    layer.register_full_backward_hook(lambda *_: calls.append("hook"))
    own, layer._backward_hooks = layer._backward_hooks, OrderedDict()
    layer(torch.ones(1, requires_grad=True)).backward()
    assert calls == []
    layer._backward_hooks = own
    layer(torch.ones(1, requires_grad=True)).backward()
    assert calls == ["hook"]


def test_zero3_has_the_names_with_which_a_pass_is_set_aside():
    """worker/engine.py, which would take a missing `parameter_offload` or `leaf_parameters` for none."""
    from deepspeed.runtime.zero import parameter_offload, stage3

    optimizer = stage3.DeepSpeedZeroOptimizer_Stage3
    assert "parameter_offload" in optimizer.__init__.__code__.co_names
    assert "leaf_parameters" in optimizer.create_reduce_and_remove_grad_hooks.__code__.co_names
    sharder = parameter_offload.DeepSpeedZeRoOffload
    assert {"release_backward_leftovers", "partition_all_parameters"} <= set(dir(sharder))
    assert isinstance(parameter_offload.FWD_MODULE_STACK, list)


def test_init_weights_is_called_for_the_model_as_a_whole():
    """nn/score_head.py"""
    with patch.object(transformers.LlamaForCausalLM, "_init_weights") as initialise:
        model = llama()
    assert model in [call.args[0] for call in initialise.call_args_list]


def test_compile_jinja_template_renders_as_a_tokenizer_does():
    """data/template.py"""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template("{% generation %}{{ text | tojson }}{% endgeneration %}")
    assert template.render(text="é<") == '"é<"'


def test_a_jinja_namespace_keeps_its_values_in_attrs():
    """config/sandbox.py"""
    assert Namespace(count=1)._Namespace__attrs == {"count": 1}


def test_torch_says_when_a_constant_overflows():
    """doctor/trial.py"""
    scores = torch.zeros(2, dtype=torch.float16)
    with pytest.raises(RuntimeError) as overflow:
        scores.masked_fill(scores == 0, -1e9)
    with pytest.raises(RuntimeError) as other:
        scores.masked_fill(scores, 0)
    assert (is_constant_overflow(overflow.value), is_constant_overflow(other.value)) == (True, False)


def test_transformers_says_when_shapes_do_not_match(tmp_path):
    """inference/loading.py"""
    llama().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError) as mismatch:
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, intermediate_size=9)
    assert is_shape_mismatch(mismatch.value)


def test_transformers_keeps_response_templates_for_models_that_ship_none():
    """data/tool_format.py tries each of them."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    assert all("tool_calls" in template["fields"] for template in _RESPONSE_TEMPLATE_FALLBACKS.values())
    assert any("qwen3_5" in families for families in _RESPONSE_TEMPLATE_FALLBACKS)


def test_a_node_shows_what_it_keeps_and_a_view_its_base():
    """nn/cheap_activations.py"""
    gate, up = (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    active = torch.nn.functional.silu(gate)
    product = active * up
    assert (active.grad_fn.name(), product.grad_fn.name()) == ("SiluBackward0", "MulBackward0")
    assert active.grad_fn._saved_self is gate
    assert product.grad_fn._saved_self is active and product.grad_fn._saved_other is up
    assert product._base is None and product.flatten()._base is product
    assert (product._version, product.add_(1)._version) == (0, 1)
