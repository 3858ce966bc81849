"""Compares the rewards that wb gets from published reward files with those of calling them directly.

    python -m benchmarks.public_rewards FOLDER

FOLDER holds the files of `FILES`, unchanged. They are not part of this project. The rows go through wb's
reader and token cache, as in a run. The direct calls are made as TRL and verl make them.
"""

import importlib
import json
import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model
from workbench.scoring.scorers import Completed, RuleRewards

ROWS = 40

Row = dict[str, Any]


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _for_verl(truth: Callable[[int, int], Any]) -> Callable[[int, int], Row]:
    return lambda a, b: {
        "data_source": "sums",
        "prompt": _chat(f"{a} + {b}?"),
        "reward_model": {"style": "rule", "ground_truth": truth(a, b)},
        "extra_info": {"index": a},
    }


_SUM = _for_verl(lambda a, b: str(a + b))
FILES: dict[str, tuple[str, list[str], Callable[[int, int], Row]]] = {
    "open_r1/rewards.py": (
        "huggingface/open-r1 at 7832290, src/open_r1/rewards.py",
        ["accuracy_reward", "format_reward", "reasoning_steps_reward"],
        lambda a, b: {"prompt": _chat(f"{a} + {b}?"), "solution": f"${a + b}$"},
    ),
    "mini_r1/run_r1_grpo.py": (
        "philschmid/deep-learning-pytorch-huggingface at 59b3797, training/scripts/run_r1_grpo.py",
        ["format_reward_func", "equation_reward_func"],
        lambda a, b: {"prompt": f"Make {a + b}.", "target": a + b, "nums": [a, b]},
    ),
    "trl_rewards/accuracy_rewards.py": (
        "one line, `from trl.rewards import accuracy_reward, think_format_reward`",
        ["accuracy_reward", "think_format_reward"],
        lambda a, b: {"prompt": _chat(f"{a} + {b}?"), "solution": f"${a + b}$" if a % 5 else "unknown"},
    ),
    "verl/gsm8k.py": ("volcengine/verl at b178a3c, verl/utils/reward_score/", ["compute_score"], _SUM),
    "verl/math_dapo.py": ("the same", ["compute_score"], _SUM),
    "verl/math_batch.py": (
        "the same, with math_reward.py and an empty __init__.py",
        ["compute_score_batched"],
        _SUM,
    ),
    "verl/search_r1_like_qa_em.py": (
        "the same",
        ["compute_score", "compute_score_subem"],
        _for_verl(lambda a, b: {"target": [str(a + b), "many"]}),
    ),
    "tinyzero/countdown.py": (
        "Jiayi-Pan/TinyZero at 95df88f, verl/utils/reward_score/countdown.py",
        ["compute_score"],
        _for_verl(lambda a, b: {"target": a + b, "numbers": [a, b]}),
    ),
}
"""For each file: its origin, its functions, and how a row of its data is made from two numbers."""
COMPLETIONS = [
    "#### {total}",
    "Answer: {total}",
    "Step 1: add. So \\boxed{{{total}}}",
    "<think>Add.</think><answer>{total}</answer>",
    "Add.</think>\n<answer>{a} + {b}</answer>",
    "Assistant: <answer>{a} + {b}</answer>",
    "Assistant: <answer>{a} - {b}</answer>",
    "\\boxed{{0}} #### 0",
]


def _directly(function: Any, rows: list[Row], texts: list[str]) -> list[Any]:
    if "reward_model" not in rows[0]:
        is_chat = isinstance(rows[0]["prompt"], list)
        completions = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
        columns = {key: [row[key] for row in rows] for key in rows[0] if key != "prompt"}
        return list(function(prompts=[row["prompt"] for row in rows], completions=completions, **columns))
    truths = [row["reward_model"]["ground_truth"] for row in rows]
    if function.__name__.endswith("batched"):
        return list(function(["sums"] * len(rows), texts, truths, [row["extra_info"] for row in rows]))
    results = map(function, texts, truths)
    return [result["score"] if isinstance(result, dict) else result for result in results]


def _through_wb(root: Path, functions: list[str], rows: list[Row], texts: list[str]) -> list[list[Any]]:
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"train": "rows.jsonl", "eval_fraction": 0}
    values = {"model": "tiny", "objective": "grpo", "data": data, "grpo": {"rewards": functions}}
    project = Project(root, Settings.model_validate(values))
    examples = prepare(project, locate_model(project)).examples
    rewards = RuleRewards(project, project.settings.grpo.rewards)
    by_name = rewards.score(list(map(Completed, examples, texts))).by_name
    rewards.close()
    return [[scores[name] for scores in by_name] for name in rewards.names]


def main(folder: Path) -> int:
    """Print a line for each function, and return how many differ."""
    numbers = random.Random(0)
    terms = [(numbers.randint(1, 99), numbers.randint(1, 99)) for _ in range(ROWS)]
    texts = [
        COMPLETIONS[index % len(COMPLETIONS)].format(a=a, b=b, total=a + b)
        for index, (a, b) in enumerate(terms)
    ]
    sys.path.append(str(folder))
    differing = 0
    for file, (_, names, make_row) in FILES.items():
        rows = [make_row(a, b) for a, b in terms]
        # Some of these files print, and write samples into the current folder.
        with tempfile.TemporaryDirectory() as root, chdir(root), redirect_stdout(sys.stderr):
            module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
            direct = [_directly(getattr(module, name), rows, texts) for name in names]
            ours = _through_wb(Path(root), [f"{folder / file}:{name}" for name in names], rows, texts)
        for name, expected, found in zip(names, direct, ours, strict=True):
            differing += found != expected
            verdict = "the same" if found == expected else "DIFFERENT"
            print(f"{file}:{name}: {verdict} in {ROWS} rows, with the values {sorted(set(found), key=str)}")
    return differing


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
