"""Copies of the metrics for TensorBoard and Weights & Biases, through DeepSpeed's monitors.

They are not the engine's own, which would log one rank's share of the loss against a count of examples.
"""

import os
from importlib import import_module
from typing import Any

from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

from workbench.runs.job import Job
from workbench.runs.layout import Attempt


def _events(kind: str, values: dict[str, Any]) -> list[tuple[str, float, int]]:
    section = {"step": "train", "eval": "eval"}[kind]
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{part}": number for part, number in value.items()}
        elif name not in ("step", "time"):
            flat[f"{section}/{name.removeprefix('eval_')}"] = value
    return [(label, float(value), values["step"]) for label, value in flat.items()]


class Monitors:
    """For rank 0."""

    def __init__(self, attempt: Attempt) -> None:
        job, run = Job.read(attempt), attempt.run
        wanted = job.settings.get("monitor", {})
        config = {}
        if wanted.get("tensorboard"):
            config["tensorboard"] = {"enabled": True, "output_path": str(run.path), "job_name": "tensorboard"}
        if wanted.get("wandb"):
            # W&B drops steps that go back, so each attempt is a run of its own there, in one group.
            config["wandb"] = {"enabled": True, "project": wanted["wandb"], "group": run.name}
            os.environ.setdefault("WANDB_DIR", str(run.path))
            os.environ.setdefault("WANDB_NAME", run.name)
        self._master = MonitorMaster(get_monitor_config(config))
        if (board := self._master.tb_monitor) and attempt.number > 1:
            # Reopened so that TensorBoard forgets the steps that a resume does again.
            board.summary_writer.close()
            board.summary_writer.purge_step = job.start_step + 1
        self._wandb = import_module("wandb") if self._master.wandb_monitor else None
        if self._wandb:
            self._wandb.config.update(job.settings)

    def write(self, kind: str, values: dict[str, Any]) -> None:
        if self._master.enabled and kind in ("step", "eval"):
            try:
                self._master.write_events(_events(kind, values))
            except Exception as error:
                self._master.enabled = False
                print(f"the monitors failed, and the run goes on without them: {error}")

    def close(self, failed: bool) -> None:
        """The worker ends without running exit handlers."""
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))
