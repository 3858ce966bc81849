"""Sends a copy of the metrics to TensorBoard and Weights & Biases, through DeepSpeed's monitor classes.

The engine's own monitoring stays off. It would log one rank's part of the loss, against a count of examples.
"""

import os
from importlib import import_module
from typing import Any

from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

from workbench.runs.job import Job
from workbench.runs.layout import Attempt


def _events(kind: str, values: dict[str, Any]) -> list[tuple[str, float, int]]:
    """Flatten a record into (label, value, step), with labels such as `train/loss` and `eval/loss`."""
    section = {"step": "train", "eval": "eval", "baseline": "eval"}[kind]
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{part}": number for part, number in value.items()}
        elif name not in ("step", "time"):
            flat[f"{section}/{name.removeprefix('eval_')}"] = value
    return [(label, float(value), values["step"]) for label, value in flat.items()]


class Monitors:
    """The monitors that the run's settings ask for. Only rank 0 makes one."""

    def __init__(self, attempt: Attempt) -> None:
        job, run = Job.read(attempt), attempt.run
        wanted = job.settings.get("monitor", {})
        config = {}
        if wanted.get("tensorboard"):
            config["tensorboard"] = {"enabled": True, "output_path": str(run.path), "job_name": "tensorboard"}
        if wanted.get("wandb"):
            # W&B drops steps that go back, so each attempt is a W&B run of its own, in one group.
            config["wandb"] = {"enabled": True, "project": wanted["wandb"], "group": run.name}
            os.environ.setdefault("WANDB_DIR", str(run.path))
            os.environ.setdefault("WANDB_NAME", run.name)
        self._master = MonitorMaster(get_monitor_config(config))
        if (board := self._master.tb_monitor) and attempt.number > 1:
            # Reopened so that TensorBoard forgets the steps that a resume does again.
            board.summary_writer.close()
            board.summary_writer.purge_step = job.start_step + 1 if job.start_step else 0
        self._wandb = import_module("wandb") if self._master.wandb_monitor else None
        if self._wandb:
            self._wandb.config.update(job.settings)

    def write(self, kind: str, values: dict[str, Any]) -> None:
        """Send on a record of a step or an evaluation. If that fails, turn the monitors off and go on."""
        if self._master.enabled and kind in ("step", "eval", "baseline"):
            try:
                self._master.write_events(_events(kind, values))
            except Exception as error:
                self._master.enabled = False
                print(f"the monitors failed, and the run goes on without them: {error}")

    def close(self, failed: bool) -> None:
        """Finish the W&B run. The worker exits without running the handler that would do so."""
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))
