"""wb against TRL on one GPU, offline: a random Llama of 1.2B parameters on made-up rows, in bf16.

--small shrinks it all, to try it with no GPU. gpu_memory.py compares the memory estimate with the real peak.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from arms import run_trl, run_wb
from random_llama import write_model, write_rows
from same_tokens import RATE, UNCHECKPOINTED
from whole_runs import GPUS, Arms, Comparison, compare

DTYPE = "bf16" if GPUS else "fp32"
# Without FlashAttention's own package, TRL has no fast way to leave padding out.
BF16_WEIGHTS = UNCHECKPOINTED | {"model_init_kwargs": {"dtype": "bfloat16" if GPUS else "float32"}}
ARMS: dict[str, Arms] = {
    "sft": {"wb": [], "TRL, no checkpointing": UNCHECKPOINTED, "TRL, defaults": {}},
    "lora": {"wb": ["lora.rank=16", "lora.alpha=32"], "TRL, bf16 base": BF16_WEIGHTS | {"lora_rank": 16}},
    "grpo": {"wb": [], "TRL, no checkpointing": UNCHECKPOINTED},
}
GROUP_SIZE = 8


def compare_grpo(arms: Arms, model: Path, root: Path, steps: int, prompts: int, length: int) -> str:
    """A Markdown table. A random model hardly ever stops early, so both sample as many tokens."""
    rows = json.loads(write_rows(root / "rows.json", steps * prompts, length, ragged=False).read_text())
    (root / "rewards.py").write_text("def ones(completion):\n    return completion.count('1')\n")
    job = {"objective": "grpo", "model": str(model), "dtype": DTYPE}
    grpo = {"rewards": ["rewards.py:ones"], "max_new_tokens": length, "group_size": GROUP_SIZE, "kl_coef": 0}
    train = {"steps": steps, "batch_size": prompts, "lr": RATE}
    data = {"train": "rows.json", "eval_fraction": 0}
    (root / "wb.yaml").write_text(json.dumps(job | {"grpo": grpo, "train": train, "data": data}))
    texts = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    job |= {"texts": texts, "rewarded": "1", "lr": RATE, "batch": prompts * GROUP_SIZE}
    sampling = {"num_generations": GROUP_SIZE, "max_completion_length": length, "beta": 0}
    table = "| run | seconds a step | range | sampled tokens/s | peak MiB |\n" + "|---" * 5 + "|\n"
    for name, own in arms.items():
        if isinstance(own, list):
            seen = run_wb(root, own, GPUS[:1])
        else:
            seen = run_trl(root, job | {"arguments": own | sampling}, GPUS[:1])
        seconds = [step["seconds"] for step in seen.steps[1:]]
        speed, peak = job["batch"] * length / median(seconds), max(size for _, size in seen.memory) >> 20
        spread = f"{min(seconds):.2f}–{max(seconds):.2f}"
        table += f"| {name} | {median(seconds):.2f} | {spread} | {speed:,.0f} | {peak:,} |\n"
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--models", type=Path, help="a folder that keeps the model for another time")
    parser.add_argument("--small", action="store_true")
    asked = parser.parse_args()
    if not (GPUS or asked.small):
        sys.exit("There is no GPU. --small tries the script without one.")
    print(torch.cuda.get_device_name() if GPUS else "no GPU")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = write_model(asked.models or root, "small" if asked.small else "1B")
        for name in asked.only:
            if name == "grpo":
                table = compare_grpo(ARMS[name], model, root, *((3, 1, 8) if asked.small else (5, 8, 128)))
            else:
                steps, size = (3, 2) if asked.small else (21, 16)
                rows = write_rows(root / "rows.json", steps * size, 40, 200)
                table = compare(Comparison(ARMS[name], steps, size), rows, str(model), DTYPE, 1, root)
            print(f"\n{name}\n{table}", flush=True)
