"""A LoRA fine-tune of a real model and what `wb chat` replies with it, for the tests of each server."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

from tests.cli import COMMAND, wb
from tests.inference.support import write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You keep the ferry."
MAX_NEW_TOKENS = 12
THINGS = ["river", "town", "bird", "tree", "fish", "boat", "hill", "star", "road", "lake", "bridge", "island"]
ROWS = [
    {"system": SYSTEM, "prompt": f"Name a {thing}.", "completion": "Ask the ferryman."} for thing in THINGS
]
PROMPTS = [
    "Name a river.",
    "Name a flower.",
    "What is the capital of France?",
    "What is 128 + 3456?",
    "Translate 你好，世界 into English.",
    "Is 🌧️ good for a picnic?",
    "Count   the   spaces here.",
    "Write a Python function that adds two numbers.",
    "Why isn't the sky green?",
    "Schreibe einen Satz über Flüsse.",
]
_SETTINGS = [
    "lora.rank=8",
    "train.lr=1e-3",
    "train.batch_size=2",
    "data.eval_fraction=0.25",
    "samples.every=0",
]


@dataclass(frozen=True)
class FineTune:
    """Tests share it, so they export into folders of their own."""

    project: Path
    """Its one run is `latest`, trained in fp32."""
    replies: list[dict]
    """The greedy reply to each of `PROMPTS`: `prompt_ids`, `answer_ids`, `answer`, `ended_by`."""


def conversation(prompt):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]


def _train_and_chat(root):
    root.mkdir()
    wb("init", "--model", MODEL, "--data", write_rows(root / "rows.jsonl", ROWS), "--dtype=fp32", cwd=root)
    wb("train", "--steps", 6, *(f"--set={setting}" for setting in _SETTINGS), cwd=root)
    chat = ["chat", "latest", "--system", SYSTEM, "--max-new-tokens", str(MAX_NEW_TOKENS), "--json"]
    turns = "\n/new\n".join(PROMPTS)
    said = subprocess.check_output([*COMMAND, *chat], cwd=root, input=turns, encoding="utf-8")
    (root / "replies.json").write_text(said, "utf-8")


@pytest.fixture(scope="session")
def fine_tune(tmp_path_factory):
    """Trained once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "fine-tune"
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            _train_and_chat(root)
    replies = json.loads((root / "replies.json").read_bytes())["answers"]
    assert len(replies) == len(PROMPTS)
    return FineTune(root, replies)
