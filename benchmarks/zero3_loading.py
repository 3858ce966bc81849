"""Each rank's own memory while a model loads under ZeRO-3, as a share of the model's size. Linux only.

Usage: python benchmarks/zero3_loading.py [RANKS]
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from workbench.launch.process.ranks import local_environment


def anonymous_bytes() -> int:
    """Leaves out mapped files, which are page cache."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def measure(folder: Path) -> None:
    from transformers import LlamaForCausalLM  # noqa: F401  (imported before the baseline is taken)

    from workbench.nn.adapted import load_model
    from workbench.worker.model import sharding
    from workbench.worker.process.setup import join_ranks

    join_ranks()
    samples = [anonymous_bytes()]

    def sample() -> None:
        while True:
            samples.append(anonymous_bytes())
            time.sleep(0.002)

    threading.Thread(target=sample, daemon=True).start()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with sharding(config):
        load_model(str(folder), "fp32")
    share = (max(samples) - samples[0]) / (folder / "model.safetensors").stat().st_size
    print(f"rank {os.environ['RANK']}: peak growth is {share:.0%} of the model\n", end="", flush=True)


def main(ranks: int) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    with tempfile.TemporaryDirectory() as scratch:
        config = LlamaConfig(vocab_size=4096, hidden_size=1024, intermediate_size=4096, num_hidden_layers=12)
        LlamaForCausalLM(config).save_pretrained(scratch)
        environments = [
            local_environment(rank, ranks, "cpu", Path(scratch, "store")) for rank in range(ranks)
        ]
        for worker in [
            subprocess.Popen([sys.executable, __file__, scratch], env=env) for env in environments
        ]:
            worker.wait()


if "WB_STORE" in os.environ:
    measure(Path(sys.argv[1]))
else:
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
