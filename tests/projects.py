"""Small projects for tests."""

import copy
import json
import random

from workbench.commands.starting import Start
from workbench.config.document import Document, dump
from workbench.config.project import Override, build
from workbench.launch.cluster import Cluster
from workbench.models.locate import locate_model

SETTINGS = {
    "model": "tiny",
    "dtype": "fp32",
    "train": {"lr": 3e-3, "batch_size": 4, "steps": 10},
    "samples": {"every": 0},
}


def ragged_rows(count=24):
    """Completions of very different lengths, on which a mean of means is far from the mean."""
    rng = random.Random(0)
    for index in range(count):
        completion = "".join(rng.choices("ab c", k=[1, 2, 30, 60][index % 4])).strip() or "a"
        yield {"prompt": f"q{index}", "completion": completion}


def write_project(root, rows=None):
    (root / "data").mkdir(parents=True, exist_ok=True)
    (root / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows or ragged_rows()))
    (root / "wb.yaml").write_text(dump(SETTINGS))
    return root


def project_at(root, changes=None):
    path = root / "wb.yaml"
    overrides = [
        Override(tuple(key.split(".")), copy.deepcopy(value), "--set")
        for key, value in (changes or {}).items()
    ]
    return build(root, Document(path.read_text() if path.exists() else "", "wb.yaml"), overrides)


def create(project, name):
    """Create a run, and return its first attempt, ready for workers to start on."""
    return Start(project, name).attempt(Cluster())


def save_gpt2(root, name, **sizes):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    tokenizer = AutoTokenizer.from_pretrained(locate_model(project_at(root)))
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_positions=128, n_head=3, bos_token_id=256, eos_token_id=256, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(root / name)
    tokenizer.save_pretrained(root / name)
