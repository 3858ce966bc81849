"""Measures what a run's records cost at default settings, as a share of its training time.

The model has SmolLM2-135M's layers, but fewer, so that 50 steps end soon. Two runs would differ by more than
the cost, so its parts are timed within one.

Usage: python benchmarks/recording.py
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.models.locate import locate_model
from workbench.runs.layout import Run
from workbench.runs.liveness import Heartbeat
from workbench.runs.reader import RunReader

STEPS = 50
LAYERS = 4
COMPLETION_TOKENS = 128


def write_project(root: Path) -> None:
    """Write a model, data for `STEPS` steps and wb.yaml into `root`."""
    tokenizer = AutoTokenizer.from_pretrained(locate_model(Project(root, Settings(model="tiny"))))
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=LAYERS, **sizes)
    for part in (tokenizer, LlamaForCausalLM(config)):
        part.save_pretrained(root / "model")
    rng = random.Random(0)
    completions = ("".join(rng.choices("abcdefgh", k=COMPLETION_TOKENS)) for _ in range(8 * STEPS))
    rows = (json.dumps({"prompt": f"Question {n}", "completion": text}) for n, text in enumerate(completions))
    (root / "train.jsonl").write_text("\n".join(rows))
    # With no evaluation, all that happens between steps is recording.
    (root / "wb.yaml").write_text("model: model\ndata: {train: train.jsonl, eval_fraction: 0}\n")


def train(root: Path) -> tuple[RunReader, float]:
    """Train, and return the finished run and the CPU time that its supervisor took during the steps."""
    command = [sys.executable, "-m", "workbench", "train", "--name", "a", "--nproc", "1", "--detach"]
    subprocess.run(command, cwd=root, check=True, capture_output=True)
    reader = RunReader(Run(root / "runs/a"))
    spent = []
    supervisor = psutil.Process(int(Heartbeat.read(reader.attempt, 0).supervisor[0]))
    while reader.is_live:
        if 0 < reader.step < STEPS:
            spent.append(sum(supervisor.cpu_times()[:2]))
        time.sleep(0.5)
        reader.poll()
    assert reader.status == "finished", reader.outcome
    return reader, spent[-1] - spent[0]


with tempfile.TemporaryDirectory() as folder:
    write_project(Path(folder))
    reader, supervising = train(Path(folder))
    steps = reader.metrics
    attempt = reader.attempt
    statistics = sum(step["phases"]["statistics"] for step in steps)
    training = sum(step["seconds"] for step in steps) - statistics
    costs = {
        "parameter statistics and rows": statistics,
        "records, requests and samples": sum(
            step["time"] - previous["time"] - step["seconds"] for previous, step in pairwise(steps)
        ),
        "samples after the last step": attempt.samples.stat().st_mtime - attempt.records.stat().st_mtime,
    }
print(f"{len(steps)} steps of {steps[0]['tokens']} tokens in {training:.1f} s")
for name, seconds in (costs | {"all of it": sum(costs.values())}).items():
    print(f"{name:32}{seconds:6.2f} s {seconds / training:7.2%}")
print(f"the supervisor, beside the run, took {supervising / training:.2%} of one core")
