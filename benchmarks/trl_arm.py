"""TRL's side of speed.py: `trl_arm.py JOB.json` trains on tokens that are already cut and ordered."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.metrics: list[dict[str, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.last = time.time()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            now = time.time()
            self.metrics.append({"loss": logs["loss"], "time": now, "seconds": now - self.last})
            self.last = now


def main(path: Path) -> None:
    job, clock = json.loads(path.read_text()), Clock()
    common = {
        "output_dir": str(path.parent / "trl"),
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": job["dtype"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    if job["objective"] == "sft":
        kind, config = trl.SFTTrainer, trl.SFTConfig
    else:
        kind, config = trl.DPOTrainer, trl.DPOConfig
        kind._prepare_dataset = lambda _, rows, *__: rows  # it takes no tokens otherwise
    arguments = config(**common, **job["arguments"])
    kind(
        job["model"], args=arguments, train_dataset=Dataset.from_list(job["rows"]), callbacks=[clock]
    ).train()
    path.with_name("trl.json").write_text(json.dumps(clock.metrics))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
