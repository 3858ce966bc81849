"""Keeps the accounts of a simulated rank: its live tensors, what it sends, and when it waits."""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from workbench.memory.simulate import Simulation
from workbench.memory.workload import pinned_bytes

_BLOCK_BYTES = 512
"""CUDA's allocator hands out multiples of this."""
_PACKAGES = ("workbench", "deepspeed", "transformers", "peft", "bitsandbytes")
_PLUMBING = ("simulation", "comm", "accelerator", "nvtx.py")
_PASSES = ("forward", "backward")


@cache
def _short_name(file: str) -> str | None:
    """Name a source file from its package down, or return None if it says nothing of what a run is doing."""
    parts = Path(file).parts
    starts = [index for index, part in enumerate(parts) if part in _PACKAGES]
    if not starts or any(part in _PLUMBING for part in parts[starts[-1] :]):
        return None
    return "/".join(parts[starts[-1] :])


def current_place() -> str:
    """Name the line that is running or, if autograd is running a node of its own, that node."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if name := _short_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        if frame.f_code.co_name == "_engine_run_backward" and (node := torch._C._current_autograd_node()):
            return str(node.name())
        frame = frame.f_back
    return "torch"


def _most_first(counts: dict[str, float]) -> dict[str, int]:
    return {place: round(counts[place]) for place in sorted(counts, key=counts.__getitem__, reverse=True)}


class Ledger:
    """Memory is followed through the whole run. Traffic and waits are counted in `measured_step` alone."""

    def __init__(self, measured_step: int, is_gpu: bool) -> None:
        self.measured_step = measured_step
        self.is_gpu = is_gpu
        self.step: int | None = None
        """The step that is being trained. None between steps."""
        self.phase = "start"
        self.is_updating = False
        """Whether the engine is working through an update's micro-batches, or stepping after them."""
        self.repeats = 1.0
        """How many times a real run would do what is being done once."""
        self.live_bytes = 0
        self.mixed_devices: set[str] = set()
        self.micro_batches = 0
        self._storages: dict[int, tuple[int, str]] = {}
        self._held: Counter[str] = Counter()
        self._phase_peaks: Counter[str] = Counter()
        self._peak_bytes = 0
        self._peak_at: tuple[str, str, dict[str, int]] = ("", "", {})
        self._host_bytes = self._host_peak = 0
        self._spare_pinned: Counter[int] = Counter()
        self._sent = self._copied = self._gathered = self._gathered_late = 0.0
        self._waits: dict[str, float] = defaultdict(float)
        self._micro_batch_waits: dict[str, float] = defaultdict(float)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Book all that happens in this context to `phase`."""
        outer, self.phase = self.phase, phase
        self.borrow(0)
        try:
            yield
        finally:
            self.phase = outer

    @property
    def _weight(self) -> float:
        return self.repeats if self.step == self.measured_step else 0

    def allocate(self, tensor: torch.Tensor) -> None:
        """Count a tensor's storage on the device until it is freed, unless it is counted already."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key in self._storages:
            return
        size, place = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES, current_place()
        self._storages[key] = size, place
        self._held[place] += size
        self.live_bytes += size
        weakref.finalize(storage, self._free, key)
        self.borrow(0)

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's storage is being counted on the device."""
        return tensor.untyped_storage()._cdata in self._storages

    def _free(self, key: int) -> None:
        size, place = self._storages.pop(key)
        self._held[place] -= size
        self.live_bytes -= size

    def borrow(self, size: int) -> None:
        """Note that `size` bytes beyond the live tensors are in use for a moment, as inside a kernel."""
        total = self.live_bytes + size
        if total > self._phase_peaks[self.phase]:
            self._phase_peaks[self.phase] = total
        if total > self._peak_bytes:
            self._peak_bytes = total
            self._peak_at = self.phase, current_place(), {**self._held, "inside the kernel": size}

    def allocate_on_host(self, tensor: torch.Tensor, is_pinned: bool = False) -> None:
        """Count a tensor's storage in host memory. torch keeps freed pinned buffers, and reuses them."""
        if not self.is_gpu:
            return self.allocate(tensor)
        storage = tensor.untyped_storage()
        size = pinned_bytes(storage.nbytes()) if is_pinned else storage.nbytes()
        if is_pinned:
            weakref.finalize(storage, lambda: self._spare_pinned.update([size]))
            if self._spare_pinned[size]:
                self._spare_pinned[size] -= 1
                return
        self._host_bytes += size
        self._host_peak = max(self._host_peak, self._host_bytes)
        if not is_pinned:
            weakref.finalize(storage, self._free_on_host, size)

    def _free_on_host(self, size: int) -> None:
        self._host_bytes -= size

    def send(self, size: float) -> None:
        """Count bytes that go to other ranks."""
        self._sent += self._weight * size

    def gather(self, count: int) -> None:
        """Count weights that ZeRO-3 gathers."""
        self._gathered += self._weight * count

    def miss(self, count: int) -> None:
        """Count those of them that a module needed before their gathering had begun."""
        self._gathered_late += self._weight * count

    def copy(self, size: int) -> None:
        """Count bytes that go between the device and the host."""
        self._copied += self._weight * size * self.is_gpu

    def wait(self) -> None:
        """Count a moment at which the host stops until the device has caught up."""
        if self._weight and self.is_gpu:
            self._waits[current_place()] += self._weight
            if self.is_updating and self.phase in _PASSES:
                self._micro_batch_waits[current_place()] += self._weight

    def result(self) -> Simulation:
        """Sum up the run."""
        phase, place, held = self._peak_at
        large = {where: size for where, size in Counter(held).most_common() if size >= self._peak_bytes / 500}
        return Simulation(
            peak_bytes=self._peak_bytes,
            peak_phase=phase,
            peak_place=place,
            phase_peaks=dict(self._phase_peaks),
            held_at_peak=large,
            host_bytes=self._host_peak,
            sent_bytes=round(self._sent),
            copied_bytes=round(self._copied),
            waits=_most_first(self._waits),
            micro_batch_waits=_most_first(self._micro_batch_waits),
            mixed_devices=sorted(self.mixed_devices),
            micro_batches=self.micro_batches,
            prefetched=max(1 - self._gathered_late / self._gathered, 0) if self._gathered else None,
        )
