"""What is refused before anything loads."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

from tests.projects import create, project_at, write_project
from tests.worker.post import case, save_classifier, write_post_training_project
from workbench.ds.plan import make_plan
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.launch.preflight import check_settings
from workbench.models.adapters import base_of
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome

WEIGHTS = "model.safetensors"
REFUSED = {
    "only an adapter": case("sft", lora__base_4bit=True),
    "cannot shard 4-bit.*zero_stage to 2": case("sft", zero=3, lora__base_4bit=True, lora__rank=2),
    "grpo.reward_model: nothing rewards.*grpo.rewards": case("grpo", grpo__rewards=[]),
    "eager attention": case("ppo", "fp16", train__attention="eager"),
    "cannot gather ZeRO-3": case("sft", zero=3, train__compile=True),
    "train.lr is 0": case("ppo", train__lr=0),
    "at least 0.01": case("ppo", ppo__temperature=0),
    "at least 2": case("grpo", grpo__group_size=1),
    "regular expression": case("grpo", grpo__rewards={"pattern": "("}),
    "one of check, pattern and function": case("grpo", grpo__rewards={"weight": 2}),
    "file.py:name": case("grpo", grpo__rewards="exatc"),
    "no file gone.py": case("grpo", grpo__rewards="gone.py:f"),
    "defines no function vowel": case("grpo", grpo__rewards="rewards.py:vowel"),
    "trl.py:f: .*no `level`": case("grpo", grpo__rewards="trl.py:f"),
    "lacking.py:f: raised ModuleNotFoundError.*install": case("grpo", grpo__rewards="lacking.py:f"),
    "bad.py:2": case("grpo", grpo__rewards="bad.py:f"),
    "prompts.jsonl:1: has no reference": case("grpo", grpo__rewards="number"),
    "not a reward model": case("ppo", ppo__reward_model="tiny"),
    "reward_label: .*LABEL_0, LABEL_1, LABEL_2": case("ppo", ppo__reward_model="classifier"),
    "cannot write": case("dpo", model="classifier"),
    "has 3 classes": case("reward", model="classifier"),
    "its rank is 4": case("sft", model="adapter", lora__rank=2),
    "ppo.pretrain_data": case("ppo", ppo__pretrain_data="gone.txt"),
}


def write_adapter(folder, base):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base), "r": 4}))
    save_file({"lora_A": np.zeros((4, 8), "float32")}, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("support"))
    save_classifier(root / "classifier")
    write_adapter(root / "adapter", root / "terse")
    (root / "trl.py").write_text("def f(completions, level, **more): ...")
    (root / "lacking.py").write_text("from not_there import f")
    (root / "bad.py").write_text("\ndef f(:")
    return root


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_with_the_cause_and_no_run_is_made(root, message):
    with pytest.raises(WorkbenchError) as caught:
        create(project_at(root, REFUSED[message]), "refused")
    assert re.search(message, f"{caught.value} {caught.value.fix}")
    assert not (root / "runs/refused").exists()


@pytest.mark.parametrize(
    ("changes", "key", "cure"),
    [
        (case("sft", lora__base_4bit=True), "lora.base_4bit", {"lora.rank": 16}),
        (
            case("sft", zero=3, lora__base_4bit=True, lora__rank=2),
            "lora.base_4bit",
            {"deepspeed.zero_stage": 2},
        ),
        (case("sft", zero=3, train__compile=True), "train.compile", {"train.compile": False}),
        (case("grpo", grpo__rewards=[]), "grpo.reward_model", {"grpo.rewards": ["exact"]}),
        (case("ppo", "fp16", train__attention="eager"), "train.attention", {"train.attention": "auto"}),
        (case("grpo", "fp16", train__attention="eager"), "train.attention", {"dtype": "bf16"}),
        (case("ppo", train__lr=0), "ppo.critic_lr", {"train.lr": 1e-5}),
    ],
)
def test_a_refusal_points_at_its_key_and_following_its_advice_lifts_it(root, changes, key, cure):
    with pytest.raises(WorkbenchError) as caught:
        check_settings(project_at(root, changes))
    assert caught.value.place.key == key
    assert all(cured in caught.value.fix for cured in cure)
    check_settings(project_at(root, changes | cure))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def shard(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    save_file({"extra": np.zeros(4, "float32")}, folder / "model-00002-of-00002.safetensors")
    shards = {str(index): f"model-0000{index}-of-00002.safetensors" for index in (1, 2)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def pickle_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def assert_refused_naming(root, changes, key, path):
    with pytest.raises(WorkbenchError) as caught:
        create(project_at(root, changes), "refused")
    assert (caught.value.place.key, str(path) in caught.value.message) == (key, True), caught.value
    assert not (root / "runs/refused").exists()


@pytest.mark.parametrize(
    ("layout", "harm", "file"),
    [
        (None, truncate, "model.safetensors"),
        (None, Path.unlink, "model.safetensors"),
        (None, lambda path: path.write_bytes(b""), "model.safetensors"),
        (None, truncate, "config.json"),
        (None, Path.unlink, "config.json"),
        (None, truncate, "tokenizer.json"),
        (None, Path.unlink, "tokenizer.json"),
        (None, Path.unlink, "tokenizer_config.json"),
        (None, truncate, "generation_config.json"),
        (None, shutil.rmtree, ""),
        (shard, truncate, "model-00002-of-00002.safetensors"),
        (shard, Path.unlink, "model-00002-of-00002.safetensors"),
        (shard, Path.unlink, "model.safetensors.index.json"),
        (pickle_weights, truncate, "pytorch_model.bin"),
    ],
)
def test_a_damaged_file_of_a_runs_model_is_named_before_a_run_is_made(root, tmp_path, layout, harm, file):
    attempt = create(project_at(root, case("sft")), tmp_path.name)
    model = shutil.copytree(root / "terse", attempt.run.model)
    Outcome("finished").write(attempt.outcome)
    changes = case("sft", model=f"run:{attempt.run.name}")
    if layout:
        layout(model)
        assert Job.read(create(project_at(root, changes), f"{tmp_path.name}-intact")).model == str(model)
    harm(model / file)
    assert_refused_naming(root, changes, "model", model / file)


@pytest.mark.parametrize("harm", [truncate, Path.unlink])
def test_a_damaged_folder_reward_model_adapter_or_base_is_named_too(root, tmp_path, harm):
    base = shutil.copytree(root / "terse", tmp_path / "base")
    scorer = shutil.copytree(root / "classifier", tmp_path / "scorer")
    on_damaged_base = write_adapter(tmp_path / "on-damaged-base", base)
    adapter = write_adapter(tmp_path / "adapter", root / "terse")
    for path in (base / WEIGHTS, scorer / WEIGHTS, Path(adapter, f"adapter_{WEIGHTS}")):
        harm(path)
    assert_refused_naming(root, case("sft", model=str(base)), "model", base / WEIGHTS)
    assert_refused_naming(root, case("sft", model=on_damaged_base), "model", base / WEIGHTS)
    assert_refused_naming(root, case("sft", model=adapter), "model", f"{adapter}/adapter_{WEIGHTS}")
    changes = case("ppo", ppo__reward_model=str(scorer))
    assert_refused_naming(root, changes, "ppo.reward_model", scorer / WEIGHTS)


def test_a_typo_in_deepspeeds_settings_is_found_before_the_data_is_read(root):
    changes = case("sft", data__train="gone.jsonl", deepspeed__overrides={"steps_per_prnt": 5})
    with pytest.raises(WorkbenchError, match="steps_per_print"):
        create(project_at(root, changes), "refused")


def test_a_scheduler_is_checked_against_the_steps_that_the_epochs_come_to(root):
    changes = case("sft", train__steps=None)
    steps = Job.read(create(project_at(root, changes), "epochs")).steps
    key = "deepspeed.overrides.scheduler.params.total_num_steps"
    create(project_at(root, changes | {key: steps}), "agrees")
    with pytest.raises(WorkbenchError, match=f"which makes it {steps}"):
        create(project_at(root, changes | {key: steps + 1}), "refused")


def test_deepspeed_is_given_the_micro_batch_size_that_fits(root, monkeypatch):
    monkeypatch.setattr("workbench.launch.prepare.detect", lambda: Hardware(host_memory=1))
    changes = case("grpo", train__micro_batch_size="auto", train__batch_size=512, grpo__max_new_tokens=500)
    attempt = create(project_at(root, changes), "tight")
    config = json.loads(attempt.run.deepspeed_json.read_text())
    micro_batch_size = config["train_micro_batch_size_per_gpu"]
    assert Job.read(attempt).plan["micro_batch_size"] == micro_batch_size < 512
    assert micro_batch_size * config["gradient_accumulation_steps"] == 512


def test_compiling_is_refused_without_a_compiler_and_said_to_do_nothing_under_emulation(root, monkeypatch):
    project = project_at(root, case("sft", "bf16", train__compile=True))
    assert "train.compile" in [finding.where for finding in make_plan(project, Hardware())[1]]
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(WorkbenchError, match=r"needs a C\+\+ compiler"):
        create(project, "uncompiled")


def test_auto_as_fp16_refuses_eager_attention_for_rollouts(root, monkeypatch):
    monkeypatch.setattr("workbench.launch.prepare.detect", lambda: Hardware(("V100",), frozenset({"fp16"})))
    with pytest.raises(WorkbenchError, match="eager attention"):
        create(project_at(root, case("ppo", "auto", train__attention="eager")), "eager")


def test_a_run_says_when_it_pads_its_examples(root):
    notes = [
        Job.read(create(project_at(root, case("sft", train__packing=x)), str(x))).notes for x in (True, False)
    ]
    assert [any("padded" in note for note in own) for own in notes] == [False, True]


def test_prompts_that_can_earn_nothing_or_leave_too_little_room_are_counted(root):
    rows = [{"prompt": "q" * (1 + 3 * n), "reference": "twelve" if n in (1, 2) else "12"} for n in range(6)]
    (root / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    changes = case("grpo", data__train="sums.jsonl", data__block_size=21, grpo__rewards="number")
    notes = "\n".join(Job.read(create(project_at(root, changes), "sums")).notes)
    assert re.search(r"warning: sums\.jsonl:\d: .*no number.* 2 of 6", notes)
    assert re.search(r"warning: .*grpo\.max_new_tokens: .* 2 of 6 prompts.* as few as 2 ", notes)


def test_an_adapter_finds_its_base_after_the_project_has_moved(root):
    moved = write_adapter(root / "runs/moved/model", "/before/terse")
    (root / "runs/moved/attempts/1").mkdir(parents=True)
    (root / "runs/moved/attempts/1/job.json").write_text('{"project": "/before"}')
    assert base_of(moved) == str(root / "terse")
    with pytest.raises(WorkbenchError, match="/before/terse is gone"):
        base_of(write_adapter(root / "runs/lost/model", "/before/terse"))


@pytest.mark.parametrize(("block_size", "has_warnings"), [(128, False), (32, True)])
def test_the_job_records_whether_its_launch_warned(tmp_path, block_size, has_warnings):
    project = project_at(write_project(tmp_path), {"data.block_size": block_size})  # 32 truncates some rows
    assert Job.read(create(project, "a")).has_warnings == has_warnings
