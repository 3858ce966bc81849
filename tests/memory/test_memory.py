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
from workbench.memory.networks import workload_of
from workbench.nn.parameter_count import counted
from workbench.objectives import OBJECTIVES, REWARD_MODEL

SIZES = {
    "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 2, "vocab_size": 1000,
}  # fmt: skip
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LLAMA = {"model_type": "llama", **SIZES}
GPT2 = {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 99, "vocab_size": 500}
QWEN3 = {"model_type": "qwen3", **SIZES, "head_dim": 32}
WITH_A_FORMULA = [
    LLAMA,
    LLAMA | {"tie_word_embeddings": True, "head_dim": 16},
    {"model_type": "mistral", **SIZES},
    GPT2,
    {"model_type": "qwen2", **SIZES, "tie_word_embeddings": True},
    QWEN3,
    {"model_type": "mixtral", **SIZES, "num_local_experts": 5},
]
# The parts of a model of SIZES. Its two key-value heads are 16 wide together.
OUTSIDE_LAYERS = 2 * 1000 * 64 + 64  # the embedding, the head and the last norm
ATTENTION = 2 * 64 * 64 + 2 * 64 * 16
NORMS = 2 * 64
MLP = 3 * 64 * 112
ROUTED_MLP = 6 * 3 * 64 * 24 + 6 * 64  # the experts and their router
WITHOUT_A_FORMULA = {
    "biases": (
        LLAMA | {"attention_bias": True},
        OUTSIDE_LAYERS + 3 * (ATTENTION + 64 + 16 + 16 + 64 + NORMS + MLP),
    ),
    "default sizes": (  # transformers' own intermediate_size is 11008
        {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 9},
        2 * 9 * 64 + 64 + 4 * 64 * 64 + NORMS + 3 * 64 * 11008,
    ),
    "a shared expert with a gate": (
        {"model_type": "qwen2_moe", **SIZES, **EXPERTS, "shared_expert_intermediate_size": 40},
        OUTSIDE_LAYERS + 3 * (ATTENTION + 64 + 16 + 16 + NORMS + ROUTED_MLP + 3 * 64 * 40 + 64),
    ),
    "one dense layer": (  # queries and keys each have a norm as wide as a head
        {"model_type": "qwen3_moe", **SIZES, **EXPERTS, "mlp_only_layers": [0]},
        OUTSIDE_LAYERS + 3 * (ATTENTION + 2 * 8 + NORMS) + MLP + 2 * ROUTED_MLP,
    ),
}
LLAMA_7B = SIZES | {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 32000,
}  # fmt: skip
COUNT_7B = 6_738_415_616


def with_model(root, config=LLAMA_7B, name="big"):
    (root / name).mkdir()
    (root / name / "config.json").write_text(json.dumps(config))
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


@pytest.mark.parametrize("config", WITH_A_FORMULA, ids=lambda config: config["model_type"])
def test_the_formula_gives_the_parameters_of_the_real_model(tmp_path, config):
    shape = workload_of(project_at(with_model(tmp_path, config))).policy.shape
    assert shape.exact and shape.parameters == built(config).num_parameters()


@pytest.mark.parametrize(("config", "expected"), WITHOUT_A_FORMULA.values(), ids=list(WITHOUT_A_FORMULA))
def test_a_model_with_no_formula_is_counted_exactly(tmp_path, config, expected):
    project = project_at(with_model(tmp_path, config))
    by_formula = workload_of(project).policy.counts
    assert by_formula.exact == (by_formula.base == expected)
    counts = workload_of(project, count=counted).policy.counts
    assert counts.exact and counts.base == counts.trained == expected


@pytest.mark.parametrize(("config", "targets"), [(LLAMA, []), (QWEN3, ["v_proj"]), (GPT2, [])])
def test_an_adapter_has_the_parameters_that_peft_gives_it(tmp_path, config, targets):
    from workbench.nn.lora import with_new_adapter

    project = project_at(with_model(tmp_path, config), {"lora": {"rank": 4, "targets": targets}})
    real = with_new_adapter(built(config), project.settings.lora).get_nb_trainable_parameters()[0]
    assert workload_of(project).policy.trained_parameters == real


@pytest.mark.parametrize("config", [LLAMA, GPT2, QWEN3], ids=["llama", "gpt2", "qwen3"])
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
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    network = workload_of(project_at(with_model(tmp_path, config))).policy
    assert 80 * network.layer_bytes(dtype.itemsize, 0) == pytest.approx(kept(2) - kept(1), rel=0.03)


def test_model_states_are_deepspeeds_own_estimate(tmp_path):
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as zero3
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as zero2

    def states(stage, offload):
        changes = {"deepspeed": {"zero_stage": stage, "offload": offload}}
        parts = option(tmp_path, changes).estimate.parts
        return parts["weights"] + parts["gradients"] + parts["optimizer"]

    with_model(tmp_path)
    share = COUNT_7B // 8
    # DeepSpeed counts a 16-bit gradient too.
    assert states(2, "none") == zero2(COUNT_7B, 8, cpu_offload=False)[1] - 2 * share
    # It leaves out the fp32 sum of the gradients, which stays on the GPU.
    assert states(2, "optimizer") == zero2(COUNT_7B, 8)[1] + 4 * share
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
    weights = option(with_model(tmp_path), changes).estimate.parts["weights"]
    assert weights / (2 * COUNT_7B) == pytest.approx(copies, abs=0.005)


def test_a_critic_starts_from_the_reward_model_only_if_that_has_the_policys_vocabulary(tmp_path):
    with_model(tmp_path, LLAMA)
    for name, vocabulary, layers in (("same", 1000, 1), ("other", 999, 3)):
        with_model(tmp_path, LLAMA | {"num_hidden_layers": 1, "vocab_size": vocabulary}, name)
        project = project_at(tmp_path, {"objective": "ppo", "ppo.reward_model": name})
        critic = next(x for x in workload_of(project).networks if x.name == "critic")
        # Its head is one row of 64 in place of the 1000 rows of logits.
        assert critic.trained_parameters == 1000 * 64 + 64 + layers * (ATTENTION + NORMS + MLP) + 64


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_role_that_no_objective_has_yet_is_planned_from_its_row(run, tmp_path, monkeypatch, lora_rank):
    teacher = replace(REWARD_MODEL, name="teacher", head="lm")
    monkeypatch.setitem(OBJECTIVES, "grpo", replace(OBJECTIVES["grpo"], roles=(teacher,)))
    with_model(with_model(tmp_path, LLAMA), LLAMA_7B, "large")
    flags = ["--set", "objective=grpo", "--set", "grpo.reward_model=large", "--set", f"lora.rank={lora_rank}"]
    plan = json.loads(run("plan", "--json", "--gpus", "1", *flags)[1])
    student = OUTSIDE_LAYERS + 3 * (ATTENTION + NORMS + MLP)
    adapter = 3 * lora_rank * (2 * (64 + 64) + 2 * (64 + 16) + 3 * (64 + 112))
    assert plan["models"][1:] == [{"role": "teacher", "parameters": COUNT_7B, "trained": 0}]
    assert plan["current"]["parts"]["weights"] == 2 * (student + adapter + COUNT_7B)


def test_the_moving_average_is_an_fp32_copy_of_the_policy(tmp_path):
    with_model(tmp_path)
    off, on = (option(tmp_path, {"objective": "ppo", "ppo.ema_decay": decay}).estimate for decay in (0, 0.99))
    assert on.checkpoint_bytes - off.checkpoint_bytes == 4 * COUNT_7B
    assert on.summed_parts["buffers"] - off.summed_parts["buffers"] == 4 * COUNT_7B // 8
    assert on.device_bytes - off.device_bytes >= 4 * COUNT_7B // 8


@pytest.mark.parametrize(("objective", "sequences"), [("sft", 3), ("reward", 6), ("dpo", 6), ("grpo", 3)])
def test_only_a_pair_has_to_share_a_micro_batch(tmp_path, objective, sequences):
    changes = {"objective": objective, "train.micro_batch_size": 3, "data.block_size": 100}
    assert option(with_model(tmp_path), changes, gpus=1).estimate.micro_batch_tokens == 100 * sequences


# Llama-7B with LoRA of rank 8 in bf16, at stage 2 on 8 GPUs, by the formulas of docs/memory.md:
#   weights, gradients, optimizer   2 x 6.758e9 + 16 x 2.0e7 / 8 = 13.56e9 bytes
#   activations of a token          33 x (2 x 6 x 4096 + 2 x 5 x 4096 + 2 x 4 x 11008) = 5.880e6
#   logits of a token               12 x 32000 = 0.384e6, for at most 8,388 tokens
# So 2,048 tokens need 24.6 GiB, 4,096 need 36.5, 8,192 need 60.4 and 16,384 need 105.3. With 0.5 GiB for the
# runtime and a tenth spare, that takes GPUs of 27.9, 41.1, 67.7 and 117.6 GiB.
LORA_7B = {"train.batch_size": 512, "lora.rank": 8}


@pytest.mark.parametrize(("gib", "tokens"), [(28, 2048), (42, 4096), (68, 8192), (118, 16384)])
def test_auto_takes_the_largest_micro_batch_that_fits(tmp_path, gib, tokens):
    with_model(tmp_path)
    enough, too_small = option(tmp_path, LORA_7B, gib=gib), option(tmp_path, LORA_7B, gib=gib - 1)
    assert (enough.plan.pass_tokens, too_small.plan.pass_tokens) == (tokens, tokens // 2)
    assert enough.fits and too_small.fits


# A prompt's 8 completions of 1,024 tokens cache 8 x 1024 x 33 x 2 x 4096 x 2 = 4.43e9 bytes. A prefill takes
# 8,192 tokens at a time, in 1.47e9. Beside the 13.56e9 above, 16 prompts need 80.1 GiB. With the estimate's
# margin that is 81.1 GiB, and so a GPU of 90.7 GiB.
@pytest.mark.parametrize(("gib", "prompts"), [(90, 8), (91, 16)])
def test_auto_samples_for_as_many_prompts_as_the_cache_allows(tmp_path, gib, prompts):
    sampling = option(with_model(tmp_path), LORA_7B | {"objective": "grpo"}, gib=gib)
    assert sampling.fits
    assert (sampling.plan.micro_batch_size, sampling.plan.accumulation_steps) == (prompts, 64 // prompts)


# A completion of 1,024 + 256 tokens caches 1280 x 33 x 2 x 4096 x 2 = 0.69e9 bytes. The limit on tokens
# allows 51 of them, which with the prefill's 1.47e9 and the 13.56e9 above need a GPU of 53.2 GiB.
@pytest.mark.parametrize(("gib", "completions"), [(54, 51), (52, 25), (28, 12)])
def test_an_evaluation_generates_in_the_memory_that_training_leaves(tmp_path, gib, completions):
    with_model(tmp_path)
    plain = option(tmp_path, LORA_7B, gib=gib)
    scored = option(tmp_path, LORA_7B | {"eval.metrics": ["exact"]}, gib=gib)
    assert scored.fits
    assert scored.plan == replace(plain.plan, eval_completions=completions)


def test_a_small_micro_batch_neither_slows_an_evaluation_nor_hides_its_cache(tmp_path):
    changes = {"train.micro_batch_size": 1, "train.gradient_checkpointing": True, "eval.metrics": ["exact"]}
    scored = option(with_model(tmp_path), LORA_7B | changes, gib=80)
    assert scored.plan.eval_completions == 51
    assert sum(scored.estimate.summed_parts.values()) == pytest.approx(15.03e9 + 51 * 0.692e9, rel=0.01)
    assert scored.estimate.device_bytes > 13.56e9 + 51 * 0.69e9
    endless = option(tmp_path, LORA_7B | changes | {"eval.max_new_tokens": 200_000}, gib=80)
    assert (endless.fits, endless.plan.eval_completions) == (False, 1)


def test_long_held_out_prompts_are_completed_in_smaller_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    root = write_project(tmp_path)
    changes = {"data.eval": "eval.jsonl", "data.block_size": 512, "eval.metrics": ["exact"]}
    counts = []
    for letters in (1, 400):
        (root / "eval.jsonl").write_text(json.dumps({"prompt": "a" * letters, "completion": "b"}) + "\n")
        job = json.loads(create(project_at(root, changes), f"run-{letters}").job.read_text())
        counts.append(job["plan"]["eval_completions"])
    assert counts == [15, 6]  # 4,096 tokens, over the example with its template and 256 new ones


def test_the_best_step_takes_the_weights_alone(tmp_path):
    assert option(with_model(tmp_path), {}).estimate.model_bytes == 2 * COUNT_7B
    assert option(tmp_path, LORA_7B).estimate.model_bytes == 2 * 8 * 32 * (4 * 8192 + 3 * (4096 + 11008))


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


def test_a_family_that_transformers_lacks_is_counted_as_a_llama_and_said_to_be(run, tmp_path):
    with_model(tmp_path, LLAMA_7B | {"model_type": "unheard_of"})
    plan = json.loads(run("plan", "--json")[1])
    assert (plan["parameters"], plan["exact"]) == (COUNT_7B, False)
    text = run("plan", "--set", "lora.rank=8")[1]
    assert "about 6.7" in text and "with about 20" in text and "Not exact" in text
