"""Compare the estimate of `wb config plan` with a real worker's peak resident memory, on a Linux CPU.

Usage: python benchmarks/memory_plan.py [KEY=VALUE ...]

Each case trains two steps and saves. What is measured is the peak, less what the worker held before it
loaded the model. Settings that are given apply to every case, as in `dtype=bf16` or `lora.rank=8`.
"""

import os
import random
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401  (imported once, for all the cases)

from workbench.commands.common.options import overrides
from workbench.commands.starting import Start
from workbench.config.document import Document
from workbench.config.project import Project, build
from workbench.hardware import Hardware
from workbench.launch.cluster import Cluster
from workbench.launch.process.ranks import local_environment
from workbench.memory.fit import option_for
from workbench.memory.networks import workload_of
from workbench.runs.layout import Run
from workbench.worker import loop
from workbench.worker.process import setup

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
BATCH_SIZES = (1, 4)
SETTINGS = """
objective: pretrain
dtype: fp32
data: {train: text.txt, eval_fraction: 0, block_size: 256}
train: {steps: 2}
samples: {every: 0}
launch: {nproc: 1}
"""


def resident_bytes(field: str) -> int:
    """Read this process's current (`VmRSS`) or peak (`VmHWM`) resident memory."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def run_forked(work: Callable[[], object], log: Path) -> None:
    """Run `work` in a forked process, which has the imports already but its own peak. Exit if it fails."""
    if pid := os.fork():
        if os.waitpid(pid, 0)[1]:
            sys.exit(log.read_text()[-3000:])
        return
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        work()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def train(project: Project) -> None:
    """Be the only rank of the prepared run, and write the growth in memory to the file `growth`."""
    os.environ.update(local_environment(0, 1, "cpu", project.runs / "store"))
    setup.join_ranks()
    before = resident_bytes("VmRSS")
    loop.train(Run(project.runs / "case").attempts()[-1])
    (project.root / "growth").write_text(str(resident_bytes("VmHWM") - before))


def main(root: Path) -> None:
    """Print a row for each model and batch size. `root` is an empty folder for the project."""
    words = random.Random(0).choices(["tide", "rope", "gull", "the", "a", "harbour", "at", "dawn."], k=20_000)
    (root / "text.txt").write_text(" ".join(words))
    print(f"{'model':32}{'batch':>6}{'plan, MiB':>11}{'measured':>10}{'error':>8}")
    for model in MODELS:
        for size in BATCH_SIZES:
            changes = overrides([f"model={model}", f"train.batch_size={size}", *sys.argv[1:]])
            project = build(root, Document(SETTINGS, "wb.yaml"), changes)
            run_forked(partial(Start(project, "case").attempt, Cluster()), root / "log")
            run_forked(partial(train, project), root / "log")
            shutil.rmtree(project.runs)
            planned = option_for(project, workload_of(project), Hardware()).estimate.device_bytes
            measured = int((root / "growth").read_text())
            error = planned / measured - 1
            print(f"{model:32}{size:6}{planned >> 20:11,}{measured >> 20:10,}{error:+8.0%}", flush=True)


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
