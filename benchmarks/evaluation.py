"""Times `wb eval` on short rows against a loop that calls transformers' `generate` on one row at a time.

Both run in fp32 as whole processes, so both pay for their imports and for loading the model. `wb eval` also
tokenizes the file, runs its self-check and measures the loss. Every completion must be the same in both.

The loop takes minutes, so by default it does the first 50 of the 200 rows, and its time on those is scaled
up. Its start is counted once. With 200 as LOOP_ROWS, nothing is scaled.

Usage: python benchmarks/evaluation.py [LOOP_ROWS] [MODEL]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

TARGET = 4
ROWS = 200
MAX_NEW_TOKENS = 16


def write_sums(path: Path, count: int) -> None:
    numbers = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            first, second = numbers.randrange(2, 30), numbers.randrange(2, 30)
            question = numbers.choice(["What is {} + {}?", "Add {} and {}.", "What is the sum of {} and {}?"])
            row = {"prompt": question.format(first, second), "completion": str(first + second)}
            file.write(json.dumps(row) + "\n")


def generate_row_by_row(name: str, count: int) -> None:
    """The script that a user would write. It writes loop.jsonl, and the loop's own times to loop.json."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    wall, cpu = time.perf_counter(), time.process_time()
    with open("rows.jsonl") as rows, open("loop.jsonl", "w") as output:
        for line in rows.readlines()[:count]:
            turns = [{"role": "user", "content": json.loads(line)["prompt"]}]
            inputs = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            ).to(device)
            ids = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
            text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            output.write(json.dumps({"completion": text}) + "\n")
    Path("loop.json").write_text(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))


def timed(name: str, folder: Path, *arguments: str) -> tuple[float, float]:
    """Run Python with these arguments. Print and return its wall time and its CPU time."""
    started, before = time.perf_counter(), os.times()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True)
    wall, after = time.perf_counter() - started, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{name}: {wall:.1f} s, {cpu:.1f} CPU seconds", flush=True)
    return wall, cpu


def completions(path: Path) -> list[str]:
    return [json.loads(line)["completion"] for line in path.read_bytes().splitlines()]


def main(rows: str = "50", model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    # Download first, so that the download is not timed.
    snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    flags = ["--data=rows.jsonl", "--metric=number", "--predictions=wb.jsonl", "--dtype=fp32", "--nproc=1"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_sums(folder / "rows.jsonl", ROWS)
        limit = f"--max-new-tokens={MAX_NEW_TOKENS}"
        ours = timed("wb eval", folder, "-m", "workbench", "eval", model, *flags, limit)
        part = timed(f"the loop on {rows} rows", folder, str(Path(__file__).resolve()), "--loop", model, rows)
        on_rows = json.loads((folder / "loop.json").read_text())
        loop = [total + own * (ROWS / int(rows) - 1) for total, own in zip(part, on_rows, strict=True)]
        print(f"the loop on {ROWS} rows: {loop[0]:.1f} s, {loop[1]:.1f} CPU seconds")
        first_rows = completions(folder / "wb.jsonl")[: int(rows)]
        pairs = zip(first_rows, completions(folder / "loop.jsonl"), strict=True)
        same = sum(first == second for first, second in pairs)
    by_wall, by_cpu = loop[0] / ours[0], loop[1] / ours[1]
    print(f"{same} of {rows} completions are the same")
    print(f"wb eval is {by_wall:.1f} times as fast by wall time, and {by_cpu:.1f} times by CPU time")
    if same != int(rows) or by_wall < TARGET:
        sys.exit("The target is missed.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--loop"]:
        generate_row_by_row(sys.argv[2], int(sys.argv[3]))
    else:
        main(*sys.argv[1:])
