"""The scenarios on which the estimate is compared with the simulation. `scenarios.case` reads them.

`python -m tests.simulation.grid` prints the table of docs/figures.md. Most models have fewer layers than the
published ones, which is quicker, and leaves the terms that do not grow with depth less room to hide.
"""

import tempfile
from pathlib import Path

from tests.simulation.scenarios import simulated

FITTED = [
    "1b 1x80 layers=4 ckpt=true",
    "1b 2x80 layers=4 block=128 zero=0 dtype=fp32",
    "1b 2x80 layers=4 block=128 zero=1",
    "1b 2x80 layers=4 block=128 zero=1 offload=optimizer",
    "1b 2x80 layers=4 block=128 zero=3 offload=all",
    "1b 1x80 layers=4 lora.rank=16 train.packing=false",
    "1b 2x80 layers=4 objective=reward ckpt=true",
    "1b 2x80 layers=4 objective=dpo zero=3",
    "1b 2x80 layers=4 objective=grpo lora.rank=16",
    "1b 2x80 layers=4 objective=ppo lora.rank=16",
    "1b 2x80 layers=4 objective=kto",
    "1b 2x80 layers=4 objective=distill distill.teacher=8b",
    "1b 1x80 layers=4 objective=distill distill.teacher=3b distill.on_policy=true lora.rank=16",
    "8b 8x80 layers=8 zero=2 offload=optimizer ckpt=true",
    "8b 8x80 layers=2 block=128 micro=4",
    "8b 1x80 layers=4 lora.rank=16 lora.base_4bit=true ckpt=true block=128",
    "70b 64x80 layers=8 zero=3 ckpt=true",
    "mixtral 8x80 layers=4 zero=3 ckpt=true",
    "gemma2-2b 1x80 layers=4 lora.rank=16 block=4096",
    "qwen2-1.5b 1xT4 layers=4 lora.rank=16",
]
"""The terms were written with these models' simulations in view."""
HELD_OUT = [
    "3b 4x40 layers=6 objective=pretrain",
    "3b 1x24 layers=4 objective=dpo lora.rank=32 lora.base_4bit=true",
    "qwen2-0.5b 2xT4 layers=4 objective=grpo grpo.max_new_tokens=256 batch=20",
    "qwen3-4b 1x24 layers=6 offload=optimizer ckpt=true block=2048",
    "qwen3-14b 16x80 layers=6 zero=3 block=4096 ckpt=true",
    "mistral-24b 32x80 layers=4 zero=1 ckpt=true",
    "mistral-24b 4x48 layers=3 zero=3 offload=optimizer objective=reward",
    "gemma2-9b 8x80 layers=4 ckpt=true block=2048",
]
"""These models had no part in that."""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for text, (option, simulation) in simulated(Path(folder), FITTED + HELD_OUT).items():
            error = option.estimate.device_bytes / simulation.peak_bytes - 1
            print(f"{'held out' if text in HELD_OUT else 'fitted':8} {error:+6.1%}  {text}")
