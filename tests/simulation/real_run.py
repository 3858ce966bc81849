"""`python -m tests.simulation.real_run FOLDER TEXT...` really trains each scenario on the CPU.

It prints the peak of the live tensors as torch's allocator reports it, which owes nothing to the simulator.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.live_tensors import allocated
from tests.simulation.scenarios import case
from workbench.launch.cluster import Cluster
from workbench.launch.create import create_attempt
from workbench.launch.decide import LaunchSpec
from workbench.launch.prepare import prepare_launch
from workbench.launch.process.ranks import local_environment
from workbench.nn import loading
from workbench.simulation.stand_ins import stand_in_project
from workbench.worker import loop, one_rank
from workbench.worker.process import setup

DONE = SimpleNamespace(wait=lambda: None)


def _copy(*tensors, **named):
    output, source = [value for value in (*tensors, *named.values()) if torch.is_tensor(value)]
    output.data.view(-1).copy_(source.data.view(-1))
    return DONE


def peak_of(project):
    attempt = create_attempt(prepare_launch(LaunchSpec(project, "real"), Cluster()))
    os.environ.update(local_environment(0, 1, "cpu", project.root / "store"), WB_NODE="0")
    # The profiler sees this thread alone. Loading would use others, and so would gloo, which frees tensors.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    for name in ("all_reduce", "broadcast", "reduce"):  # over one rank, these change nothing
        setattr(torch.distributed, name, lambda *_, **__: DONE)
    for name in (
        "reduce_scatter_tensor",
        "reduce_scatter_single",
        "all_gather_into_tensor",
        "all_gather_single",
    ):
        setattr(torch.distributed, name, _copy)
    # Nor does it see numpy's memory, in which one rank sums its gradients.
    one_rank.zeroed_sum = lambda owner, count: torch.zeros(count)
    setup.join_ranks()
    return max(allocated(lambda: loop.train(attempt)))


def main(folder, texts):
    for number, text in enumerate(texts):
        project = stand_in_project(case(folder, text).option.project, folder / f"real-{number}")
        config = loading.read_config(project.settings.model)
        # Stored in another dtype than the run's, the weights pass through the allocator and are not mapped.
        model = loading.auto_class("lm", config).from_config(config, dtype=torch.float16)
        model.save_pretrained(project.settings.model)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, text
            continue
        (folder / f"peak-{number}.json").write_text(json.dumps(peak_of(project)))
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
