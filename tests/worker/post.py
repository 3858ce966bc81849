"""A small project with data for every objective."""

import json
import random
import shutil
from contextlib import chdir

import pytest
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_torch

from tests.projects import create, project_at, write_project
from tests.worker.many import REALLY_PARTITIONED
from workbench.commands.starting import Start
from workbench.config.project import Override
from workbench.launch.cluster import Cluster
from workbench.models.locate import locate_model

REWARD_FUNCTION = """
def vowels(completion, prompt):
    return sum(letter in "aeiou" for letter in completion) + len(completion) / 10 + len(prompt) / 100

def tiring(calls=[]):
    calls.append(1)
    return 1 / (30 - len(calls))
"""
BASE = {
    "model": "terse",
    "train.eval_every": 0,
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.steps": 3,
    "train.lr": 3e-4,  # at more, `terse` saturates, and Adam makes steps out of fp32's rounding
    "train.stats_every": 0,
    "samples.every": 0,
    "data.eval_fraction": 0.25,  # three rows, which two ranks cannot share evenly
    "deepspeed.overrides": REALLY_PARTITIONED | {"fp16": {"initial_scale_power": 8}},
}
ROLLOUTS = {"max_new_tokens": 6, "temperature": 0.5, "rewards": ["rewards.py:vowels"]}
OBJECTIVES = {
    "sft": {},
    "reward": {"data.train": "pairs.jsonl"},
    "dpo": {"data.train": "pairs.jsonl"},
    "ppo": {"data.train": "prompts.jsonl", "ppo": ROLLOUTS | {"epochs": 2, "critic_lr": 3e-3, "gamma": 0.9}},
    "grpo": {"data.train": "prompts.jsonl", "grpo": ROLLOUTS | {"epochs": 2, "group_size": 3}},
}


def write_post_training_project(root):
    rng = random.Random(0)

    def words():
        return "".join(rng.choices("abcde", k=rng.choice([1, 3, 12, 20])))

    prompts = [{"prompt": f"q{n}" + "?" * (n % 5)} for n in range(12)]
    write_project(root, [row | {"completion": words()} for row in prompts])
    pairs = [row | {"chosen": f"{words()}!", "rejected": f"{words()}."} for row in prompts]
    for name, rows in (("prompts", prompts), ("pairs", pairs)):
        (root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "rewards.py").write_text(REWARD_FUNCTION)
    (root / "text.txt").write_text(" ".join(words() for _ in range(60)))
    _write_terse_model(root)
    return root


def _write_terse_model(root):
    """`tiny`, but its answers end at many lengths, and it asks for sampling flags that must be ignored."""
    folder = shutil.copytree(locate_model(project_at(root)), root / "terse")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][256] *= 20
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    flags = {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, "eos_token_id": 256}
    (folder / "generation_config.json").write_text(json.dumps(flags))


def save_biased(root, name, pulls):
    """`tiny`, but whatever it has read, the logit of each token in `pulls` rises in proportion."""
    folder = shutil.copytree(locate_model(project_at(root)), root / name)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 0.16
    for token, pull in pulls.items():
        weights["lm_head.weight"][token, 0] = pull
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def save_classifier(folder):
    """An encoder with three classes and a vocabulary of its own."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", "q", *(f"##{n}" for n in range(10))]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(tokens), num_labels=3, initializer_range=0.5, **sizes)
    BertForSequenceClassification(config).save_pretrained(folder)


def resumed(root, name, changes=None):
    overrides = [Override(tuple(key.split(".")), value, "--set") for key, value in (changes or {}).items()]
    with chdir(root):
        return Start.of(overrides, None, name).attempt(Cluster())


def weights(run):
    """Those of model/, and of model-ema/ if there is one."""
    files = sorted(run.run.path.glob("model*/*.safetensors"))
    return {f"{file.parent.name}/{key}": value for file in files for key, value in load_torch(file).items()}


def assert_follows(run, plain):
    assert run.status == "finished", run.outcome
    for entry, expected in zip(run.metrics, plain.seen, strict=True):
        assert {name: entry[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    saved = weights(run)
    for key, expected in plain.model.state_dict().items():
        assert (saved[f"model/{key}"] - expected).norm() <= 1e-3 * expected.norm(), key


def column(run, name):
    return [entry[name] for entry in run.metrics]


def engines(run):
    """What many.py saw of each engine."""
    return json.loads((run.attempt.path / "engines.json").read_text())


def case(objective, dtype="fp32", zero=2, ranks=1, **more):
    """`lora__rank=2` sets lora.rank."""
    chosen = {"objective": objective, "dtype": dtype, "deepspeed.zero_stage": zero, "launch.nproc": ranks}
    return BASE | OBJECTIVES[objective] | chosen | {key.replace("__", "."): more[key] for key in more}


def create_all(root, cases):
    return [create(project_at(root, changes), name) for name, changes in cases.items()]
