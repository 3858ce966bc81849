import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    Blip2Config,
    CTRLForSequenceClassification,
    GPTNeoXConfig,
    PaliGemmaConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    ShieldGemma2Config,
    T5Config,
)

from tests.families.build import save_small, small_config
from tests.families.trial import CPU, examples
from tests.projects import project_at
from workbench.config.schema import Lora
from workbench.errors import WorkbenchError
from workbench.inference.loading import _from_checkpoint
from workbench.inference.stored_model import StoredModel
from workbench.launch.preflight import check_models
from workbench.models.locate import locate_model
from workbench.nn import forward, lora
from workbench.nn.adapted import load_model
from workbench.nn.batches import collate
from workbench.nn.loading import _refuse_unfit, load_base, towers
from workbench.nn.saving import save_model
from workbench.tensors.opening import open_checkpoint


def test_models_that_see_ahead_are_refused():
    for config in (BertConfig(), T5Config(), PaliGemmaConfig(), Blip2Config()):
        with pytest.raises(WorkbenchError, match="not a causal"):
            _refuse_unfit(config, "model", "lm")
    _refuse_unfit(GPTNeoXConfig(), "model", "lm")


@pytest.mark.parametrize("head", ["lm", "score"])
def test_an_image_classifier_is_refused_as_one(head):
    with pytest.raises(WorkbenchError, match="classifies images"):
        _refuse_unfit(ShieldGemma2Config(), "model", head)


def test_layers_that_the_config_leaves_out_are_not_dropped_silently(tmp_path):
    (tmp_path / "wb.yaml").write_text("model: tiny")
    config = Path(locate_model(project_at(tmp_path))) / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 1'))
    with pytest.raises(WorkbenchError, match=r"more layers .* model\.layers\.1\."):
        load_model(str(config.parent), "fp32")


def test_a_reward_adapter_that_lost_its_head_does_not_score_everything_zero(tmp_path):
    base = load_model(locate_model(project_at(tmp_path, {"model": "tiny"})), "fp32", "score")
    lora.with_new_adapter(base, Lora(rank=2)).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if ".score." not in name}, file)
    with pytest.raises(WorkbenchError, match=r"missing, such as .*score\.weight"):
        load_model(str(file.parent), "fp32", "classifier")


def test_an_adapter_whose_start_rewrites_the_base_is_its_own_reference(tmp_path):
    name, ids = locate_model(project_at(tmp_path, {"model": "tiny"})), torch.arange(9)[None]
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights="pissa")
    saved = peft.get_peft_model(load_model(name, "fp32"), config)
    saved.save_pretrained(tmp_path / "adapter")
    loaded = lora.with_saved_adapter(load_model(name, "fp32"), str(tmp_path / "adapter"), keep_reference=True)
    torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)
    with lora.as_reference(loaded):
        torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)


IDS = torch.arange(5, 17)[None]


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_the_towers_are_the_weights_that_text_gives_no_gradient(tmp_path, family):
    model = load_base(str(save_small(family, tmp_path)), "fp32")
    model(input_ids=IDS, labels=IDS).loss.backward()
    unreached = {name for name, weight in model.named_parameters() if weight.grad is None}
    assert unreached
    assert unreached == towers(model) & dict(model.named_parameters()).keys()


def test_an_adapter_of_the_text_only_class_is_loaded_in_it(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(str(save_small("qwen3_5", tmp_path / "base")))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    merged = load_model(str(tmp_path / "adapter"), "fp32")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["granite", "llama4", "qwen2_5_vl", "ctrl"])
def test_a_family_with_no_classifier_scores_its_last_hidden_state_and_reloads(tmp_path, family):
    base = str(save_small(family, tmp_path / "base"))
    model = load_base(base, "fp32", "score")
    torch.nn.init.normal_(model.score.weight)
    save_model(model, tmp_path / "saved", None, AutoTokenizer.from_pretrained(base), [])
    hidden = load_base(base, "fp32")(input_ids=IDS, output_hidden_states=True).hidden_states[-1]
    reloaded = load_base(str(tmp_path / "saved"), "fp32", "classifier")
    torch.testing.assert_close(reloaded(IDS).logits, model.score(hidden[:, -1]))
    stored, saved = (load_file(tmp_path / x / "model.safetensors").keys() for x in ("base", "saved"))
    assert saved == {name for name in stored if "lm_head" not in name} | {"score.weight"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["modernbert-decoder", "bart", "roberta", "kosmos-2.5", "nemo_speechlm", "nemotron_h_omni"]
)
def test_a_family_with_an_unusual_head_scores_a_batch_as_its_saved_model_scores_each_text(tmp_path, family):
    base = str(save_small(family, tmp_path / "base", **({"is_decoder": True} if family == "roberta" else {})))
    model = load_base(base, "fp32", "score")
    torch.nn.init.normal_(model.score.weight)
    scores = forward.scores(model, collate(list(examples()), CPU))
    save_model(model, tmp_path / "saved", None, PreTrainedTokenizerFast.from_pretrained(base), [])
    reloaded = load_base(str(tmp_path / "saved"), "fp32", "classifier")
    each = [reloaded(torch.tensor(example.input_ids)[None]).logits for example in examples()]
    torch.testing.assert_close(scores, torch.cat(each), rtol=1e-4, atol=1e-4)


def test_a_classifier_with_no_score_layer_keeps_its_class(tmp_path):
    CTRLForSequenceClassification(small_config("ctrl", num_labels=1)).save_pretrained(tmp_path)
    assert type(load_base(str(tmp_path), "fp32", "classifier")) is CTRLForSequenceClassification
    with pytest.raises(WorkbenchError, match="cannot score every position"):
        load_base(str(tmp_path), "fp32", "score")


@pytest.mark.parametrize(("switch", "expected"), [(None, False), ("no", False), ("yes", True)])
def test_kernels_are_fetched_only_if_the_user_asks(tmp_path, monkeypatch, switch, expected):
    project = project_at(tmp_path, {"model": "tiny"})
    name, real, asked = locate_model(project), PreTrainedModel.from_pretrained.__func__, []

    def recording(kind, *arguments, use_kernels, **options):
        asked.append(use_kernels)
        return real(kind, *arguments, use_kernels=False, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(recording))
    monkeypatch.setattr("workbench.inference.loading.open_masters", open_checkpoint)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if switch:
        monkeypatch.setenv("USE_HUB_KERNELS", switch)
    load_base(name, "fp32")
    _from_checkpoint(StoredModel("checkpoint", project, name), Path(name), "fp32", "lm", {})
    assert asked == [expected, expected]


def quantised(root, method):
    folder = Path(locate_model(project_at(root, {"model": "tiny"})))
    config = json.loads((folder / "config.json").read_text())
    copy = shutil.copytree(folder, root / method)
    (copy / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
    return str(copy)


@pytest.mark.parametrize(
    ("method", "settings", "reason"),
    [
        ("gptq", {}, "stored in gptq, and cannot be unpacked"),
        (
            "fp8",
            {"lora.rank": 2, "lora.base_4bit": True},
            "stored in fp8, which transformers cannot quantise",
        ),
    ],
)
def test_what_a_stored_format_does_not_allow_is_refused_before_training(tmp_path, method, settings, reason):
    model = quantised(tmp_path, method)
    with pytest.raises(WorkbenchError, match=reason):
        check_models(project_at(tmp_path, {"model": model} | settings), {"model": model})


@pytest.mark.parametrize(("method", "fix"), [("gptq", "gptqmodel optimum"), ("awq", "gptqmodel")])
def test_a_format_whose_reader_is_missing_names_the_packages(tmp_path, monkeypatch, method, fix):
    monkeypatch.setattr("workbench.models.quantization.find_spec", lambda _: None)
    with pytest.raises(WorkbenchError, match="gptqmodel is not installed") as refusal:
        load_base(quantised(tmp_path, method), "fp32")
    assert refusal.value.fix == f"Run `pip install {fix}`."


def test_codes_of_an_unknown_format_are_not_read_as_weights(tmp_path):
    with pytest.raises(WorkbenchError, match="stored in exl3, which transformers cannot read"):
        load_base(quantised(tmp_path, "exl3"), "fp32")


@pytest.mark.parametrize(("switch", "is_allowed"), [(None, False), ("NO", False), ("yes", True)])
def test_kernels_come_from_the_hub_only_when_asked(tmp_path, monkeypatch, switch, is_allowed):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if switch:
        monkeypatch.setenv("USE_HUB_KERNELS", switch)
    save_small("llama", tmp_path / "llama")
    real, asked = AutoModelForCausalLM.from_pretrained, []

    def from_pretrained(*arguments, use_kernels, **options):
        asked.append(use_kernels)
        return real(*arguments, use_kernels=False, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)
    load_base(str(tmp_path / "llama"), "fp32")
    assert asked == [is_allowed]
