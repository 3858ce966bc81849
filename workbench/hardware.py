"""Detects this machine's GPUs, native dtypes and memory, without importing torch."""

import os
import platform
import runpy
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml

# For each 16-bit dtype, the flags in /proc/cpuinfo (x86, then Arm) of which any one means native support.
_CPU_FLAGS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"}}
_FIRST_CAPABILITY_WITH_BF16 = 8  # Ampere

LIBRARIES = ("wb-workbench", "torch", "deepspeed", "transformers", "tokenizers", "numpy")
"""The packages whose versions a run records."""


@dataclass(frozen=True)
class Hardware:
    """What one machine offers for training.

    Memory sizes are totals and not what is free, so that other programs change no decision.
    """

    gpus: tuple[str, ...] = ()
    """The name of each GPU that training can use."""
    native_dtypes: frozenset[str] = frozenset({"fp32"})
    """The dtypes that the GPUs, or without GPUs the CPU, have instructions for. Other dtypes are emulated."""
    unusable_gpus: int = 0
    """The number of GPUs that cannot be used because the installed torch has no CUDA."""
    gpu_memory: int = 0
    """The memory of the smallest GPU, in bytes. 0: unknown."""
    host_memory: int = 0
    """The host memory that this process may use, in bytes. 0: unknown."""


class _Gpu(NamedTuple):
    name: str
    major_capability: int
    memory: int


def _describe_gpu(index: int) -> _Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    name = pynvml.nvmlDeviceGetName(handle)
    major_capability, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = 0
    with suppress(pynvml.NVMLError):  # NVML gives none under MIG, or for a GPU that shares the host's memory
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return _Gpu(name, major_capability, memory)


def _visible_gpus() -> list[_Gpu]:
    """List the GPUs that CUDA would see. NVML itself ignores CUDA_VISIBLE_DEVICES."""
    try:
        pynvml.nvmlInit()
        gpus = [_describe_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not gpus:
        return gpus
    visible = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal() and int(entry) < len(gpus):
            visible.append(gpus[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            visible.append(gpus[0])  # a device named by UUID is assumed to be like the first
        else:
            break  # as CUDA does, at the first entry that is not a device
    return visible


def _torch_has_cuda() -> bool:
    """Run torch/version.py on its own to find out, since importing torch takes seconds."""
    spec = find_spec("torch")
    if spec is None or not spec.origin:
        return False
    return bool(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def _host_memory() -> int:
    """Return the machine's memory, or the lowest limit on this process's cgroup and those above it.

    Containers and Slurm set such limits.
    """
    sizes = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    cgroup = Path()
    if membership.exists():
        cgroup = Path(membership.read_text().rpartition("0::/")[2].strip())  # cgroup v2's line is 0::/PATH
    for group in (cgroup, *cgroup.parents):
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            sizes.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return min(sizes)


def detect() -> Hardware:
    """Describe this machine."""
    gpus = _visible_gpus()
    if gpus and _torch_has_cuda():
        native = {"fp32", "fp16"}
        if all(gpu.major_capability >= _FIRST_CAPABILITY_WITH_BF16 for gpu in gpus):
            native.add("bf16")
        return Hardware(
            gpus=tuple(gpu.name for gpu in gpus),
            native_dtypes=frozenset(native),
            gpu_memory=min(gpu.memory for gpu in gpus),
            host_memory=_host_memory(),
        )
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    native = {"fp32"} | {dtype for dtype, supporting in _CPU_FLAGS.items() if supporting & flags}
    return Hardware(native_dtypes=frozenset(native), unusable_gpus=len(gpus), host_memory=_host_memory())


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def environment(hardware: Hardware) -> dict[str, Any]:
    """Describe the machine and the installed libraries, for the record that a run keeps of each launch."""
    return {
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES},
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": list(hardware.gpus),
    }
