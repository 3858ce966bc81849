"""Measures the time and memory of `wb doctor` on SmolLM2-135M, from the start of the process. Linux only.

The doctor runs on two cores, in a scratch project whose data is this manual in blocks of 1,024 tokens. One
such block is the most that it runs by default on a model of this size.

Usage: python benchmarks/doctor.py [MODEL]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

TARGET_SECONDS = 120


def main(model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    """Run the doctor on `model`, and print its cost and its verdicts."""
    # Download first, so that the download is not timed.
    snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    docs = Path(__file__).parents[1] / "docs"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text.txt").write_bytes(b"".join(map(Path.read_bytes, sorted(docs.glob("*.md")))))
        Path(scratch, "wb.yaml").write_text(
            f"model: {model}\nobjective: pretrain\ndata: {{train: text.txt}}\n"
        )
        started = time.perf_counter()
        peak = 0
        with Path(scratch, "report.json").open("w+") as output:
            command = [sys.executable, "-m", "workbench", "doctor", "--json"]
            environment = os.environ | {"OMP_NUM_THREADS": "2"}
            doctor = psutil.Popen(command, cwd=scratch, stdout=output, env=environment)
            while doctor.poll() is None:
                peak = max(peak, doctor.memory_info().rss)
                time.sleep(0.05)
            seconds = time.perf_counter() - started
            used = os.times()
            output.seek(0)
            report = json.load(output)
    print(f"{report['tokens']:,} tokens; native dtypes: {', '.join(report['machine']['native_dtypes'])}")
    print(f"{seconds:.0f} s, {seconds / TARGET_SECONDS:.0%} of the target of {TARGET_SECONDS} s")
    print(f"{used.children_user + used.children_system:.0f} CPU seconds, peak memory {peak / 1e9:.1f} GB")
    for name, verdict in report["dtypes"].items():
        print(name, {key: value for key, value in verdict.items() if key != "modules" and value is not None})


main(*sys.argv[1:])
