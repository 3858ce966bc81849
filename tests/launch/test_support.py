"""What is refused before anything loads."""

import json
import re

import pytest

from tests.projects import create, project_at
from tests.worker.post import case, save_classifier, write_post_training_project
from workbench.ds.plan import make_plan
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.launch.support import REFUSALS
from workbench.models.adapters import base_of
from workbench.runs.job import Job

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
    "trl.py:1: .*no `completions`": case("grpo", grpo__rewards="trl.py:f"),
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
    return str(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("support"))
    save_classifier(root / "classifier")
    write_adapter(root / "adapter", root / "terse")
    (root / "trl.py").write_text("def f(completions, **more): ...\nraise SystemExit")
    (root / "bad.py").write_text("\ndef f(:")
    return root


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_with_the_cause_and_no_run_is_made(root, message):
    with pytest.raises(WorkbenchError) as caught:
        create(project_at(root, REFUSED[message]), "refused")
    assert re.search(message, f"{caught.value} {caught.value.fix}")
    assert not (root / "runs/refused").exists()


def test_the_manual_lists_every_refusal(pytestconfig):
    page = (pytestconfig.rootpath / "docs/post-training.md").read_text()
    assert [refusal.why for refusal in REFUSALS if refusal.why not in page] == []


def test_compiling_is_refused_without_a_compiler_and_said_to_do_nothing_in_16_bits(root, monkeypatch):
    project = project_at(root, case("sft", "bf16", train__compile=True))
    assert "train.compile" in [finding.where for finding in make_plan(project, Hardware())[1]]
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(WorkbenchError, match=r"needs a C\+\+ compiler"):
        create(project, "uncompiled")


def test_auto_as_fp16_refuses_eager_attention_for_rollouts(root, monkeypatch):
    monkeypatch.setattr("workbench.launch.draft.detect", lambda: Hardware(("V100",), frozenset({"fp16"})))
    with pytest.raises(WorkbenchError, match="eager attention"):
        create(project_at(root, case("ppo", "auto", train__attention="eager")), "eager")


def test_a_run_says_when_it_takes_the_plain_path(root):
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
