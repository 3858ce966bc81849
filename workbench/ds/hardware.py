"""What this machine computes on, found without importing torch."""

import os
import runpy
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import pynvml

_CPU_FLAGS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"}}


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[str, ...] = ()
    native_dtypes: frozenset[str] = frozenset({"fp32"})
    unusable_gpus: int = 0
    """Present, but the installed torch has no CUDA."""


def _visible_gpus() -> list[tuple[str, int]]:
    """Each one's name and major compute capability."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [
            (pynvml.nvmlDeviceGetName(h), pynvml.nvmlDeviceGetCudaComputeCapability(h)[0]) for h in handles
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


def detect() -> Hardware:
    gpus = _visible_gpus()
    if gpus and _torch_has_cuda():
        native = {"fp32", "fp16", "bf16"} if all(major >= 8 for _, major in gpus) else {"fp32", "fp16"}
        return Hardware(tuple(name for name, _ in gpus), frozenset(native))
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    native = {"fp32"} | {dtype for dtype, needed in _CPU_FLAGS.items() if needed & flags}
    return Hardware((), frozenset(native), unusable_gpus=len(gpus))
