"""The peak memory of `wb train` and of TRL on six layers of Gemma 3 270M, which has 262,144 tokens.

The weights are random, and the examples are random letters under the tokenizer of `tiny`: three steps of
eight, about 720 tokens each, in bf16. On a CPU with no instructions for bf16, one of TRL's steps takes many
minutes: use `--dtype fp32` there. TRL holds its weights in fp32 either way.
"""

import argparse
import json
import random
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from arms import run_trl, run_wb
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from workbench.config.document import Document
from workbench.config.project import build
from workbench.data.prepare import prepare
from workbench.models import tiny

STEPS, BATCH_SIZE, RATE = 3, 8, 2e-5
GEMMA = Gemma3TextConfig(
    vocab_size=262_144,
    hidden_size=640,
    intermediate_size=2048,
    num_hidden_layers=6,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=256,
    sliding_window=512,
    eos_token_id=256,
)
TRL_ARMS: dict[str, dict[str, Any]] = {
    "TRL, defaults": {},
    "TRL, micro-batches of 1": {"gradient_checkpointing": False, "per_device_train_batch_size": 1},
}


def write_project(folder: Path, dtype: str) -> dict[str, Any]:
    """Write the model, the data and wb.yaml. Return TRL's job, with the same tokens in the same order."""
    model = folder / "model"
    shutil.copytree(tiny.materialise(folder, 0), model)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(GEMMA, dtype=torch.bfloat16).save_pretrained(model)
    letters = random.Random(0)

    def text(longest: int) -> str:
        return "".join(letters.choices(string.ascii_lowercase, k=letters.randint(10, longest)))

    texts = [{"prompt": text(40), "completion": text(115)} for _ in range(STEPS * BATCH_SIZE)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in texts))
    job = {"objective": "sft", "model": str(model), "dtype": dtype}
    train = {"steps": STEPS, "batch_size": BATCH_SIZE, "lr": RATE, "schedule": "constant", "warmup": 0}
    settings = json.dumps(job | {"data": {"train": "rows.jsonl", "eval_fraction": 0}, "train": train})
    (folder / "wb.yaml").write_text(settings)
    dataset = prepare(build(folder, Document(settings, "wb.yaml")), str(model))
    examples = [dataset.train[index] for step in range(STEPS) for index in dataset.batch(step + 1)]
    rows = [{"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()} for row in examples]
    return job | {"texts": texts, "rows": rows, "lr": RATE, "batch": BATCH_SIZE}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["wb", *TRL_ARMS], default=["wb", *TRL_ARMS])
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = write_project(folder, asked.dtype)
        for arm in asked.only:
            seen = (
                run_wb(folder, []) if arm == "wb" else run_trl(folder, job | {"arguments": TRL_ARMS[arm]}, ())
            )
            peak = max(size for _, size in seen.memory) / 2**20
            losses = ", ".join(f"{step['loss']:.3f}" for step in seen.steps)
            print(f"{arm}: {peak:,.0f} MiB at the peak, with the losses {losses}", flush=True)
