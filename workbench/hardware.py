"""What this machine computes on, found without importing torch."""

import os
import platform
import runpy
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import pynvml

_CPU_FLAGS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"}}


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[str, ...] = ()
    native_dtypes: frozenset[str] = frozenset({"fp32"})
    unusable_gpus: int = 0
    """Present, but the installed torch has no CUDA."""
    gpu_memory: int = 0
    """Of the smallest, in bytes. Totals, so that what else is running changes no decision. 0: unknown."""
    host_memory: int = 0
    """0: unknown."""


def _memory(gpu: Any) -> int:
    with suppress(pynvml.NVMLError):  # not told under MIG, nor where it is the host's own
        return pynvml.nvmlDeviceGetMemoryInfo(gpu).total
    return 0


def _visible_gpus() -> list[tuple[str, int, int]]:
    """Each one's name, major compute capability and memory."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [
            (pynvml.nvmlDeviceGetName(h), pynvml.nvmlDeviceGetCudaComputeCapability(h)[0], _memory(h))
            for h in handles
        ]
    except pynvml.NVMLError:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not gpus:
        return gpus
    # CUDA stops at the first entry that is no device. One named by UUID is taken to be like the first.
    entries = takewhile(
        lambda entry: entry.startswith(("GPU-", "MIG-")) or (entry.isdecimal() and int(entry) < len(gpus)),
        map(str.strip, visible.split(",")),
    )
    return [gpus[int(entry) if entry.isdecimal() else 0] for entry in entries]


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(
        spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    )


def _host_memory() -> int:
    """The machine's, or less where a container or Slurm sets a limit on this process's group or a parent."""
    groups, sizes = Path("/proc/self/cgroup"), [psutil.virtual_memory().total]
    own = Path(groups.read_text().rpartition("0::/")[2].strip() if groups.exists() else "")
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            sizes.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return min(sizes)


def detect() -> Hardware:
    gpus = _visible_gpus()
    if gpus and _torch_has_cuda():
        native = {"fp32", "fp16", "bf16"} if all(major >= 8 for _, major, _ in gpus) else {"fp32", "fp16"}
        names, _, sizes = zip(*gpus, strict=True)
        return Hardware(names, frozenset(native), 0, min(sizes), _host_memory())
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    native = {"fp32"} | {dtype for dtype, needed in _CPU_FLAGS.items() if needed & flags}
    return Hardware((), frozenset(native), len(gpus), 0, _host_memory())


LIBRARIES = ("wb-workbench", "torch", "deepspeed", "transformers", "tokenizers", "numpy")


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def environment(hardware: Hardware) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES},
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": list(hardware.gpus),
    }
