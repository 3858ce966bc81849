"""Ask for simulated runs, and read their results. The simulator, `workbench.simulation`, is a process apart.

It patches torch and DeepSpeed for good, so it cannot share a process with anything else.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from workbench.config.project import Project
from workbench.hardware import Hardware

UNSEEN = (
    "values, and so overflows and the self-check",
    "time",
    "fragmentation",
    "the memory of CUDA and NCCL themselves",
    "ranks other than the first",
)
"""What a simulation cannot show."""


@dataclass(frozen=True)
class Scenario:
    """A project's settings on `nodes` machines like `machine`."""

    root: Path
    settings: dict[str, Any]
    machine: Hardware
    nodes: int = 1
    cpu_seconds: float = 900
    """The simulation is given up after this much work."""

    @classmethod
    def of(cls, project: Project, machine: Hardware, nodes: int = 1) -> "Scenario":
        """Describe this project as it is set."""
        return cls(project.root, project.settings.model_dump(), machine, nodes)


@dataclass(frozen=True)
class Simulation:
    """What the first rank did in a simulated run. A place is a file and line, or a node of autograd."""

    peak_bytes: int
    """The most bytes of live tensors on the GPU, or in host memory if the plan is for a CPU."""
    peak_phase: str
    peak_place: str
    phase_peaks: dict[str, int]
    """The peak within each phase: start, rollout, forward, backward, optimizer, evaluation, save, ..."""
    held_at_peak: dict[str, int]
    """The bytes that were live at the peak, by the place that allocated them. Small ones are left out."""
    host_bytes: int
    """The peak of the large tensors in host memory, with pinned ones as torch rounds them up."""
    sent_bytes: int
    """What the rank sends to the others in one step, if collectives go round a ring."""
    copied_bytes: int
    """What it copies between the GPU and the host in one step, both ways together."""
    waits: dict[str, int]
    """By place, how often the host waits for the GPU in one step."""
    micro_batch_waits: dict[str, int]
    """Those of `waits` that fall inside a forward or backward pass."""
    mixed_devices: list[str]
    """The operations that were given tensors of both the GPU and the host, which CUDA would refuse."""
    micro_batches: int
    """How many micro-batches the rank ran in one step."""
    prefetched: float | None
    """The share of the weights that ZeRO-3 gathered before they were needed. None if it gathered none."""


@dataclass(frozen=True)
class NotSimulated:
    """Why a scenario could not be simulated."""

    cause: str
    traceback: str = ""

    @property
    def note(self) -> str:
        """The sentence that the plan shows."""
        return f"This could not be simulated, so there is only the estimate. Cause: {self.cause.rstrip('.')}."


SCENARIOS = TypeAdapter(list[Scenario])
RESULT: TypeAdapter[Simulation | NotSimulated] = TypeAdapter(Simulation | NotSimulated)


def result_file(folder: Path, number: int) -> Path:
    """Return the file in which the simulator leaves the result of one scenario."""
    return folder / f"result-{number}.json"


def simulate(scenarios: Sequence[Scenario]) -> list[Simulation | NotSimulated]:
    """Simulate each scenario. The libraries are imported once, which takes longer than most scenarios do."""
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="wb-simulation-") as name:
        folder = Path(name)
        process = subprocess.run(
            # -P keeps the user's files in the current folder from being imported in place of libraries.
            [sys.executable, "-P", "-m", "workbench.simulation", name],
            input=SCENARIOS.dump_json(list(scenarios)),
            capture_output=True,
            env=environment,
            check=False,
        )
        crash = NotSimulated("the simulator's process died", process.stderr.decode(errors="replace")[-4000:])
        files = [result_file(folder, number) for number in range(len(scenarios))]
        return [RESULT.validate_json(file.read_bytes()) if file.exists() else crash for file in files]
