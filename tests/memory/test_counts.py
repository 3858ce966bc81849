"""The plan's counts against published figures, and against models that really are built and loaded."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests.cli import call
from tests.families.build import CLASSES, POPULAR, save_small
from tests.projects import project_at
from workbench.memory.networks import workload_of
from workbench.nn import adapted

GEMMA_3_4B = {  # all the sizes that Google's config.json states
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024,
    },
    "vision_config": {
        "model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304,
        "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14, "vision_use_head": False,
        "image_size": 896,
    },
}  # fmt: skip
QWEN3_30B = {
    "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144, "moe_intermediate_size": 768,
    "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936, "max_position_embeddings": 40960,
}  # fmt: skip
QWEN3_30B_EXPERTS = 48 * 128 * 3 * 2048 * 768
LLAMA = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 3,
    "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1000, "max_position_embeddings": 512,
}  # fmt: skip
NEW_TOKENS = [f"new{number}" for number in range(80)]  # more than a small model has spare rows for


def write(root, config=None, name="big"):
    (root / "wb.yaml").write_text("model: big\ndtype: bf16\n")
    if config:
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
    return root


def flags(changes):
    return [part for key, value in changes.items() for part in ("--set", f"{key}={value}")]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()  # what the test's own models have printed
        return call(monkeypatch, capsys, tmp_path, "config", "plan", "--gpus", "8", *arguments)

    return run


@pytest.fixture
def plan(run):
    def plan(changes=None):
        status, output, *errors = run("--json", *flags(changes or {}))
        assert status == 0, errors
        return json.loads(output)

    return plan


def counts(document):
    return document["parameters"], document["trained_parameters"], document["exact"]


def loaded(root, changes):
    """The model with its weights, as a worker loads it."""
    settings = project_at(root, changes).settings
    source = str(root / settings.model)
    return adapted.load_for_run(source, "fp32", settings.spec.head, settings, False, settings.lora.rank > 0)


def trainable(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def test_googles_sparse_config_gives_the_published_size_with_the_tower_frozen(tmp_path, plan):
    write(tmp_path, GEMMA_3_4B)
    assert counts(plan()) == (4_300_079_472, 3_880_263_168, True)


def test_a_launch_sizes_sparse_configs_without_torch(tmp_path):
    write(write(tmp_path, GEMMA_3_4B), {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-M"}, "n")
    script = """
import sys
from pathlib import Path
from workbench.config.project import Project
from workbench.memory.networks import workload_of
from workbench.models.lazy_transformers import forgo_torch
forgo_torch()
for name in ("big", "n"):
    shape = workload_of(Project(Path(sys.argv[1])), f"{sys.argv[1]}/{name}").policy.shape
    print(shape.vocabulary, shape.layers, shape.positions)
print("torch" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == ["262208 34 131072", "131072 5 4096", "False"]


def test_the_block_size_is_capped_by_a_context_length_that_is_left_out(tmp_path, plan):
    write(tmp_path, {key: value for key, value in LLAMA.items() if key != "max_position_embeddings"})
    assert plan({"data.block_size": 9000})["block_size"] == transformers.LlamaConfig().max_position_embeddings


def test_adapted_experts_are_counted_and_autograd_keeps_a_copy_of_them(tmp_path, plan):
    changes = {"lora.rank": 16, "data.block_size": 2, "train.micro_batch_size": 1}
    write(tmp_path, QWEN3_30B)
    document = plan(changes)
    assert counts(document) == (30_532_122_624, 996_507_648, True)
    layer = 2 * QWEN3_30B_EXPERTS / 48
    for option in document["options"]:  # every layer keeps its copy
        assert option["parts"]["activations"] == pytest.approx(48 * layer, rel=0.001)
    for option in document["other_options"]:  # one layer is recomputed, and has a copy and its gradient
        parts = option["parts"]
        assert option["device_bytes"] - parts["weights"] - parts["optimizer"] > 2 * layer
        if option["zero_stage"] < 3 and option["offload"] == "none":  # the others peak outside that pass
            assert parts["activations"] == pytest.approx(2 * layer, rel=0.001)
    # A launch has no torch, and leaves out only the routers' adapters.
    by_formula = workload_of(project_at(tmp_path, changes)).policy.counts
    assert (by_formula.adapted_experts, by_formula.exact) == (QWEN3_30B_EXPERTS, False)
    assert by_formula.trained == 996_507_648 - 48 * 16 * (2048 + 128)


def test_a_target_that_matches_nothing_is_refused_as_in_training(tmp_path, run):
    write(tmp_path, LLAMA)
    status, *output = run(*flags({"lora.rank": 4, "lora.targets": ["q_proj", "v_prog"]}))
    assert status == 2 and "Did you mean v_proj?" in "".join(output)


def test_a_reward_model_keeps_all_its_classes(tmp_path, plan):
    judge = LLAMA | {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate("abc"))}
    write(write(tmp_path, LLAMA), judge, "judge")
    real = transformers.LlamaForSequenceClassification(
        transformers.LlamaConfig.from_pretrained(tmp_path / "judge")
    )
    document = plan({"objective": "grpo", "grpo.reward_model": "judge", "grpo.reward_label": "a"})
    assert {"role": "reward model", "parameters": real.num_parameters(), "trained": 0} in document["models"]


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*\.[01]\.self_attn\.q_proj", "use_dora": True},
        {"target_modules": ["up_proj", "v_proj"], "rank_pattern": {"v_proj": 2}, "layers_to_transform": [1]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "bias": "all"},
    ],
    ids=["a pattern and DoRA", "ranks and layers", "a head and biases"],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_saved_adapter_is_counted_with_its_own_options(tmp_path, plan, options, is_tied):
    import peft

    base = save_small("qwen2", write(tmp_path) / "base", tie_word_embeddings=is_tied)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    size = model.num_parameters()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        weight.data += weight.requires_grad
    model.save_pretrained(tmp_path / "big")
    assert counts(plan({"lora.rank": 4})) == (size, trainable(model), True)
    merged = loaded(tmp_path, {}).num_parameters()  # a head that was trained apart is tied no longer
    assert counts(plan()) == (merged, merged, True)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"lora.dropout": 0.1, "lora.rslora": True}),
        ("llama", {"lora.dora": True}),
        ("llama", {"lora.targets": ["q_proj", "embed_tokens", "lm_head"]}),
        ("gemma3_text", {"lora.modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("qwen3_moe", {"lora.experts": False}),
        ("gpt_oss", {"lora.targets": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("llama", {"data.add_tokens": NEW_TOKENS}),
        ("gemma3_text", {"data.add_tokens": NEW_TOKENS}),
        ("gemma3_text", {"data.add_tokens": NEW_TOKENS, "lora.rank": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_each_option_of_lora_and_added_tokens_are_counted(tmp_path, plan, family, changes):
    changes = {"lora.rank": 4} | changes
    save_small(family, write(tmp_path) / "big")
    base, model = loaded(tmp_path, changes | {"lora.rank": 0}), loaded(tmp_path, changes)
    document = plan(changes)
    assert counts(document) == (base.num_parameters(), trainable(model), True)
    assert document["current"]["parts"]["weights"] == 2 * sum(weight.numel() for weight in model.parameters())


def test_added_tokens_are_not_counted_exactly_without_a_tokenizer(tmp_path, plan, run):
    write(tmp_path, LLAMA)
    assert not plan({"data.add_tokens": ["x"]})["exact"]
    assert "Not exact" in run("--set", "data.add_tokens=[x]")[1]


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_base_that_loading_unpacks_takes_the_memory_of_an_ordinary_one(tmp_path, plan, run, method):
    write(write(tmp_path, LLAMA | {"quantization_config": {"quant_method": method}}), LLAMA, "plain")
    unpacked, plain = plan({"lora.rank": 4}), plan({"lora.rank": 4, "model": "plain"})
    for key in ("options", "other_options"):
        assert [option["parts"] for option in unpacked[key]] == [option["parts"] for option in plain[key]]
    # Each of the eight ranks unpacks a copy of its own, where they would share a memory-mapped file.
    assert unpacked["current"]["host_bytes"] == 8 * plain["current"]["host_bytes"]
    assert f"stored in {method}, and is unpacked to bf16" in run()[1]
    assert run(*flags({"lora.rank": 4, "lora.base_4bit": True}))[0] == 2


@pytest.mark.parametrize("options", [{}, {"llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn"]}])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_base_stored_in_4_bits_takes_what_bitsandbytes_holds(tmp_path, plan, family, options):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    base = save_small(family, write(tmp_path) / "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.bfloat16, device_map={"": "cpu"}, quantization_config=quantization
    )
    model.save_pretrained(tmp_path / "big")
    scales = [weight.quant_state.absmax for weight in model.parameters() if hasattr(weight, "quant_state")]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *scales))

    def weights(changes):
        return plan(changes)["current"]["parts"]["weights"]

    adapter = 2 * plan({"lora.rank": 4})["trained_parameters"]
    assert weights({"lora.rank": 4}) == held + adapter
    for unpacking in ({}, {"lora.rank": 4, "deepspeed.zero_stage": 3}):
        assert weights(unpacking) == weights(unpacking | {"model": "plain"})


@pytest.mark.slow
@pytest.mark.parametrize("family", POPULAR)
def test_a_config_that_states_only_its_family_has_the_size_of_the_published_class(tmp_path, plan, family):
    write(tmp_path, {"model_type": family, "architectures": [CLASSES[family]]})
    with torch.device("meta"):
        model = getattr(transformers, CLASSES[family])(transformers.CONFIG_MAPPING[family]())
    parameters, _, is_exact = counts(plan())
    assert (parameters, is_exact) == (model.num_parameters(), True)


@pytest.mark.slow
@pytest.mark.parametrize("family", POPULAR)
def test_the_plan_trains_what_a_run_trains(tmp_path, plan, family):
    save_small(family, write(tmp_path) / "big")
    model = loaded(tmp_path, {})
    tokens = torch.arange(16)[None]
    model(input_ids=tokens, use_cache=False).logits.sum().backward()
    reached = sum(weight.numel() for weight in model.parameters() if weight.grad is not None)
    assert counts(plan()) == (model.num_parameters(), reached, True)
    for changes in ({"lora.rank": 4}, {"lora.rank": 4, "objective": "reward", "lora.experts": True}):
        assert counts(plan(changes))[1:] == (trainable(loaded(tmp_path, changes)), True)
