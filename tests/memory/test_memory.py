import json
import shlex
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
import transformers

from tests.cli import call
from tests.projects import create, project_at, write_project
from workbench.hardware import Hardware
from workbench.memory.fit import GIB, option_for
from workbench.memory.sizes import workload_of
from workbench.models.shape import shape_from
from workbench.nn.parameter_count import counted

SIZES = {
    "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 2, "vocab_size": 1000,
}  # fmt: skip
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
CONFIGS = [
    {"model_type": "llama", **SIZES},
    {"model_type": "llama", **SIZES, "tie_word_embeddings": True, "head_dim": 16},
    {"model_type": "llama", **SIZES, "attention_bias": True},
    {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 9},
    {"model_type": "mistral", **SIZES},
    {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 99, "vocab_size": 500},
    {"model_type": "qwen2", **SIZES, "tie_word_embeddings": True},
    {"model_type": "qwen3", **SIZES, "head_dim": 32},
    {"model_type": "mixtral", **SIZES, "num_local_experts": 5},
    {"model_type": "qwen2_moe", **SIZES, **EXPERTS, "shared_expert_intermediate_size": 40},
    {"model_type": "qwen3_moe", **SIZES, **EXPERTS, "mlp_only_layers": [0]},
]
LLAMA_7B = SIZES | {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 32000,
}  # fmt: skip
COUNT_7B = 6_738_415_616


def with_model(root, config=LLAMA_7B):
    (root / "big").mkdir()
    (root / "big/config.json").write_text(json.dumps(config))
    (root / "wb.yaml").write_text("model: big\ndtype: bf16\n")
    return root


def built(config):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))


def option(root, changes, gpus=8, gib=80):
    project = project_at(root, changes)
    machine = Hardware(("GPU",) * gpus, frozenset({"fp32", "bf16"}), gpu_memory=gib * GIB)
    return option_for(project, workload_of(project), machine)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    return lambda *arguments: call(monkeypatch, capsys, tmp_path, "config", *arguments)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])
def test_parameters_are_those_of_the_real_model(tmp_path, config):
    shape = workload_of(project_at(with_model(tmp_path, config)), count=counted).networks[0].shape
    assert shape.exact and shape.parameters == built(config).num_parameters()


@pytest.mark.parametrize(
    ("config", "targets"), [(CONFIGS[0], []), (CONFIGS[7], ["v_proj"]), (CONFIGS[5], [])]
)
def test_an_adapter_has_the_parameters_that_peft_gives_it(tmp_path, config, targets):
    from workbench.nn.lora import with_new_adapter

    project = project_at(with_model(tmp_path, config), {"lora": {"rank": 4, "targets": targets}})
    real = with_new_adapter(built(config), project.settings.lora).get_nb_trainable_parameters()[0]
    assert workload_of(project).networks[0].trained == real


@pytest.mark.parametrize("config", [CONFIGS[0], CONFIGS[5], CONFIGS[7]], ids=["llama", "gpt2", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layers_activations_are_what_autograd_keeps(tmp_path, config, dtype):
    from workbench.nn.attention import PACKED

    def kept(layers):
        key = "n_layer" if "n_layer" in config else "num_hidden_layers"
        model = built(config | {key: layers, "attn_implementation": PACKED}).to(dtype).eval()
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model.base_model(torch.zeros(1, 80, dtype=int), packed_lengths=[40, 40], use_cache=False)
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        return sum(storage.nbytes() for place, storage in storages.items() if place not in weights)

    network = workload_of(project_at(with_model(tmp_path, config))).networks[0]
    assert 80 * network.layer_bytes(dtype.itemsize, 0) == pytest.approx(kept(2) - kept(1), rel=0.03)


def test_model_states_are_deepspeeds_own_estimate(tmp_path):
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as zero3
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as zero2

    def states(stage, offload):
        changes = {"deepspeed": {"zero_stage": stage, "offload": offload}}
        parts = option(tmp_path, changes).estimate.device
        return parts["weights"] + parts["gradients"] + parts["optimizer"]

    with_model(tmp_path)
    share = COUNT_7B // 8
    assert (
        states(2, "none") == zero2(COUNT_7B, 8, cpu_offload=False)[1] - 2 * share
    )  # it counts a 16-bit gradient too
    assert states(2, "optimizer") == zero2(COUNT_7B, 8)[1]
    assert states(3, "none") == zero3(COUNT_7B, 0, 8, cpu_offload=False)[1]
    assert states(3, "optimizer") == zero3(COUNT_7B, 0, 8, cpu_offload_params=False)[1]
    assert states(3, "all") == zero3(COUNT_7B, 0, 8)[1]


@pytest.mark.parametrize(
    ("changes", "copies"),
    [
        ({"objective": "dpo"}, 2),
        ({"objective": "dpo", "lora.rank": 8}, 1),
        ({"objective": "dpo", "lora.rank": 8, "lora.base_4bit": True}, 0.31),
        ({"objective": "grpo", "grpo.kl_coef": 0}, 1),
        ({"objective": "grpo", "grpo.reward_model": "big"}, 2.98),
        ({"objective": "ppo", "ppo.reward_model": "big"}, 3.96),
    ],
)
def test_every_model_of_an_objective_is_held(tmp_path, changes, copies):
    weights = option(with_model(tmp_path), changes).estimate.device["weights"]
    assert weights / (2 * COUNT_7B) == pytest.approx(copies, abs=0.005)


def test_auto_takes_the_largest_pass_that_fits_and_samples_fewer_prompts_at_once(tmp_path):
    changes = {"train.batch_size": 512, "lora.rank": 8}
    with_model(tmp_path)
    passes = [option(tmp_path, changes, gib=gib) for gib in (24, 48, 80, 640)]
    assert [x.plan.pass_tokens for x in passes] == [1024, 4096, 8192, 16384] and all(x.fits for x in passes)
    sampling = option(tmp_path, changes | {"objective": "grpo"})
    assert sampling.fits and sampling.plan.micro_batch_size * sampling.plan.accumulation_steps == 64
    assert sampling.plan.micro_batch_size == 8


def test_training_uses_that_choice_and_warns_when_nothing_fits(tmp_path, monkeypatch):
    project = project_at(write_project(tmp_path))
    real = psutil.virtual_memory()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, memory, tokens in (("roomy", 8 * GIB, 1024), ("tight", 1, 256)):
        monkeypatch.setattr(psutil, "virtual_memory", partial(real._replace, total=memory))
        job = json.loads(create(project, name).job.read_text())
        assert job["plan"]["pass_tokens"] == tokens
        assert any("may not fit" in note for note in job["notes"]) == (name == "tight")


@pytest.mark.parametrize(
    ("settings", "machine"),
    [
        ("deepspeed: {zero_stage: 1}", "--gpus 1 --gpu-memory 8"),
        ("deepspeed: {zero_stage: 3, offload: all}\ntrain: {gradient_checkpointing: true}", "--gpus 8"),
        ("train: {batch_size: 512, micro_batch_size: 64}", "--gpus 8 --gpu-memory 24"),
        ("stages: {a: {deepspeed: {zero_stage: 0}}, b: {objective: dpo, model: 'run:a'}}", "--gpus 4"),
    ],
)
def test_the_printed_commands_work_as_pasted(run, tmp_path, settings, machine):
    (with_model(tmp_path) / "wb.yaml").write_text(f"model: big\n{settings}\n")
    commands = [line for line in run("plan", *machine.split())[1].splitlines() if "wb config set" in line]
    assert commands and all(run(*shlex.split(command)[2:])[0] == 0 for command in commands)
    plan = json.loads(run("plan", "--json", *machine.split())[1])
    assert all(stage["current"]["fits"] and not stage["commands"] for stage in [plan, *plan["stages"]])


def test_the_plan_needs_no_project_and_says_when_nothing_fits(run, tmp_path):
    (with_model(tmp_path) / "wb.yaml").unlink()
    plan = json.loads(run("plan", "--model", "big", "--gpus", "8", "--json")[1])
    by_stage = [x["device_bytes"] for x in plan["options"] if x["offload"] == "none"]
    assert plan["parameters"] == COUNT_7B and by_stage[0] >= by_stage[1] > by_stage[2] > by_stage[3]
    assert "Nothing fits" in run("plan", "--model", "big", "--gpu-memory", "1")[1]
    assert run("plan", "--model", "big", "--gpu-memory", "nan")[0] == 2
    (tmp_path / "big/config.json").write_text('{"hidden_size": "wide"}')
    assert run("plan", "--model", "big")[0] == 2


def test_a_family_that_transformers_lacks_is_counted_as_a_llama():
    config = LLAMA_7B | {"model_type": "unheard_of"}
    assert counted(config, shape_from(config)) == replace(shape_from(LLAMA_7B), exact=False)
