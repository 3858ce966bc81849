"""Compare the estimate of `wb config plan` with the peak that torch allocates on one GPU.

Each case is a random Llama in bf16 that trains three steps on rows of 1,024 tokens, and saves. Files of
tensors are not really written: that takes minutes, and no memory on the GPU. --small tries the script with
no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

from workbench.commands.common.options import overrides
from workbench.commands.starting import Start
from workbench.config.document import Document
from workbench.config.project import Project, build
from workbench.hardware import detect
from workbench.launch.cluster import Cluster
from workbench.launch.process.ranks import local_environment
from workbench.memory.fit import GIB, option_for
from workbench.memory.networks import workload_of

SETTINGS = """
dtype: bf16
data: {train: rows.json, eval_fraction: 0, block_size: 1024}
train: {steps: 3, batch_size: 4, micro_batch_size: 2}
samples: {every: 0}
launch: {nproc: 1}
"""
LORA, CHECKPOINTED = "lora.rank=16", "train.gradient_checkpointing=true"
STAGE_1, STAGE_3, OFFLOAD = "deepspeed.zero_stage=1", "deepspeed.zero_stage=3", "deepspeed.offload=optimizer"
LARGEST = ["train.batch_size=16", "train.micro_batch_size=auto"]
CASES = {
    "1B": [],
    "1B, 16,384 tokens at once": LARGEST,
    "1B, ZeRO-1": [STAGE_1],
    "1B, ZeRO-3": [STAGE_3],
    "1B, offload": [OFFLOAD],
    "1B, ZeRO-3, offload of all": [STAGE_3, "deepspeed.offload=all"],
    "1B, LoRA": [LORA],
    "1B, LoRA, fp32": [LORA, "dtype=fp32"],
    "2B": [],
    "2B, offload": [OFFLOAD],
    "8B, LoRA": [LORA],
    "8B, LoRA, checkpointing, 16,384 tokens at once": [LORA, CHECKPOINTED, *LARGEST],
    "8B, LoRA, ZeRO-3, offload of all": [LORA, STAGE_3, "deepspeed.offload=all"],
    "8B, QLoRA": [LORA, "lora.base_4bit=true"],
}
"""By a name that begins with the model's size: the settings."""


def train(project: Project) -> dict[str, float]:
    """Be the only rank of a run. Return the peaks of allocated bytes by phase, and of reserved bytes."""
    import torch

    from workbench.worker import loop
    from workbench.worker.process import setup

    peaks: dict[str, float] = {}

    def measured(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            peaks[phase] = max(peaks.get(phase, 0), torch.cuda.max_memory_allocated())
            peaks["reserved"] = max(peaks.get("reserved", 0), torch.cuda.max_memory_reserved())
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            return result

        return call

    trainer = loop.Trainer
    trainer.__init__ = measured("loading", trainer.__init__)
    loop.check_run = measured("self-check", loop.check_run)
    trainer._train_step = measured("steps", trainer._train_step)
    trainer.run = measured("saving", trainer.run)
    with (
        patch("shutil.disk_usage", return_value=Mock(free=1 << 50)),
        patch("torch.save", lambda _, path, **__: Path(path).touch()),
        patch("transformers.modeling_utils.safe_save_file", lambda _, path, **__: Path(path).touch()),
    ):
        attempt = Start(project, "case").attempt(Cluster())
        os.environ.update(local_environment(0, 1, "cuda" if detect().gpus else "cpu", project.runs / "store"))
        setup.join_ranks()
        loop.train(attempt)
    return peaks


def project_in(folder: Path) -> Project:
    changes = overrides(json.loads((folder / "settings.json").read_text()))
    return build(folder, Document(SETTINGS, "wb.yaml"), changes)


def row_of(name: str, planned: int, folder: Path) -> str:
    if not (folder / "peaks.json").exists():
        return f"| {name} | failed: {(folder / 'log').read_text()[-1500:]} |"
    peaks = json.loads((folder / "peaks.json").read_text())
    sizes = [planned, *(peaks[key] for key in ("loading", "self-check", "steps", "saving", "reserved"))]
    error = planned / (max(sizes[1:-1]) or planned) - 1
    return f"| {name} | {' | '.join(f'{size / GIB:.1f}' for size in sizes)} | {error:+.0%} |"


def main(names: list[str], models: Path, scratch: Path, is_small: bool) -> None:
    """Run the cases, as many at once as fit with room to spare, and print a table in GiB."""
    from random_llama import write_model, write_rows

    machine = detect()
    cases: list[tuple[str, int, Path, subprocess.Popen[bytes]]] = []
    for number, name in enumerate(names):
        (folder := scratch / f"case-{number}").mkdir()
        model = write_model(models, "small" if is_small else name[:2])
        (folder / "settings.json").write_text(json.dumps([f"model={model}", *CASES[name]]))
        write_rows(folder / "rows.json", 48, 8, 1024, ragged=False)
        project = project_in(folder)
        planned = option_for(project, workload_of(project), machine).estimate.device_bytes
        while live := [size for _, size, _, process in cases if process.poll() is None]:
            if sum(1.3 * size + 6 * GIB for size in (*live, planned)) < machine.gpu_memory:
                break
            time.sleep(0.2)
        with (folder / "log").open("w") as log:
            command = [sys.executable, __file__, "--train", str(folder)]
            cases.append((name, planned, folder, subprocess.Popen(command, stdout=log, stderr=log)))
    print("| case | plan | loading | self-check | steps | saving | reserved | the plan's error |")
    print("|---" * 8 + "|")
    for name, planned, folder, process in cases:
        process.wait()
        print(row_of(name, planned, folder), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--models", type=Path, help="a folder that keeps the models for another time")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.train:
        (asked.train / "peaks.json").write_text(json.dumps(train(project_in(asked.train))))
        os._exit(0)
    if not (detect().gpus or asked.small):
        sys.exit("There is no GPU. --small tries the script without one.")
    with tempfile.TemporaryDirectory() as scratch:
        main(asked.only, asked.models or Path(scratch), Path(scratch), asked.small)
