"""Record the load on a node while a run lasts: its processors, memory and GPUs."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from workbench.runs import lines
from workbench.runs.layout import Attempt

FIRST_SAMPLE_SECONDS = 1.0
"""The first reading comes early, so that a short run has one."""
SAMPLE_SECONDS = 5.0

_GPU_READINGS: dict[str, Callable[[Any], Any]] = {
    "name": lambda gpu: pynvml.nvmlDeviceGetName(gpu),
    "utilization": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory_used": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "power": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,  # from milliwatts
    "temperature": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
}


def _gpus() -> list[dict[str, Any]]:
    """Read each GPU. A reading that a device does not offer, as under MIG, is left out."""
    gpus: list[dict[str, Any]] = []
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append({"index": index})
            for name, read in _GPU_READINGS.items():
                with suppress(pynvml.NVMLError):
                    gpus[-1][name] = read(handle)
    return gpus


class SystemLog(threading.Thread):
    """Appends a reading to the node's system file every few seconds, until `ended` is set.

    It is a thread of its own, since a call to a failing GPU's driver can hang for good.
    """

    def __init__(self, attempt: Attempt, node: int, pids: Callable[[], dict[int, int]]) -> None:
        """`pids` is called for each reading, and maps each of the node's ranks to its process."""
        super().__init__(daemon=True)
        self.path = attempt.system(node)
        self.pids = pids
        self.ended = threading.Event()
        self._processes: dict[int, psutil.Process] = {}

    def run(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
        with suppress(Exception):
            self._sample()  # psutil measures CPU use from one call to the next, so this one is dropped
        pause = FIRST_SAMPLE_SECONDS
        while not self.ended.wait(pause):
            pause = SAMPLE_SECONDS
            with suppress(Exception):  # such as a full disk, which may be gone by the next time
                lines.append(self.path, self._sample())

    def _sample(self) -> dict[str, Any]:
        memory = psutil.virtual_memory()
        ranks = []
        for rank, pid in self.pids().items():
            with suppress(psutil.Error):
                process = self._processes.setdefault(pid, psutil.Process(pid))
                ranks.append(
                    {"rank": rank, "cpu": process.cpu_percent(), "memory": process.memory_info().rss}
                )
        return {
            "time": time.time(),
            "cpu": psutil.cpu_percent(),
            "memory_used": memory.total - memory.available,
            "memory_total": memory.total,
            "ranks": ranks,
            "gpus": _gpus(),
        }
