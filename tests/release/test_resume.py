"""The working tree evaluates, exports and resumes runs that the release stopped part-way."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.release import golden, stopping
from tests.release.projects import NAME, runs_of, write_project
from tests.release.shapes import assert_keeps_keys
from tests.release.versions import WB

pytestmark = pytest.mark.slow

# For each project: the run that is stopped, the step, and a file to evaluate it on.
STOPS = {
    "sft": (NAME, 3, "chats.jsonl"),
    "dpo": (NAME, 2, "pairs.jsonl"),  # the stop cuts this step's evaluation short, so the resume owes it
    "grpo": (NAME, 3, "chats.jsonl"),
    "rlhf": (f"{NAME}-ppo", 3, "chats.jsonl"),  # with a critic and a moving average to restore
}


@dataclass
class Stopped:
    project: str
    root: Path
    run: str
    step: int
    eval_file: str
    report: dict
    """What the release's `wb train --json` printed."""


@pytest.fixture(scope="module", params=STOPS)
def stopped(request, release, tmp_path_factory):
    project = request.param
    run, step, eval_file = STOPS[project]
    root = write_project(tmp_path_factory.mktemp("stopped") / project, project)
    report = stopping.train_and_stop(release, root, NAME, run, step)
    return Stopped(project, root, run, step, eval_file, report)


@pytest.fixture(scope="module")
def resumed(stopped, current, tmp_path_factory):
    """A copy of the stopped project that the working tree has finished, and its `wb train --json`."""
    # The copy has no token cache, so the working tree's own tokens must match the run's fingerprint.
    # test_slurm.py resumes in place, with the release's cache.
    root = tmp_path_factory.mktemp("resumed") / stopped.project
    shutil.copytree(stopped.root, root, ignore=shutil.ignore_patterns(".wb"))
    return root, json.loads(current.run([*WB, "train", "--resume", NAME, "--json"], root))


def load(folder):
    """Load a folder with transformers alone, and check that it has exactly the model's weights."""
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    loader = AutoModelForCausalLM
    if architecture.endswith("ForSequenceClassification"):
        loader = AutoModelForSequenceClassification
    model, problems = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    assert AutoTokenizer.from_pretrained(folder).chat_template
    return model


def load_merged(adapter):
    """Load an adapter and its base with PEFT alone, and merge them."""
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()


def test_eval_gives_the_releases_numbers(stopped, release, current):
    commands = [("eval", stopped.run, "--data", stopped.eval_file)]
    if stopped.project in ("sft", "dpo"):  # held-out prompts have no completions to measure
        commands.append(("eval", stopped.run))
    if stopped.project == "rlhf":
        commands += [("eval", f"{NAME}-sft"), ("eval", f"{NAME}-reward")]
    for command in commands:
        expected = release.json(*command, cwd=stopped.root)
        actual = current.json(*command, cwd=stopped.root)
        assert expected.get("loss") or expected.get("margin"), expected
        assert_keeps_keys(actual, expected)
        assert {key: actual[key] for key in expected} == expected, command


def test_export_gives_the_releases_weights(stopped, release, current, tmp_path):
    for run in runs_of(stopped.project):
        expected = release.json("export", run, tmp_path / "release" / run, cwd=stopped.root)
        actual = current.json("export", run, tmp_path / "current" / run, cwd=stopped.root)
        assert_keeps_keys(actual, expected)
        assert golden.digest(tmp_path / "current" / run) == golden.digest(tmp_path / "release" / run)
        load(tmp_path / "current" / run)


def test_resuming_gives_the_unbroken_curve_and_weights(stopped, resumed, current, golden_results):
    root, report = resumed
    stopping.assert_resumed(current, root, stopped.run, stopped.step)
    for finished in runs_of(stopped.project)[:-1]:
        assert not (root / "runs" / finished / "attempts/2").exists()
    golden.assert_same_results(
        golden.results(current, root, stopped.project), golden_results(stopped.project)
    )
    assert_keeps_keys(report, stopped.report)


def test_the_export_of_a_resumed_run_holds_its_weights(stopped, resumed, current, golden_results, tmp_path):
    import torch

    root, _ = resumed
    weights = golden_results(stopped.project)[stopped.run]["weights"]
    saved = root / "runs" / stopped.run / "model"
    current.wb("export", stopped.run, tmp_path / "export", cwd=root)
    exported = load(tmp_path / "export")
    if (saved / "adapter_config.json").exists():
        assert golden.digest(saved) == weights["model"]
        torch.testing.assert_close(exported.state_dict(), load_merged(saved).state_dict(), rtol=0, atol=0)
    else:
        assert golden.digest(tmp_path / "export") == weights["model"]
    if "model-ema" in weights:
        current.wb("export", stopped.run, tmp_path / "ema", "--ema", cwd=root)
        assert golden.digest(tmp_path / "ema") == weights["model-ema"]
