"""Five small projects that between them train all six objectives.

After any change to what they train, record golden.json again: `python -m tests.release.golden`.
"""

import hashlib
import json

STEPS = 6
NAME = "pinned"  # of each project's run or pipeline

REWARD_FUNCTION = """
def letters(completion, prompt):
    return sum(character.isalpha() for character in completion) / 4 - len(completion) / 10 + len(prompt) / 100
"""
COMMON = {
    "version": 1,
    "model": "tiny",
    "dtype": "fp32",
    "seed": 3,
    # 15 examples are left to train on, so the second epoch begins inside step 4.
    "data": {"eval_fraction": 0.25, "block_size": 48},
    "train": {
        "steps": STEPS,
        "batch_size": 4,
        "micro_batch_size": 2,
        "lr": 1e-3,
        "warmup": 2,
        "weight_decay": 0.01,
        "eval_every": 2,
    },
    "samples": {"every": 0},
}
ROLLOUTS = {"max_new_tokens": 8, "temperature": 0.7, "epochs": 2, "rewards": ["rewards.py:letters"]}
# Without these a tiny model's parameters stay gathered under ZeRO-3.
PARTITIONED = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
}
PROJECTS = {
    "pretrain": {
        "objective": "pretrain",
        "dtype": "bf16",
        "data": {"train": "text.txt"},
        "train": {"schedule": "wsd"},
        "deepspeed": {"zero_stage": 1},
    },
    "sft": {
        "objective": "sft",
        "data": {"train": "chats.jsonl"},
        "train": {"lr": 1e-2, "dropout": 0.1},
        "lora": {"rank": 4},
    },
    "dpo": {
        "objective": "dpo",
        "data": {"train": "pairs.jsonl"},
        "train": {"micro_batch_size": 1, "schedule": "linear"},
        "dpo": {"label_smoothing": 0.1},
        "deepspeed": {"zero_stage": 3, "overrides": {"zero_optimization": PARTITIONED}},
        "launch": {"nproc": 2},
    },
    "grpo": {
        "objective": "grpo",
        "data": {"train": "prompts.jsonl"},
        "grpo": ROLLOUTS | {"group_size": 3, "kl_coef": 0.1},
    },
    "rlhf": {
        "data": {"train": "pairs.jsonl"},
        "stages": {
            # At this learning rate the model learns to end a completion, so PPO's differ in length.
            "sft": {"train": {"lr": 1e-2, "packing": False}, "deepspeed": {"zero_stage": 0}},
            "reward": {"objective": "reward", "model": "run:sft"},
            "ppo": {
                "objective": "ppo",
                "model": "run:sft",
                "ppo": ROLLOUTS
                | {
                    "reward_model": "run:reward",
                    "critic_lr": 3e-3,
                    "gamma": 0.9,
                    "ema_decay": 0.9,
                    "pretrain_data": "text.txt",
                    "pretrain_coef": 0.5,
                },
            },
        },
    },
}


def runs_of(project):
    """List the runs that `wb train --name pinned` makes, in order."""
    if "stages" not in PROJECTS[project]:
        return [NAME]
    return [f"{NAME}-{stage}" for stage in PROJECTS[project]["stages"]]


def _words(key):
    """Make a word of 1 to 20 letters from a hash, which unlike `random` no version of Python changes."""
    size, *rest = hashlib.sha256(key.encode()).digest()
    return "".join("abcde"[byte % 5] for byte in rest[: [1, 3, 9, 20][size % 4]])


def write_project(root, project):
    """Write a project's wb.yaml, data and reward function into the new folder `root`, and return it."""
    settings = dict(COMMON)
    for key, value in PROJECTS[project].items():
        if isinstance(value, dict):
            value = COMMON.get(key, {}) | value
        settings[key] = value

    prompts = [{"prompt": f"q{n}" + "?" * (n % 5)} for n in range(20)]
    tables = {
        "prompts": prompts,
        "chats": [row | {"completion": _words(f"chat {row['prompt']}")} for row in prompts],
        "pairs": [
            row | {"chosen": _words(f"good {n}") + "!", "rejected": _words(f"bad {n}") + "."}
            for n, row in enumerate(prompts)
        ],
    }
    root.mkdir(parents=True)
    for name, rows in tables.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "text.txt").write_text(" ".join(_words(f"text {n}") for n in range(110)))
    (root / "rewards.py").write_text(REWARD_FUNCTION)
    (root / "wb.yaml").write_text(json.dumps(settings, indent=2))  # JSON is YAML too
    return root
