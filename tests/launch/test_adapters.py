"""What a launch says of adapters, experts and untrained tokens, and what it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.cli import call
from tests.families.build import save_small
from tests.nn.peft_adapters import save_adapter, save_base
from tests.projects import SETTINGS, project_at, write_project
from tests.worker.post import case, write_post_training_project
from workbench.commands import staging
from workbench.config.document import Document
from workbench.config.project import build_stages
from workbench.config.schema import Lora
from workbench.data.dataset import reopen_dataset
from workbench.errors import WorkbenchError
from workbench.launch.adapters import check_adapters
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchSpec
from workbench.launch.prepare import resolve_inputs
from workbench.models.adapters import read_adapter_config, recorded_base_digest
from workbench.nn import lora
from workbench.nn.loading import load_base

END, ADDED = 256, 261


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("adapters"))
    save_base(root / "base", True)
    for kind in ("dora", "bias", "both-ends-kept-tied"):
        save_adapter(root / "base", kind, root / kind)
    for family in ("qwen3_moe", "gpt_oss"):
        save_small(family, root / family)
    for name, source in (("zero", 0), ("twins", None)):
        file = shutil.copytree(root / "terse", root / name) / "model.safetensors"
        weights = {key: weight.clone() for key, weight in load_file(file).items()}
        weights["lm_head.weight"][END] = weights["lm_head.weight"][260] if source is None else source
        save_file(weights, file, {"format": "pt"})
    return root


def findings(root, objective="sft", **settings):
    project = project_at(root, case(objective, **{"lora__rank": 2} | settings))
    return resolve_inputs(LaunchSpec(project, None), Cluster()).findings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "dora", "lora__rank": 0}, "merged into the base, and all weights are trained"),
        ({"model": "dora"}, "trained with dropout 0.1, and now has 0.0"),
        ({"model": "dora", "lora__modules_to_save": ["norm"]}, "has no effect"),
        ({"objective": "dpo", "lora__dropout": 0.1}, "the adapter's dropout is off under dpo"),
        ({"model": "qwen3_moe"}, "every expert gets an adapter"),
        ({"model": "qwen3_moe", "lora__targets": ["q_proj"]}, "experts get no adapter"),
        ({"model": "qwen3_moe", "lora__dora": True}, "experts get no adapter, since"),
        ({"model": "gpt_oss"}, "experts get no adapter"),
    ],
)
def test_what_the_settings_do_not_show_is_said(root, settings, words):
    assert [finding for finding in findings(root, **settings) if words in finding.message]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "bias", "objective": "dpo"}, "move the reference"),
        ({"model": "both-ends-kept-tied"}, "would part them"),
        ({"model": "dora", "data__add_tokens": ["<a>"]}, "no rows for new tokens"),
        ({"model": "gpt_oss", "lora__experts": True, "lora__dora": True}, "lora.dora: .*adapter of experts"),
    ],
)
def test_what_cannot_be_trained_is_refused(root, settings, words):
    with pytest.raises(WorkbenchError, match=words):
        findings(root, **settings)


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"model": "zero"}, True),
        ({"model": "twins"}, True),
        ({"model": "terse"}, False),
        ({"model": "zero", "lora__rank": 0}, False),
        ({"model": "zero", "lora__targets": ["q_proj", "lm_head"]}, False),
        ({"model": "zero", "data__add_tokens": ["<|end|>"]}, False),
    ],
)
def test_an_untrained_stop_token_is_warned_of_unless_it_is_learnt(root, settings, warns):
    fixes = [finding.fix for finding in findings(root, **settings) if finding.code == "untrained-tokens"]
    assert fixes == ['To train them, set data.add_tokens to ["<|end|>"].'] * warns


def test_the_data_may_spell_out_an_added_token(root):
    (root / "marked.jsonl").write_text((json.dumps({"prompt": "q<a>", "completion": "a"}) + "\n") * 4)
    found = findings(root, data__train="marked.jsonl", data__add_tokens=["<a>"])
    assert "special" not in [finding.code for finding in found]


def test_a_replaced_base_is_refused_and_can_be_named_for_an_export(root, tmp_path, monkeypatch, capsys):
    base = shutil.copytree(root / "base", tmp_path / "base")
    wrapped = lora.with_new_adapter(AutoModelForCausalLM.from_pretrained(base), Lora(rank=2))
    with torch.no_grad():
        for name, weight in wrapped.named_parameters():
            weight += 0.1 * ("lora_B" in name)
    lora.save_adapter(wrapped, tmp_path / "adapter", None)
    findings(root, model=str(tmp_path / "adapter"))

    shutil.rmtree(base)
    code, _, errors = call(
        monkeypatch, capsys, root, "export", tmp_path / "adapter", tmp_path / "out", "--model", "base"
    )
    assert (code, "warning" in errors) == (0, False), errors
    ids = torch.arange(9)[None]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported(ids).logits, wrapped(ids).logits, atol=1e-4, rtol=1e-4)

    save_base(base, True, seed=1)
    with pytest.raises(WorkbenchError, match="differ from those that the adapter"):
        findings(root, model=str(tmp_path / "adapter"))


def test_a_run_under_way_may_go_on_with_an_adapter_that_a_new_run_may_not(root):
    project = project_at(root, case("dpo", lora__rank=2, model="bias"))
    with pytest.raises(WorkbenchError, match="move the reference"):
        check_adapters(project, {"model": str(root / "bias")})
    assert check_adapters(project, {"model": str(root / "bias")}, is_under_way=True) is None


def test_an_adapter_beside_a_models_weights_cannot_name_a_module_to_import(root, tmp_path):
    folder = shutil.copytree(root / "base", tmp_path / "both")
    config = json.loads((root / "dora/adapter_config.json").read_text()) | {"megatron_config": {"a": 1}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(WorkbenchError, match="has megatron_config"):
        load_base(str(folder), "fp32")


def test_an_adapters_base_is_that_of_its_runs_last_attempt(tmp_path):
    for number, digest in enumerate(["abandoned", "trained on"], 1):
        (tmp_path / f"attempts/{number}").mkdir(parents=True)
        job = {"extras": {"frozen": {"model": {"weights": digest}}}}
        (tmp_path / f"attempts/{number}/job.json").write_text(json.dumps(job))
    assert recorded_base_digest(str(tmp_path / "model")) == "trained on"


def test_a_later_stage_has_the_earlier_ones_tokens_and_its_adapter_can_take_no_more(tmp_path):
    def stages(**later):
        own = {"a": {"data": {"add_tokens": ["<a>"]}}, "b": {"model": "run:a", **later}}
        return build_stages(tmp_path, Document(json.dumps({"lora": {"rank": 2}, "stages": own}), "wb.yaml"))

    more = {"add_tokens": ["<b>"]}
    assert stages()["b"].settings.data.add_tokens == ["<a>"]
    assert stages(data=more, lora={"rank": 0})["b"].settings.data.add_tokens == ["<a>", "<b>"]
    with pytest.raises(WorkbenchError, match="no rows for new tokens"):
        stages(data=more)


@pytest.mark.parametrize(
    ("model", "first", "outcome"),
    [
        ("qwen3_moe", {}, "refused"),
        ("gpt_oss", {"experts": True}, "refused"),
        ("gpt_oss", {"targets": ["down_proj"]}, "warned"),
        ("qwen3_moe", {"targets": ["q_proj"]}, "accepted"),
        ("qwen3_moe", {"dropout": 0.1}, "accepted"),
    ],
)
def test_a_later_stages_dropout_on_experts_is_judged_before_the_first_stage(
    root, tmp_path, monkeypatch, capsys, model, first, outcome
):
    adapted = lora.with_new_adapter(load_base(str(root / model), "fp32"), Lora(rank=2, **first))
    assert bool(adapted.active_peft_config.target_parameters) == (outcome != "accepted")
    stages = {
        "a": {"lora": first},
        "b": {"model": "run:a"},
        "c": {"model": "run:b", "lora": {"dropout": 0.1}},
    }
    settings = SETTINGS | {"model": str(root / model), "lora": {"rank": 2}, "stages": stages}
    (write_project(tmp_path) / "wb.yaml").write_text(json.dumps(settings))
    monkeypatch.setattr(staging, "start_supervisor", lambda *_: None)
    monkeypatch.setattr(staging, "start_runner", lambda *_: None)
    code, _, errors = call(monkeypatch, capsys, tmp_path, "train", "--detach")
    assert (code != 0, "adapter of experts, which stage a makes" in errors) == (outcome == "refused",) * 2, (
        errors
    )
    assert ("stage c will be refused if" in errors) == (outcome == "warned")
    assert bool(list(tmp_path.glob("runs/*-a"))) == (outcome != "refused")


def test_ppos_plain_text_has_the_added_tokens(root):
    (root / "marked.txt").write_text("one <a> two <a> " * 40)
    changes = case("ppo", data__add_tokens=["<a>"], data__block_size=16)
    project = project_at(root, changes | {"ppo": changes["ppo"] | {"pretrain_data": "marked.txt"}})
    extras = resolve_inputs(LaunchSpec(project, None), Cluster()).extras
    assert ADDED in reopen_dataset(project, extras["pretrain"]).train[0].input_ids


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"r": 8,', "is damaged: .* line 2"),
        ('"r": 8.0', "its r is 8.0, not a whole number"),
        ('"lora_alpha": "16"', "its lora_alpha is '16', not a number"),
        ('"peft_type": "lora"', "its peft_type is 'lora', and wb reads only 'LORA'"),
    ],
)
def test_a_slip_in_an_adapters_config_is_named(tmp_path, entry, message):
    (tmp_path / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "tiny",\n{entry}}}')
    with pytest.raises(WorkbenchError, match=message):
        read_adapter_config(tmp_path)
