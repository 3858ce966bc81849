"""Measures how the peak memory of `wb export` and `wb inspect` grows with a ZeRO checkpoint. Linux only.

    python benchmarks/export_memory.py [WORD]     # with WORD, only the rows whose names have it

DeepSpeed saves Llamas of 10M and 50M parameters under ZeRO-3 in bf16, 12 bytes a parameter. Each figure is a
whole process's peak resident memory, mapped files included. The growth is the difference between the two
models, divided by their difference in parameters. The adapters are of rank 8, on every linear layer of the
same models stored in bf16.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.launch.process.ranks import local_environment
from workbench.models.tiny import materialise

LAYERS = {"small": 3, "large": 15}
COMMANDS = {
    "inspect": ["inspect", "{size}/zero", "--state", "master"],
    "export, bf16, --no-check": [
        "export",
        "{size}/zero",
        "{out}",
        "--model={size}",
        "--dtype=bf16",
        "--no-check",
    ],
    "export, bf16": ["export", "{size}/zero", "{out}", "--model={size}", "--dtype=bf16"],
    "export, fp32": ["export", "{size}/zero", "{out}", "--model={size}", "--dtype=fp32"],
    "adapter, bf16, --no-check": ["export", "{size}-adapter", "{out}", "--dtype=bf16", "--no-check"],
    "adapter, bf16": ["export", "{size}-adapter", "{out}", "--dtype=bf16"],
    "adapter, fp16": ["export", "{size}-adapter", "{out}", "--dtype=fp16"],
}


def save_checkpoints(root: Path) -> None:
    """Train each model for one step, and save its checkpoint. This runs in a process of its own."""
    import deepspeed
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from workbench.worker.process.setup import join_ranks

    join_ranks()
    tiny = materialise(root, 0)
    for size, layers in LAYERS.items():
        config = AutoConfig.from_pretrained(tiny, hidden_size=512, intermediate_size=1472, head_dim=128)
        config.num_hidden_layers = layers
        model = AutoModelForCausalLM.from_config(config)
        config.save_pretrained(root / size)
        AutoTokenizer.from_pretrained(tiny).save_pretrained(root / size)
        (root / size / "parameters").write_text(str(model.num_parameters()))
        settings = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        ids = torch.arange(2)[None]
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        engine.save_checkpoint(root / size / "zero")

        base = root / f"{size}-base"
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base)
        AutoTokenizer.from_pretrained(tiny).save_pretrained(base)
        lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(str(base)), lora)
        adapted.save_pretrained(root / f"{size}-adapter")


def peak_bytes(arguments: list[str], root: Path) -> int:
    """Run `wb` with these arguments, and return its peak resident memory."""
    process = subprocess.Popen(
        [sys.executable, "-m", "workbench", *arguments], cwd=root, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"wb {' '.join(arguments)} failed")
    return usage.ru_maxrss * 1024  # Linux gives KiB


def main(root: Path, word: str) -> None:
    """Have the checkpoints saved in `root`, and print a row for each command."""
    environment = local_environment(0, 1, "cpu", root / "store")
    subprocess.run([sys.executable, __file__, root], env=environment, check=True, stdout=subprocess.DEVNULL)
    few, many = (int((root / size / "parameters").read_text()) for size in LAYERS)
    print(f"{'':26}{few / 1e6:7.1f}M {many / 1e6:8.1f}M")
    for number, (name, command) in enumerate(COMMANDS.items()):
        if word not in name:
            continue
        low, high = (
            peak_bytes([word.format(size=size, out=f"{size}-{number}") for word in command], root)
            for size in LAYERS
        )
        growth = (high - low) / (many - few)
        print(
            f"{name:26}{low / 1e6:5.0f} MB {high / 1e6:6.0f} MB  {growth:5.2f} bytes a parameter", flush=True
        )


if "WB_STORE" in os.environ:  # this is the process that `main` started as a DeepSpeed rank
    save_checkpoints(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), "".join(sys.argv[1:]))
