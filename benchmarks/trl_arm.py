"""TRL's side of the benchmarks: `trl_arm.py JOB.json`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback


class Clock(TrainerCallback):
    """Appends a line to a file for each step, with the keys of wb's own records."""

    def __init__(self, records: Path) -> None:
        self.records = records

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.last = time.time()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            now = time.time()
            step = {"kind": "step", "loss": logs["loss"], "time": now, "seconds": now - self.last}
            with self.records.open("a") as file:
                print(json.dumps(step | {"length": logs.get("completions/mean_length")}), file=file)
            self.last = now


def main(path: Path) -> None:
    job, clock = json.loads(path.read_text()), Clock(path.with_name("trl.jsonl"))
    common = {
        "output_dir": str(path.parent / "trl"),
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": job["dtype"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "learning_rate": job["lr"],
        "num_train_epochs": 1,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    kind, config = (getattr(trl, job["objective"].upper() + part) for part in ("Trainer", "Config"))
    own = {"per_device_train_batch_size": job["batch"]} | job["arguments"]
    more: dict[str, Any] = {"callbacks": [clock]}
    if rank := own.pop("lora_rank", 0):
        more["peft_config"] = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    if job["objective"] == "grpo":
        more["reward_funcs"] = lambda completions, **_: [
            text[0]["content"].count(job["rewarded"]) for text in completions
        ]
    passes = job["batch"] // own["per_device_train_batch_size"]
    arguments = config(**common | own, gradient_accumulation_steps=passes)
    # It tokenizes the whole file, as wb must, and then trains on wb's own tokens, in their order.
    trainer = kind(job["model"], args=arguments, train_dataset=Dataset.from_list(job["texts"]), **more)
    if "rows" in job:
        trainer.train_dataset = Dataset.from_list(job["rows"])
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
