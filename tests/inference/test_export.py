import json
import shutil
import signal
from functools import partial
from unittest.mock import Mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.data.model_folders import unmarked_template
from tests.inference.support import IDS, load, write_llama
from workbench import hardware
from workbench.inference import exporting, logits_check

DOWN = "model.layers.1.mlp.down_proj.weight"


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved")


def test_a_16_bit_run_gives_its_own_weights_or_its_fp32_masters(run, trained, tmp_path):
    own = run(trained, "export", "sft", tmp_path / "own", "--json")
    assert_same(weights(tmp_path / "own"), weights(trained / "runs/sft/model"))
    model = load(tmp_path / "own")
    assert (own["dtype"], model.dtype, own["parameters"]) == ("bf16", torch.bfloat16, model.num_parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight

    exact = run(trained, "export", "sft", tmp_path / "exact", "--dtype", "FLOAT32", "--json")
    masters = weights(tmp_path / "exact")
    assert_same({name: x.bfloat16() for name, x in masters.items()}, weights(tmp_path / "own"))
    assert not torch.equal(masters[DOWN], masters[DOWN].bfloat16().float())
    assert (exact["source"], exact["check"]["max_difference"]) == ("runs/sft/checkpoints/step-2", 0)

    probe = AutoTokenizer.from_pretrained(tmp_path / "own")(
        logits_check.CHECK_TEXT, return_tensors="pt"
    ).input_ids[:, :64]
    distance = (model(probe).logits - load(tmp_path / "own", dtype=torch.float32)(probe).logits).abs().max()
    assert own["check"]["max_difference"] == pytest.approx(distance.item(), rel=1e-3)


def test_the_masters_are_named_by_their_path_from_any_folder(run, trained, tmp_path):
    arguments = ["export", trained / "runs/sft", tmp_path / "out", "--dtype=fp32", "--no-check", "--json"]
    assert run(trained / "runs/sft/model", *arguments)["source"] == "../checkpoints/step-2"


def test_an_unfinished_run_gets_the_template_and_stop_token_of_training(run, copy):
    shutil.rmtree(copy / ".wb")
    run(copy, "export", "stop-at-1-sft", "deep/out")
    tokenizer, model = AutoTokenizer.from_pretrained(copy / "deep/out"), load(copy / "deep/out")
    assert tokenizer.chat_template == unmarked_template("llama3")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["</s>", "<|eot_id|>"]
    saved = torch.load(
        copy / "runs/stop-at-1-sft/checkpoints/step-1/mp_rank_00_model_states.pt", weights_only=False
    )
    assert_same(dict(model.state_dict()), dict(saved["module"]))


def test_an_adapter_is_merged_in_fp32_and_rounded_once(run, trained, tmp_path):
    run(trained, "export", "adapter", tmp_path / "out", "--dtype", "bf16")
    adapter, wanted = load_file(trained / "adapter/adapter_model.safetensors"), weights(trained / "base")
    for name in (name for name in wanted if "_proj" in name):
        a, b = (adapter[f"base_model.model.{name[:-7]}.lora_{side}.weight"] for side in "AB")
        wanted[name] = wanted[name] + 8 / 2 * (b @ a)
    assert_same(weights(tmp_path / "out"), {name: x.bfloat16() for name, x in wanted.items()})


@pytest.mark.parametrize("name", ["lora", "dpo", "ppo", "reward", "lora-reward"])
def test_a_last_checkpoint_is_the_finished_model(run, trained, tmp_path, name):
    folder = trained / "runs" / name / "model"
    auto = AutoModelForSequenceClassification if "reward" in name else AutoModelForCausalLM
    if name in ("ppo", "reward"):
        wanted = load(folder, auto)
    else:
        wanted = peft.PeftModel.from_pretrained(auto.from_pretrained(trained / "base", num_labels=1), folder)
    report = run(tmp_path, "export", folder.parent / "checkpoints", "out", "--dtype", "fp32", "--json")
    found = load(tmp_path / "out", auto)
    tolerance = 0.02 if name == "lora" else 1e-4  # its model/ is rounded to bf16
    torch.testing.assert_close(found(IDS).logits, wanted(IDS).logits, rtol=0, atol=tolerance)
    assert report["check"]["max_difference"] < 1e-4
    compared = run(tmp_path, "inspect", folder.parent, "--step", 2, "--diff", folder, "--check", "--json")
    assert {row["changed"] for row in compared["tensors"] if not row["name"].startswith("critic.")} == {0}


def test_the_moving_average_is_exported_on_request(run, trained, tmp_path):
    run(trained, "export", "ppo", tmp_path / "out", "--ema", "--no-check")
    assert_same(weights(tmp_path / "out"), weights(trained / "runs/ppo/model-ema"))
    assert "ppo.ema_decay" in run(trained, "export", "sft", tmp_path / "none", "--ema", expect=2)[1]


def test_experts_keep_the_names_of_their_published_files(run, tmp_path):
    base = write_llama(tmp_path / "base", model_type="mixtral", num_local_experts=2, num_key_value_heads=2)
    (tmp_path / "step").mkdir()
    torch.save(
        {"module": load(base).state_dict(), "optimizer": {"state": {}}},
        tmp_path / "step/mp_rank_00_model_states.pt",
    )
    assert "--model" in run(tmp_path, "export", "step", "out", expect=2)[1]
    write_llama(tmp_path / "other")
    assert "does not fit" in run(tmp_path, "export", "step", "out", "--model", "other", expect=2)[1]
    run(tmp_path, "export", "step", "out", "--model", "base")
    assert_same(weights(tmp_path / "out"), weights(base))
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template is None


@pytest.mark.parametrize(
    ("value", "code", "words"),
    [
        (-65520.0, 2, f"{DOWN} would overflow fp16"),
        (torch.nan, 1, f"not finite: {DOWN}"),
        (65519.0, 1, "logits are not finite in fp16"),
    ],
)
def test_what_fp16_cannot_hold_is_refused_and_nothing_is_left(run, tmp_path, value, code, words):
    edit(write_llama(tmp_path / "big"), lambda tensors: tensors[DOWN][3].fill_(value))
    assert words in run(tmp_path, "export", "big", "out", "--dtype", "fp16", expect=code)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["big"]


def test_zero_3_placeholders_are_not_exported(run, tmp_path):
    edit(write_llama(tmp_path / "hollow"), lambda tensors: tensors.update({DOWN: torch.empty(0)}))
    assert f"{DOWN}: empty: a ZeRO-3 placeholder" in run(tmp_path, "export", "hollow", "out", expect=2)[1]


def test_masters_are_used_only_while_they_are_intact_and_match_the_model(run, copy):
    shard = next((copy / "runs/sft/checkpoints/step-2").glob("*optim_states.pt"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[: len(whole) // 2] + bytes(2000) + whole[len(whole) // 2 + 2000 :])
    assert "checksum" in run(copy, "export", "sft", "a", "--step", 2, expect=2)[1]
    assert "using the bf16 weights" in run(copy, "export", "sft", "a", "--dtype=fp32", "--no-check")[1]
    shard.write_bytes(whole)
    edit(copy / "runs/sft/model", lambda tensors: tensors[DOWN].mul_(2))
    assert "model/ has changed" in run(copy, "export", "sft", "b", "--dtype=fp32", "--no-check")[1]
    assert_same(weights(copy / "b")[DOWN], weights(copy / "runs/sft/model")[DOWN].float())
    shard.unlink()
    assert "missing shard" in run(copy, "export", "sft", "c", "--step", 2, expect=2)[1]


def test_nothing_is_overwritten_even_if_it_arrives_late(run, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    run(tmp_path, "export", "tiny", "empty", "--no-check")
    before = json.loads((tmp_path / "empty/config.json").read_text())
    for taken in ("empty", "empty/config.json", "."):
        assert "never overwritten" in run(tmp_path, "export", "tiny", taken, "--dtype", "bf16", expect=2)[1]
    monkeypatch.setattr(
        exporting, "compare_logits", lambda *_: (tmp_path / "empty").rename(tmp_path / "late")
    )
    run(tmp_path, "export", "tiny", "late", "--dtype", "bf16", expect=2)
    assert json.loads((tmp_path / "late/config.json").read_text()) == before
    assert [path.name for path in tmp_path.iterdir()] == ["late"]


def test_too_little_disk_stops_it_and_too_little_memory_stops_only_the_check(run, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(available=1000, total=1 << 40))
    assert "not checked" in run(tmp_path, "export", "tiny", "a")[1]
    monkeypatch.setattr("shutil.disk_usage", lambda _: Mock(free=1000))
    assert "not enough disk space" in run(tmp_path, "export", "tiny", "b", expect=2)[1]


def test_a_containers_limit_on_memory_stops_the_check_too(run, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000")
    monkeypatch.setattr(hardware, "_memory_limit_files", lambda: [tmp_path / "memory.max"])
    assert "not checked" in run(tmp_path, "export", "tiny", "out")[1]


def test_a_checkpoint_that_began_as_an_adapter_keeps_the_bases_stop_tokens(run, tmp_path):
    base = write_llama(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6], "top_k": 7}))
    (tmp_path / "step").mkdir()
    saved = {"module": load(base).state_dict(), "optimizer": {"state": {}}}
    torch.save(saved, tmp_path / "step/mp_rank_00_model_states.pt")
    peft.get_peft_model(load(str(base)), peft.LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    run(tmp_path, "export", "step", "out", "--model", "adapter")
    written = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (written["eos_token_id"][:2], written["top_k"]) == ([5, 6], 7)


def test_a_terminated_export_leaves_nothing(run, tmp_path, monkeypatch, request):
    request.addfinalizer(
        partial(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL))
    )
    monkeypatch.setattr(exporting, "compare_logits", lambda *_: signal.raise_signal(signal.SIGTERM))
    run(tmp_path, "export", "tiny", "out", expect=143)
    assert not list(tmp_path.iterdir())
