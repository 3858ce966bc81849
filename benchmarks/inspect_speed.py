"""Measures how fast `wb inspect` is beside torch, and how its time and memory grow.

    python benchmarks/inspect_speed.py [--gib 1] [--times 10] [--repeats 3] [--only compare|grow|many]

Each figure is a whole process on a warm page cache: the median of interleaved runs. It needs
`gib × times` of free space in the temporary folder, and as much free memory to cache it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

SIDE = 4096
"""The large tensors are square, with this many rows."""
WB = [sys.executable, "-m", "workbench", "inspect"]
TORCH = """
import sys, torch
from safetensors.torch import load_file
for name, tensor in load_file(sys.argv[1]).items():
    x = tensor.float()
    print(name, x.mean().item(), x.std().item(), x.min().item(), x.max().item())
"""
BROWSE = """
import asyncio, sys, time
from pathlib import Path
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.survey import survey
from workbench.tui.browser.app import Browser
async def browse(found):
    async with Browser(found, found.rows).run_test(size=(160, 50)) as pilot:
        slowest = 0.0
        for key in ("down", "enter", "end", "f", "s", "s", "r", "pagedown", "f", "slash", "7", "escape"):
            start = time.perf_counter()
            await pilot.press(key)
            slowest = max(slowest, time.perf_counter() - start)
        print(f"browser: slowest of 12 keys {slowest:.2f} s", file=sys.stderr)
asyncio.run(browse(survey(open_checkpoint(Path(sys.argv[1])), histograms=True)))
"""


class Cost(NamedTuple):
    """What one process took: seconds on the clock, seconds of CPU, and peak memory in MiB."""

    wall: float
    cpu: float
    mib: float


def run(command: list[str]) -> Cost:
    """Run a command as if on a wide terminal, so that it draws histograms too, and measure it."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"COLUMNS": "160"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def race(commands: dict[str, list[str]], repeats: int) -> list[Cost]:
    """Run the commands in turn, `repeats` times over. Print and return each one's median cost."""
    runs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(run(command))
    costs = []
    for name in commands:
        cost = Cost(*(statistics.median(values) for values in zip(*runs[name], strict=True)))
        costs.append(cost)
        print(f"{name:34}{cost.wall:7.2f} s {cost.cpu:7.2f} s of CPU {cost.mib:7.0f} MiB", flush=True)
    return costs


def write_safetensors(path: Path, dtype: str, tensors: int, side: int) -> None:
    """Write copies of one random matrix by hand, since the library would hold them all in memory."""
    import torch

    values = (torch.randn(side, side) * 0.02).to(torch.bfloat16 if dtype == "BF16" else torch.float32)
    data = values.view(torch.uint8).numpy().tobytes()
    header = {
        f"model.layers.{index // 1000}.experts.{index % 1000}.weight": {
            "dtype": dtype,
            "shape": [side, side],
            "data_offsets": [index * len(data), (index + 1) * len(data)],
        }
        for index in range(tensors)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *[data] * tensors])
        os.fsync(file.fileno())


def write_zero(folder: Path, tensors: int, ranks: int = 16) -> None:
    """Write a checkpoint in ZeRO-3's layout, without the moments, which reading the masters never touches."""
    import torch

    folder.mkdir()
    shapes = {f"layers.{index}.weight": torch.Size([SIDE, SIDE]) for index in range(tensors)}
    module = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
    flat = torch.randn(tensors * SIDE * SIDE // ranks) * 0.02
    optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
    for rank in range(ranks):
        stem = folder / f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(
            {"module": module, "param_shapes": [shapes], "dp_world_size": ranks}, f"{stem}_model_states.pt"
        )
        torch.save({"optimizer_state_dict": optimizer}, f"{stem}_optim_states.pt")
    os.sync()


def make(folder: str, kind: str, gib: float = 0) -> str:
    """Write a checkpoint of the kind `BF16`, `F32`, `ZeRO-3` or `many`, and return its path.

    Another process writes it. A child's peak memory starts from its parent's, so this one has to stay small.
    """
    suffix = "" if kind == "ZeRO-3" else ".safetensors"
    path = Path(folder) / f"{kind}-{gib:g}{suffix}"
    element_bytes = 2 if kind == "BF16" else 4
    tensors = max(1, round(gib * 2**30 / SIDE**2 / element_bytes))
    with ProcessPoolExecutor(1) as pool:
        if kind == "ZeRO-3":
            pool.submit(write_zero, path, tensors).result()
        elif kind == "many":
            pool.submit(write_safetensors, path, "BF16", 100_000, 8).result()
        else:
            pool.submit(write_safetensors, path, kind, tensors, SIDE).result()
    return str(path)


def compare(options: argparse.Namespace) -> None:
    """Time `wb inspect` against a torch script that computes fewer statistics of the same file."""
    for dtype in ("BF16", "F32"):
        with tempfile.TemporaryDirectory() as folder:
            path = make(folder, dtype, options.gib)
            commands = {f"{dtype} torch": [sys.executable, "-c", TORCH, path], f"{dtype} wb": [*WB, path]}
            theirs, ours = race(commands, options.repeats)
        print(f"  {theirs.wall / ours.wall:.1f}× faster, {theirs.cpu / ours.cpu:.1f}× less CPU")


def grow(options: argparse.Namespace) -> None:
    """Show how time and memory grow from a checkpoint to one that is `--times` as large."""
    for kind in ("BF16", "ZeRO-3"):
        flags = ["--state", "master"] if kind == "ZeRO-3" else []
        with tempfile.TemporaryDirectory() as folder:
            sizes = (options.gib, options.gib * options.times)
            commands = {f"{kind} {gib:g} GiB": [*WB, make(folder, kind, gib), *flags] for gib in sizes}
            small, large = race(commands, options.repeats)
        print(f"  {large.wall / small.wall:.1f}× the time, {large.mib / small.mib:.2f}× the memory")


def many(options: argparse.Namespace) -> None:
    """Time each kind of output, and the browser's keys, on 100,000 small tensors."""
    with tempfile.TemporaryDirectory() as folder:
        path = make(folder, "many")
        commands = {
            f"100,000 tensors {flag}": [*WB, path, *flag.split()] for flag in ("", "--group", "--json")
        }
        race(commands | {"100,000 tensors, browser": [sys.executable, "-c", BROWSE, path]}, 1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (compare, grow, many)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--times", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name, part in parts.items():
        if options.only in (None, name):
            part(options)
