"""speed.py's comparison for one GPU, offline: a random Llama of 1.2B parameters on made-up rows, in bf16.

Also `wb config plan` beside the measured peak. --small shrinks it all, to try it with no GPU.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from arms import run_wb
from speed import COMPARISONS, GPUS, UNCHECKPOINTED, Comparison, compare
from transformers import AutoModelForCausalLM, LlamaConfig

from workbench.models import tiny

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32768}
# Without FlashAttention's own package, TRL has no fast way to leave padding out.
ARMS = {"wb": [], "TRL, defaults": {}, "TRL, no checkpointing": UNCHECKPOINTED} | COMPARISONS["compile"].arms


def write_model(folder: Path, sizes: dict[str, int]) -> Path:
    """It keeps tiny's tokenizer, so a row has as many tokens as bytes."""
    model = tiny.materialise(folder, 0)
    ends = {"bos_token_id": None, "eos_token_id": tiny.CONFIG["eos_token_id"]}
    heads = sizes["hidden_size"] // 64
    config = LlamaConfig(
        **sizes,
        **ends,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if GPUS else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
    torch.cuda.empty_cache()
    return model


def write_rows(path: Path, count: int) -> Path:
    chance = random.Random(0)

    def text(typical: int, most: int) -> str:
        return "".join(
            chance.choices("abcdefgh", k=1 + min(int(typical * chance.lognormvariate(0, 1)), most))
        )

    path.write_text(json.dumps([{"prompt": text(40, 200), "response": text(200, 800)} for _ in range(count)]))
    return path


def compare_with_plan(root: Path, size: int) -> None:
    """On rows that fill the block, as the plan assumes."""
    rows = [{"prompt": str(number), "response": "a" * 1024} for number in range(3 * size)]
    (root / "full.json").write_text(json.dumps(rows))
    settings = ["data.train=full.json", "data.block_size=1024", "train.steps=3", "launch.nproc=1"]
    command = [sys.executable, "-m", "workbench", "config", "plan", "--json"]
    plan = json.loads(subprocess.check_output([*command, *(f"--set={x}" for x in settings)], cwd=root))
    peak = max(taken for _, taken in run_wb(root, settings, GPUS[:1]).memory)
    print(
        f"planned {plan['current']['device_bytes'] >> 20:,} MiB; took {peak >> 20:,} with the runtime's own"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    is_small = parser.parse_args().small
    if not (GPUS or is_small):
        sys.exit("There is no GPU. --small tries the script without one.")
    steps, size = (3, 2) if is_small else (21, 16)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = write_model(root / "model", SMALL if is_small else LLAMA_1B)
        rows, dtype = write_rows(root / "rows.json", steps * size), "bf16" if GPUS else "fp32"
        print(torch.cuda.get_device_name() if GPUS else "no GPU")
        print(compare(Comparison("sft", ARMS, steps, size), rows, str(model), dtype, 1, root), flush=True)
        compare_with_plan(root, size)
