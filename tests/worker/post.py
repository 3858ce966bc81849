"""A small project with data for every objective."""

import json
import random

from tests.projects import create, project_at, write_project
from tests.worker.many import REALLY_PARTITIONED

REWARD_FUNCTION = """
def vowels(completion, prompt):
    return sum(letter in "aeiou" for letter in completion) + len(completion) / 10 + len(prompt) / 100
"""
BASE = {
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.steps": 3,
    "train.lr": 1e-3,
    "train.stats_every": 0,
    "samples.every": 0,
    "data.eval_fraction": 0.25,  # three rows, which two ranks cannot share evenly
    "deepspeed.overrides": REALLY_PARTITIONED | {"fp16": {"initial_scale_power": 8}},
}
ROLLOUTS = {"max_new_tokens": 6, "temperature": 0.5, "rewards": ["rewards.py:vowels"]}
OBJECTIVES = {
    "sft": {},
    "reward": {"data.train": "pairs.jsonl"},
    "dpo": {"data.train": "pairs.jsonl", "dpo.label_smoothing": 0.1},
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
    return root


def case(objective, dtype="fp32", zero=2, ranks=1, **more):
    """`lora__rank=2` sets lora.rank."""
    chosen = {"objective": objective, "dtype": dtype, "deepspeed.zero_stage": zero, "launch.nproc": ranks}
    return BASE | OBJECTIVES[objective] | chosen | {key.replace("__", "."): more[key] for key in more}


def create_all(root, cases):
    return [create(project_at(root, changes), name) for name, changes in cases.items()]
