"""Detects this machine's GPUs, native dtypes and memory, without importing torch."""

import ctypes
import os
import platform
import runpy
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml

from workbench.errors import WorkbenchError

# For each 16-bit dtype, the flags in /proc/cpuinfo (x86, then Arm) of which any one means native support.
_CPU_FLAGS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"}}
_FIRST_CAPABILITY_WITH_BF16 = (8, 0)  # Ampere
_FIRST_CAPABILITY_IN_CUDA_13 = (7, 5)  # Turing
_FIRST_CAPABILITY_NEEDING_CUDA_12_8 = (10, 0)  # Blackwell
_FILE_SYSTEM = Path("/")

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
    mismatch: tuple[str, str] | None = None
    """Why the installed torch cannot run on these GPUs, and the fix. None if it can."""

    def require_usable(self) -> None:
        """Refuse GPUs on which torch would fail at its first operation."""
        if self.mismatch:
            message, fix = self.mismatch
            raise WorkbenchError(message, fix=f"{fix} With CUDA_VISIBLE_DEVICES= wb runs on the CPU.")


class _Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


def _describe_gpu(index: int) -> _Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    name = pynvml.nvmlDeviceGetName(handle)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = 0
    with suppress(pynvml.NVMLError):  # NVML gives none under MIG, or for a GPU that shares the host's memory
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return _Gpu(name, (major, minor), memory)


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


def _memory_by_cuda() -> int:
    """Ask CUDA's own driver for the memory of the smallest visible device. 0 if it does not answer."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.pointer(count)):  # each returns 0 on success
        return 0
    sizes = []
    for index in range(count.value):
        if cuda.cuDeviceGet(ctypes.pointer(device), index):
            return 0
        if cuda.cuDeviceTotalMem_v2(ctypes.pointer(size), device):
            return 0
        sizes.append(size.value)
    return min(sizes, default=0)


def _gpu_memory(gpus: list[_Gpu]) -> int:
    """Return the memory of the smallest GPU, or 0. NVML is asked first, since starting CUDA is slow."""
    is_slice = "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", "")  # NVML would give the whole card's
    by_nvml = 0 if is_slice else min(gpu.memory for gpu in gpus)
    return by_nvml or _memory_by_cuda()


def _torch_cuda() -> tuple[int, ...]:
    """Return the version of CUDA that torch was built for, or () if it has none.

    torch/version.py is run on its own to find out, since importing torch takes seconds.
    """
    spec = find_spec("torch")
    if spec is None or not spec.origin:
        return ()
    built_for = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return tuple(map(int, built_for.split(".")[:2])) if built_for else ()


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _mismatch(gpus: list[_Gpu], cuda: tuple[int, ...]) -> tuple[str, str] | None:
    """Compare the version of CUDA that torch was built for with the GPUs and their driver."""
    built = f"the installed torch is built for CUDA {_dotted(cuda)}"
    install = "a build of torch for CUDA {}, as pytorch.org/get-started describes."
    for gpu in gpus:
        card = f"the {gpu.name} (compute capability {_dotted(gpu.capability)})"
        if cuda >= (13, 0) and gpu.capability < _FIRST_CAPABILITY_IN_CUDA_13:
            return f"{built}, which no longer runs on {card}", "Install " + install.format("12.6")
        if cuda < (12, 8) and gpu.capability >= _FIRST_CAPABILITY_NEEDING_CUDA_12_8:
            return f"{built}, which is too old for {card}", "Install " + install.format("12.8 or later")
    with suppress(pynvml.NVMLError):
        # This version asks the CUDA library that would be loaded, so a compatibility package counts.
        number = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        driver = (number // 1000, number % 1000 // 10)
        if driver[0] < cuda[0]:  # a driver runs every minor version of its own major one
            message = f"{built}, and NVIDIA's driver here runs only up to CUDA {_dotted(driver)}"
            return message, "Update the driver, or install " + install.format(driver[0])
    return None


def _memory_limit_files() -> Iterator[Path]:
    """Yield the file that holds the memory limit of this process's cgroup, and those of the groups above."""
    membership = _FILE_SYSTEM / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2, which has one tree for all controllers
            name = "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            name = "memory.limit_in_bytes"
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for group in (cgroup, *cgroup.parents):
            yield _FILE_SYSTEM / "sys/fs/cgroup" / controllers / group / name


def _host_memory() -> int:
    """Return the machine's memory, or the lowest limit that a container or Slurm has set on this process."""
    sizes = [psutil.virtual_memory().total]
    for path in _memory_limit_files():
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            sizes.append(int(path.read_text()))
    return min(sizes)


def available_memory() -> int:
    """Return how many more bytes this process can take, on the machine and within its own limit."""
    return min(psutil.virtual_memory().available, _host_memory() - psutil.Process().memory_info().rss)


def detect() -> Hardware:
    """Describe this machine."""
    gpus = _visible_gpus()
    if gpus and (cuda := _torch_cuda()):
        native = {"fp32", "fp16"}
        if all(gpu.capability >= _FIRST_CAPABILITY_WITH_BF16 for gpu in gpus):
            native.add("bf16")
        return Hardware(
            gpus=tuple(gpu.name for gpu in gpus),
            native_dtypes=frozenset(native),
            gpu_memory=_gpu_memory(gpus),
            host_memory=_host_memory(),
            mismatch=_mismatch(gpus, cuda),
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
