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
from speed import COMPARISONS, ON_GPU, UNCHECKPOINTED, Comparison, compare
from transformers import AutoModelForCausalLM, LlamaConfig

from workbench.models import tiny

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SMALL = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512}
# Without FlashAttention's own package, TRL has no fast way to leave padding out.
ARMS = COMPARISONS["compile"].arms | {"TRL, defaults": {}, "TRL, no checkpointing": UNCHECKPOINTED}


def write_model(folder: Path, sizes: dict[str, int]) -> Path:
    """It keeps tiny's tokenizer, so a row has as many tokens as bytes."""
    model = tiny.materialise(folder, 0)
    ends = {"bos_token_id": None, "eos_token_id": tiny.CONFIG["eos_token_id"]}
    config = LlamaConfig(**sizes, **ends, num_key_value_heads=8, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    is_small = parser.parse_args().small
    if not (ON_GPU or is_small):
        sys.exit("There is no GPU. --small tries the script without one.")
    steps, size = (3, 2) if is_small else (21, 16)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = write_model(root / "model", SMALL if is_small else LLAMA_1B)
        rows, dtype = write_rows(root / "rows.json", steps * size), "bf16" if ON_GPU else "fp32"
        print(torch.cuda.get_device_name() if ON_GPU else "no GPU")
        print(compare(Comparison("sft", ARMS, steps, size), rows, str(model), dtype, 1, root), flush=True)
        plan = [sys.executable, "-m", "workbench", "config", "plan", "--set=launch.nproc=1"]
        subprocess.run(plan, cwd=root, check=True)
