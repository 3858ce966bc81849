"""What this machine offers a run."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from workbench.doctor.report import Machine
from workbench.dtypes import DTYPES
from workbench.findings import Finding
from workbench.hardware import Hardware

_LIBRARIES = ("torch", "deepspeed", "transformers")
_STATE_BYTES = 12  # fp32 masters and Adam's two moments


def describe(hardware: Hardware, root: Path) -> Machine:
    devices = [torch.cuda.get_device_properties(index) for index in range(len(hardware.gpus))]
    tools = {"c++": os.environ.get("CXX", "c++"), "ninja": "ninja"} | ({"nvcc": "nvcc"} if devices else {})
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable), str(cuda)])
    return Machine(
        devices=[
            f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda})" for gpu in devices
        ]
        or [f"CPU ({platform.machine()}, {psutil.cpu_count()} threads)"],
        native_dtypes=[name for name in DTYPES if name in hardware.native_dtypes],
        memory_bytes=psutil.virtual_memory().total,
        disk_free_bytes=shutil.disk_usage(root).free,
        versions={"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        compilers={name: shutil.which(program, path=folders) for name, program in tools.items()},
    )


def findings(machine: Machine, trained: int, dtype: str, kept: int) -> Iterator[Finding]:
    if missing := [name for name, path in machine.compilers.items() if path is None]:
        yield Finding(
            "note",
            "compiler",
            f"no {' or '.join(missing)} was found. wb's own settings compile nothing, but DeepSpeed's fused "
            "optimizers and NVMe offload do",
        )
    # A new checkpoint is whole before an old one goes, and the best is kept beside the newest.
    checkpoint = trained * (_STATE_BYTES + DTYPES[dtype].bytes)
    if machine.disk_free_bytes < (needed := checkpoint * (kept + 2)):
        message = (
            f"{machine.disk_free_bytes / 1e9:.3g} GB is free, a checkpoint takes {checkpoint / 1e9:.3g} GB, "
            f"and a long run holds {needed / 1e9:.3g} GB of them. It would stop when one cannot be saved"
        )
        yield Finding("warning", "disk", message, "Free some space, or lower train.keep_checkpoints.")
