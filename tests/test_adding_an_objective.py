"""Follows "Adding an objective" in the manual on a copy of the source, and uses the new objective."""

import json
import math
import re
import shutil
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import cli
from tests.projects import project_at
from tests.worker.post import write_post_training_project
from workbench.models.locate import locate_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BETA = 3.0
SETTINGS = {
    "objective": "ln_dpo",
    "model": "tiny",
    "dtype": "fp32",
    "ln_dpo": {"beta": BETA},
    "data": {"train": "pairs.jsonl", "eval": "pairs.jsonl"},
    "train": {"steps": 4, "batch_size": 4, "lr": 1e-3, "warmup": 0},
}


def steps_of_the_manual():
    page = (ROOT / "docs/developing.md").read_text()
    return page.partition("## Adding an objective\n")[2].partition("\n## ")[0]


def follow_the_manual(package):
    blocks = re.findall(r"(?s)```python\n(.*?)```", steps_of_the_manual())
    section, field, loss, row = (textwrap.dedent(block).strip() for block in blocks)

    def edit(name, before="", insert="", append=""):
        text = (package / name).read_text()
        assert before in text
        (package / name).write_text(text.replace(before, insert + before, 1) + append)

    edit("config/objective_settings.py", "class ObjectiveSections", f"{section}\n\n\n", f"    {field}\n")
    edit("nn/losses.py", append=f"\n\n{loss}\n")
    edit("objectives.py", "OBJECTIVES = {", f"{row}\n\n")
    edit("objectives.py", "GRPO)}", "LN_DPO, ")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_post_training_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def tiny(root):
    return locate_model(project_at(root))


@pytest.fixture(scope="module")
def wb(tmp_path_factory, root, tiny):
    """Runs the edited copy, and returns its JSON."""
    tree = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "workbench", tree / "workbench")  # with commands/ and templates/, which are links
    follow_the_manual(tree / "workbench")
    (root / "wb.yaml").write_text(json.dumps(SETTINGS))
    return partial(cli.wb_json, cwd=root, env={"PYTHONPATH": str(tree)})


@pytest.fixture(scope="module")
def run(wb):
    return wb("train", "--name", "new")


def test_it_takes_at_most_four_steps():
    assert re.findall(r"(?m)^(\d+)\. ", steps_of_the_manual()) == ["1", "2", "3", "4"]


def test_it_trains_from_ln_2(run):
    losses = [entry["loss"] for entry in run["metrics"]]
    assert (run["status"], run["objective"]) == ("finished", "ln_dpo")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert run["metrics"][-1]["eval_loss"] < 0.68


def test_the_plan_counts_its_reference_and_both_sides_of_a_pair(wb):
    def plan(objective):
        return wb("config", "plan", "--gpus", 1, "--gpu-memory", 24, "--set", f"objective={objective}")

    new, same_models, one_model = plan("ln_dpo"), plan("dpo"), plan("sft")
    assert (new["models"], new["current"]) == (same_models["models"], same_models["current"])
    assert len(new["models"]) == 2
    assert new["current"]["parts"]["weights"] == 2 * one_model["current"]["parts"]["weights"]


def test_the_doctor_examines_its_own_loss(wb):
    report = wb("doctor")
    assert report["objective"] == "ln_dpo"
    # The next-token loss of this model is about ln 260.
    assert report["dtypes"]["fp32"]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert 0 < report["dtypes"]["bf16"]["gradient_error"] < 0.2


@torch.no_grad()
def test_eval_judges_by_its_own_reward_as_plain_pytorch_computes_it(wb, run, root, tiny):
    policy, reference = (
        AutoModelForCausalLM.from_pretrained(folder).double() for folder in (root / "runs/new/model", tiny)
    )

    def reward(side):
        ids, labels = torch.tensor([side["input_ids"]]), torch.tensor(side["labels"][1:])
        losses = [
            torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels)
            for model in (reference, policy)
        ]
        return BETA * float(losses[0] - losses[1])

    pairs = wb("data", "preview", "--rows", 100)["examples"]
    margin = sum(reward(pair["chosen"]) - reward(pair["rejected"]) for pair in pairs) / len(pairs)
    result = wb("eval", "new")
    assert (result["judged_by"], result["pairs"]) == ("normalised_implicit_reward", 12)
    assert result["margin"] == pytest.approx(margin, rel=1e-4)
    assert run["metrics"][-1]["eval_margin"] == pytest.approx(margin, rel=1e-4)
