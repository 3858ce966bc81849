"""wb against TRL on the same model, examples, order and dtype, in interleaved rounds. Prints a table.

DATA is a folder with alpaca.json and preference-alpaca.json. The first step of each run is not timed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from workbench.config.document import Document
from workbench.config.project import build
from workbench.data.dataset import Example
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model
from workbench.worker.batches import count_labels, count_tokens
from workbench.worker.loading import read_config, torch_dtype

BATCH, RATE = 8, 2e-5
FILES = {"sft": "alpaca.json", "dpo": "preference-alpaca.json"}
UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_ARMS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {
        "TRL, defaults": {},
        "TRL, no padding": UNCHECKPOINTED | {"padding_free": True, "max_length": None},
        "TRL, one example a pass": UNCHECKPOINTED
        | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
    },
    "dpo": {"TRL, defaults": {}},
}


def matmul_rate(dtype: str) -> float:
    """FLOP/s of a large product."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, seconds = torch.randn(size, size, device=device, dtype=torch_dtype(dtype)), []
    for _ in range(9):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / median(seconds)


def useful_flops(model: str, examples: list[Example]) -> float:
    """Of a Llama's weights, forward and backward: the layers on every token and the head on each label."""
    config = read_config(model)
    heads = config.num_attention_heads + config.num_key_value_heads
    layer = config.hidden_size * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    head = config.hidden_size * config.vocab_size
    return 6 * (config.num_hidden_layers * layer * count_tokens(examples) + head * count_labels(examples))


def as_row(example: Example) -> dict[str, list[int]]:
    if not example.rejected:
        return {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
    answers = {"chosen_ids": example.labels, "rejected_ids": example.rejected.labels}
    prompt = example.input_ids[: (example.labels != -100).argmax()]
    return {"prompt_ids": prompt.tolist()} | {
        name: ids[ids != -100].tolist() for name, ids in answers.items()
    }


def watch(command: list[str], folder: Path) -> tuple[float, int]:
    """When it started, and the peak resident memory of it and all that it started."""
    started, peak = time.time(), 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen([sys.executable, *command], cwd=folder, stdout=log, stderr=subprocess.STDOUT)
    while process.poll() is None:
        try:
            peak = max(peak, sum(x.memory_info().rss for x in (process, *process.children(recursive=True))))
        except psutil.Error:
            continue
        time.sleep(0.1)
    if process.returncode:
        sys.exit((folder / "log").read_text()[-3000:])
    return started, peak


def run_arm(arm: str, job: dict[str, Any], folder: Path) -> tuple[list[dict[str, Any]], float, int]:
    if arm == "wb":
        shutil.rmtree(folder / "runs", ignore_errors=True)
        started, peak = watch(["-m", "workbench", "train", "--name", "a"], folder)
        records = map(json.loads, (folder / "runs/a/attempts/1/records.jsonl").read_text().splitlines())
        return [record for record in records if record["kind"] == "step"], started, peak
    arguments = {"learning_rate": RATE, "per_device_train_batch_size": BATCH, "num_train_epochs": 1}
    (folder / "job.json").write_text(
        json.dumps(job | {"arguments": arguments | TRL_ARMS[job["objective"]][arm]})
    )
    started, peak = watch(
        [str(Path(__file__).resolve().with_name("trl_arm.py")), str(folder / "job.json")], folder
    )
    return json.loads((folder / "trl.json").read_text()), started, peak


def compare(objective: str, options: argparse.Namespace, folder: Path) -> None:
    job = {"objective": objective, "model": options.model, "dtype": options.dtype}
    data = {"train": str(options.data.resolve() / FILES[objective]), "eval_fraction": 0}
    train = {"steps": options.steps, "batch_size": BATCH, "lr": RATE, "schedule": "constant", "warmup": 0}
    (folder / "wb.yaml").write_text(json.dumps(job | {"data": data, "train": train}))
    project = build(folder, Document((folder / "wb.yaml").read_text(), "wb.yaml"))
    dataset = prepare(project, model := locate_model(project))
    examples = [dataset.train[index] for step in range(options.steps) for index in dataset.batch(step + 1)]
    job |= {"model": model, "rows": [*map(as_row, examples)]}
    timed = examples[BATCH:]
    amount, unit = (count_tokens(timed), "tokens") if objective == "sft" else (len(timed), "pairs")

    rounds, losses = defaultdict(list), {}
    for _ in range(options.rounds):
        for arm in ("wb", *TRL_ARMS[objective]):
            rate = matmul_rate(options.dtype)
            metrics, started, peak = run_arm(arm, job, folder)
            first, seconds = metrics[0], metrics[-1]["time"] - metrics[0]["time"]
            losses[arm] = [entry["loss"] for entry in metrics]
            gap = max(abs(own - other) for own, other in zip(losses[arm], losses["wb"], strict=True))
            share = useful_flops(model, timed) / seconds / rate
            waits = first["time"] - first["seconds"] - started, first["time"] - started
            rounds[arm].append((amount / seconds, share, peak / 2**20, *waits, gap))
            print(objective, arm, rounds[arm][-1], file=sys.stderr, flush=True)
    print(f"\n| {objective} | {unit}/s | wb is | of matmul | peak MiB | step 1 begins, ends | loss gap |")
    print("|---" * 7 + "|")
    medians = {arm: [median(column) for column in zip(*own, strict=True)] for arm, own in rounds.items()}
    for arm, (speed, share, peak, begins, ends, gap) in medians.items():
        cells = [
            arm,
            f"{speed:.3g}",
            f"{medians['wb'][0] / speed:.2f}×",
            f"{share:.0%}" * (objective == "sft"),
        ]
        print("|", " | ".join([*cells, f"{peak:,.0f}", f"{begins:.0f} s, {ends:.0f} s", f"{gap:.0e}"]), "|")
    if max(own[-1] for own in medians.values()) > (1e-3 if options.dtype == "fp32" else 5e-2):
        sys.exit(f"the losses disagree: {losses}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("objectives", nargs="*", default=list(FILES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--dtype", default="bf16" if torch.cuda.is_available() else "fp32", choices=["fp32", "bf16"]
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    chosen = parser.parse_args()
    for name in chosen.objectives:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, chosen, Path(scratch))
