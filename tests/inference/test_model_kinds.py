"""Multimodal models, quantised ones and those with no classifier class: trained, resumed and exported."""

import contextlib
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from tests.families.build import save_small, small_config
from tests.inference.stored_formats import WRITERS, write_int8, write_split_nf4
from tests.inference.support import CHATS, IDS, PAIRS, load, tokens, turns, write_rows
from tests.projects import create, project_at, write_project
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from workbench.commands.starting import Start
from workbench.inference.checkpoints import open_masters
from workbench.launch.cluster import Cluster
from workbench.nn.four_bit import keep_layout
from workbench.runs.checkpoints import Manifest
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader

pytestmark = pytest.mark.slow

COMMON = {
    "data.eval_fraction": 0.25,
    "train.steps": 2,
    "train.lr": 0.01,
    "train.warmup": 0,
    "train.weight_decay": 0.1,
    "train.schedule": "constant",
}
ZERO3 = {"deepspeed.zero_stage": 3, "deepspeed.overrides": REALLY_PARTITIONED}
LORA = {"lora.rank": 2}
REWARD = {"objective": "reward", "data.train": "pairs.jsonl", "model": "gemma4"}
RESUMED = {
    "qwen": {"model": "qwen3_5"} | ZERO3,
    "gemma": {"model": "gemma3", "dtype": "bf16"},
    "reward": REWARD | ZERO3,
}
RUNS = {
    **RESUMED,
    **{f"stopped-{name}": settings for name, settings in RESUMED.items()},
    "lora-reward": REWARD | LORA,
    "nf4-reward": REWARD | LORA | {"model": "nf4"},
    **{f"lora-{name}": {"model": name} | LORA for name in WRITERS},
    "lora-int8": {"model": "int8"} | LORA,
    "lora-split": {"model": "split"} | LORA,
    "all-split": {"model": "split"},
    "all-split-plain": {"model": "split-plain"},
    "ctrl-reward": REWARD | LORA | {"model": "ctrl"},
    "modernbert-reward": REWARD | ZERO3 | {"model": "modernbert-decoder"},
    "all-nf4": {"model": "nf4"} | ZERO3,
    "all-nf4-plain": {"model": "nf4-plain"},
    "stopped-mxfp4": {"model": "mxfp4"} | ZERO3,
}
PPO = {"objective": "ppo", "model": "gemma4", "ppo": {"reward_model": "run:reward", "max_new_tokens": 3}}
PROCESSOR = '{"image_processor_type": "SiglipImageProcessor"}'
UNTOUCHED = ("vision_tower.", "multi_modal_projector.", "visual.", "mtp.")


def weights(folder):
    return load_file(folder / "model.safetensors")


def finished(attempts, root, **options):
    readers = train_all(attempts, root, **options)
    assert not {name: reader.outcome.error for name, reader in readers.items() if reader.outcome.error}
    return readers


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("kinds"), CHATS)
    write_rows(root / "pairs.jsonl", PAIRS)
    for family in ("qwen3_5", "gemma3", "gemma4"):
        (save_small(family, root / family) / "preprocessor_config.json").write_text(PROCESSOR)
    for family in ("ctrl", "modernbert-decoder"):
        save_small(family, root / family)
    config = small_config("gemma4")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 8}
    config.vision_config = transformers.Gemma4VisionConfig(**sizes, head_dim=8, use_clipped_linears=True)
    transformers.Gemma4ForConditionalGeneration(config).save_pretrained(root / "gemma4")
    with_prediction = weights(root / "qwen3_5") | {"mtp.fc.weight": torch.randn(4, 4)}  # as it is published
    save_file(with_prediction, root / "qwen3_5/model.safetensors", {"format": "pt"})
    for name, write in (WRITERS | {"int8": write_int8, "split": write_split_nf4}).items():
        write(root / name)
    attempts = [create(project_at(root, COMMON | own), name) for name, own in RUNS.items()]
    finished(attempts, root, faults={name: Faults(stop_at=1) for name in RUNS if name.startswith("stopped")})
    with contextlib.chdir(root):
        resumed = [Start.of([], f"resumed-{name}", f"stopped-{name}").attempt(Cluster()) for name in RESUMED]
    finished([*resumed, create(project_at(root, COMMON | PPO | ZERO3), "ppo")], root)
    return root


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_a_multimodal_model_keeps_its_class_names_processor_and_towers(root, run, tmp_path, name):
    base = root / RESUMED[name]["model"]
    run(root, "export", name, tmp_path / "end", "--dtype", "fp32")
    run(root, "export", f"stopped-{name}", tmp_path / "checkpoint")
    before = weights(base)
    for folder in (root / "runs" / name / "model", tmp_path / "end", tmp_path / "checkpoint"):
        after = weights(folder)
        assert after.keys() == before.keys()
        same = {key for key in before if after[key].dtype == torch.float32 and after[key].equal(before[key])}
        assert same == {key for key in before if any(part in key for part in UNTOUCHED)}
        architectures = [json.loads((x / "config.json").read_text())["architectures"] for x in (base, folder)]
        assert architectures[0] == architectures[1]
        assert (folder / "preprocessor_config.json").read_text() == PROCESSOR
    trained = open_masters(root / "runs" / name / "checkpoints/step-2").tensors
    assert not [key for key in trained if any(part in key for part in UNTOUCHED)]


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_ends_with_the_same_weights(root, name):
    whole, resumed = (weights(root / "runs" / x / "model") for x in (name, f"resumed-{name}"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("name", WRITERS)
def test_a_quantised_base_takes_lora_chat_and_export(root, run, tmp_path, name):
    plain = load(root / f"{name}-plain")
    before = plain(IDS).logits
    adapted = peft.PeftModel.from_pretrained(plain, root / f"runs/lora-{name}/model")
    run(root, "export", f"lora-{name}", tmp_path / "out")
    exported = load(tmp_path / "out")
    assert not hasattr(exported.config, "quantization_config")
    torch.testing.assert_close(exported(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4)
    assert (exported(IDS).logits - before).abs().max() > 0.01
    assert_first_token(run, root, f"lora-{name}", adapted)
    loss = run(root, "eval", f"lora-{name}", "--json")["loss"]
    assert loss == pytest.approx(last_evaluation(root, f"lora-{name}"), rel=1e-5)


def test_an_8_bit_base_takes_lora_chat_and_export(root, run, tmp_path):
    adapted = peft.PeftModel.from_pretrained(load(root / "int8-plain"), root / "runs/lora-int8/model")
    run(root, "export", "lora-int8", tmp_path / "out")
    torch.testing.assert_close(load(tmp_path / "out")(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4)
    assert_first_token(run, root, "lora-int8", adapted)
    # In training, bitsandbytes also rounds each layer's input to 8 bits.
    loss = run(root, "eval", tmp_path / "out", "--set", "data.eval_fraction=0.25", "--json")["loss"]
    assert loss == pytest.approx(last_evaluation(root, "lora-int8"), rel=5e-3)


def assert_first_token(run, root, name, model):
    [reply] = run(root, "chat", name, "--prompt", "say 1", "--max-new-tokens", "1", "--json")["answers"]
    assert reply["answer_ids"] == [int(model(torch.tensor([reply["prompt_ids"]])).logits[0, -1].argmax())]


def test_llama4s_quantised_experts_are_joined_again_after_merging_and_for_training(root, run, tmp_path):
    auto = transformers.AutoModelForImageTextToText
    adapted = peft.PeftModel.from_pretrained(
        auto.from_pretrained(root / "split"), root / "runs/lora-split/model"
    )
    assert any(".experts.0." in name for name in adapted.base_model.targeted_module_names)
    run(root, "export", "lora-split", tmp_path / "out")
    exported = load(tmp_path / "out", auto)
    keep_layout(adapted)
    torch.testing.assert_close(exported(IDS).logits, adapted(input_ids=IDS).logits, rtol=0, atol=1e-4)
    assert_first_token(run, root, "lora-split", exported)
    trained, twin = (weights(root / "runs" / name / "model") for name in ("all-split", "all-split-plain"))
    torch.testing.assert_close(trained, twin)


@pytest.mark.parametrize("name", ["ctrl-reward", "modernbert-reward"])
def test_a_family_whose_classifier_has_no_score_layer_is_a_reward_model(root, run, tmp_path, name):
    run(root, "export", name, tmp_path / "out")
    own, exported = (
        run(root, "eval", model, "--data", "pairs.jsonl", "--json")["margin"]
        for model in (name, tmp_path / "out")
    )
    assert own > 1e-3
    assert exported == pytest.approx(own, rel=1e-3)
    in_training = RunReader(Run(root / "runs" / name)).last("eval_margin")
    assert run(root, "eval", name, "--json")["margin"] == pytest.approx(in_training, rel=1e-3)


def last_evaluation(root, name):
    return Manifest.read(root / "runs" / name / "checkpoints/step-2").eval_loss


def test_all_weights_of_a_quantised_base_train_as_those_of_its_twin(root, run, tmp_path):
    assert last_evaluation(root, "all-nf4") == pytest.approx(last_evaluation(root, "all-nf4-plain"), rel=1e-4)
    assert not hasattr(load(root / "runs/all-nf4/model").config, "quantization_config")
    run(root, "export", "stopped-mxfp4", tmp_path / "out")
    twin, trained = weights(root / "mxfp4-plain"), weights(tmp_path / "out")
    torch.testing.assert_close(trained, twin, rtol=0, atol=0.02)  # one step of Adam, and of weight decay


@pytest.mark.parametrize("name", ["reward", "lora-reward", "stopped-reward", "nf4-reward"])
def test_a_reward_model_is_read_by_plain_transformers_as_the_manual_says(root, run, tmp_path, name):
    out = tmp_path / "out"
    run(root, "export", name, out)
    body, head = AutoModel.from_pretrained(out), weights(out)["score.weight"]
    tokenizer = AutoTokenizer.from_pretrained(out)

    def score(row, side):
        ids = torch.tensor([tokens(tokenizer, turns(row["prompt"], row[side]))])
        return (head @ body(input_ids=ids).last_hidden_state[0, -1]).item()

    margin = sum(score(row, "chosen") - score(row, "rejected") for row in PAIRS) / len(PAIRS)
    assert margin > 1e-3
    for model in (name, out):
        result = run(root, "eval", model, "--data", "pairs.jsonl", "--json")
        assert result["margin"] == pytest.approx(margin, rel=1e-3)


def test_such_a_reward_model_rewards_a_policy_and_starts_its_critic(root):
    assert transformers.Gemma4Config not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    assert f"the critic starts from {root}/runs/reward/model" in (root / "many-0.log").read_text()
    base = weights(root / "gemma4")
    for name in ("ppo", "reward"):
        trained = weights(root / "runs" / name / "model")
        moved = {key for key in base if not trained[key].equal(base[key])}
        assert "model.language_model.embed_tokens.weight" in moved
        assert {key for key in base if "vision" in key} <= base.keys() - moved
        assert any("vision_tower" in key for key in trained)
