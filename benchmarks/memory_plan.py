"""`wb config plan` beside the growth of a real worker's peak resident memory, on a CPU. Linux only.

Usage: python benchmarks/memory_plan.py [KEY=VALUE ...]

Each case trains two steps and saves. Its growth is the peak less what the worker held before it loaded the
model. The settings given apply to every case, as in `dtype=bf16` or `deepspeed.zero_stage=3`.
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
from workbench.memory.sizes import workload_of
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


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def in_a_copy(work: Callable[[], object], log: Path) -> None:
    """A forked process has the imports already, and its own peak."""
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
    os.environ.update(local_environment(0, 1, "cpu", project.runs / "store"))
    setup.join_ranks()
    before = resident("VmRSS")
    loop.train(Run(project.runs / "case").attempts()[-1])
    (project.root / "growth").write_text(str(resident("VmHWM") - before))


def main(root: Path) -> None:
    words = random.Random(0).choices(["tide", "rope", "gull", "the", "a", "harbour", "at", "dawn."], k=20_000)
    (root / "text.txt").write_text(" ".join(words))
    print(f"{'model':32}{'batch':>6}{'plan, MiB':>11}{'measured':>10}{'error':>8}")
    for model in MODELS:
        for size in BATCH_SIZES:
            changes = overrides([f"model={model}", f"train.batch_size={size}", *sys.argv[1:]])
            project = build(root, Document(SETTINGS, "wb.yaml"), changes)
            in_a_copy(partial(Start(project, "case").attempt, Cluster()), root / "log")
            in_a_copy(partial(train, project), root / "log")
            shutil.rmtree(project.runs)
            planned = option_for(project, workload_of(project), Hardware()).estimate.device_bytes
            measured = int((root / "growth").read_text())
            error = planned / measured - 1
            print(f"{model:32}{size:6}{planned >> 20:11,}{measured >> 20:10,}{error:+8.0%}", flush=True)


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
