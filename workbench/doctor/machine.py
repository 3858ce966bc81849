"""Describes this machine for the doctor's report, and checks that it has compilers and disk space."""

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
_OPTIMIZER_BYTES = 12
"""What a checkpoint holds for each trained parameter besides the weight: its fp32 master and two moments."""


def _devices(hardware: Hardware) -> list[str]:
    if not hardware.gpus:
        return [f"CPU ({platform.machine()}, {psutil.cpu_count()} threads)"]
    gpus = [torch.cuda.get_device_properties(index) for index in range(len(hardware.gpus))]
    return [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda})" for gpu in gpus]


def _compilers(hardware: Hardware) -> dict[str, str | None]:
    programs = {"c++": os.environ.get("CXX", "c++"), "ninja": "ninja"}
    if hardware.gpus:
        programs["nvcc"] = "nvcc"
    cuda_folder = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    # pip installs ninja beside Python, which is not on PATH unless the environment has been activated.
    search_path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable), str(cuda_folder)])
    return {name: shutil.which(program, path=search_path) for name, program in programs.items()}


def describe(hardware: Hardware, project_root: Path) -> Machine:
    """Describe this machine. The free disk space is that of the project's folder."""
    return Machine(
        devices=_devices(hardware),
        native_dtypes=[name for name in DTYPES if name in hardware.native_dtypes],
        memory_bytes=psutil.virtual_memory().total,
        disk_free_bytes=shutil.disk_usage(project_root).free,
        versions={"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        compilers=_compilers(hardware),
    )


def findings(
    machine: Machine, trained_parameters: int, dtype: str, keep_checkpoints: int
) -> Iterator[Finding]:
    """Note a missing compiler, and warn if the disk is too small for a long run's checkpoints."""
    missing = [name for name, path in machine.compilers.items() if path is None]
    if missing:
        message = (
            f"no {' or '.join(missing)} was found. wb's own settings compile nothing, but DeepSpeed's fused "
            "optimizers and NVMe offload do"
        )
        yield Finding("note", "compiler", message)
    checkpoint = trained_parameters * (_OPTIMIZER_BYTES + DTYPES[dtype].bytes)
    # Two more than are kept: the best one, and a new one that is written before the oldest is deleted.
    needed = checkpoint * (keep_checkpoints + 2)
    if machine.disk_free_bytes < needed:
        message = (
            f"{machine.disk_free_bytes / 1e9:.3g} GB is free, a checkpoint takes {checkpoint / 1e9:.3g} GB, "
            f"and a long run holds {needed / 1e9:.3g} GB of them. It would stop when one cannot be saved"
        )
        yield Finding("warning", "disk", message, "Free some space, or lower train.keep_checkpoints.")
