"""The memory that a long example adds to `wb train` and to TRL, with LoRA and gradient checkpointing.

The model is a random Llama of four layers and width 512. Each arm trains one step on one example of 900
tokens, and again on one of 28,000, all in the loss mask. On a CPU with no instructions for bf16, TRL's long
step takes hours: use `--dtype fp32` there. TRL holds its weights in fp32 either way.
"""

import argparse
import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from arms import Seen, run_trl, run_wb
from transformers import AutoModelForCausalLM, LlamaConfig

from workbench.config.document import Document
from workbench.config.project import build
from workbench.data.prepare import prepare
from workbench.models import tiny

LENGTHS, RANK, RATE = (900, 28_000), 16, 2e-5
LLAMA = LlamaConfig(
    vocab_size=32_000,
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=2,
    max_position_embeddings=32_768,
    bos_token_id=None,
    eos_token_id=tiny.CONFIG["eos_token_id"],
)
WB_ARMS = {"wb": [], "wb, tiled": ["train.tiled_mlp=true"]}


def write_model(folder: Path) -> Path:
    """Write the model, with the tokenizer of `tiny`, under which a letter is a token."""
    model = tiny.materialise(folder / "weights", 0)
    (model / "model.safetensors").unlink()
    tokenizer = model / "tokenizer_config.json"
    limit = {"model_max_length": LLAMA.max_position_embeddings}
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | limit))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LLAMA, dtype=torch.bfloat16).save_pretrained(model)
    return model


def write_project(folder: Path, model: Path, dtype: str, length: int) -> dict[str, Any]:
    """Write the example and wb.yaml. Return TRL's job, with the same tokens."""
    letters = "".join(random.Random(0).choices(string.ascii_lowercase, k=length - 2))
    text = {"prompt": "a", "completion": letters}
    (folder / "rows.jsonl").write_text(json.dumps(text) + "\n")
    job = {"objective": "sft", "model": str(model), "dtype": dtype}
    sections = {
        "data": {"train": "rows.jsonl", "eval_fraction": 0, "block_size": LLAMA.max_position_embeddings},
        "train": {"steps": 1, "batch_size": 1, "lr": RATE, "warmup": 0, "gradient_checkpointing": True},
        "lora": {"rank": RANK},
        "samples": {"every": 0},
    }
    settings = json.dumps(job | sections)
    (folder / "wb.yaml").write_text(settings)
    example = prepare(build(folder, Document(settings, "wb.yaml")), str(model)).train[0]
    row = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
    arguments = {"lora_rank": RANK, "max_length": None, "gradient_checkpointing": True}
    return job | {"texts": [text], "rows": [row], "lr": RATE, "batch": 1, "arguments": arguments}


def peak_mib(seen: Seen) -> float:
    return max(size for _, size in seen.memory) / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["TRL", *WB_ARMS], default=["TRL", *WB_ARMS])
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    asked = parser.parse_args()
    added = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_model(folder)
        for arm in asked.only:
            peaks = []
            for length in LENGTHS:
                job = write_project(folder, model, asked.dtype, length)
                seen = run_trl(folder, job, ()) if arm == "TRL" else run_wb(folder, WB_ARMS[arm])
                peaks.append(peak_mib(seen))
                step = f"loss {seen.steps[0]['loss']:.5f}, {seen.steps[0]['seconds']:.1f} s"
                print(f"{arm}, {length:,} tokens: {peaks[-1]:,.0f} MiB at the peak, {step}", flush=True)
            added[arm] = peaks[-1] - peaks[0]
    for arm, size in added.items():
        ratio = f", {size / added['TRL']:.2f} times TRL's" if "TRL" in added and arm != "TRL" else ""
        print(f"{arm} adds {size:,.0f} MiB{ratio}")
