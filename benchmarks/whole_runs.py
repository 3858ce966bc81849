"""wb against itself, at each ZeRO stage and with torch.compile. Each round starts every run anew.

DATA is a folder with alpaca.json. docs/figures.md gives the method. gpu.py compares with TRL in this way too.
"""

import argparse
import re
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from arms import Seen, run_trl, run_wb
from same_tokens import write_job

from workbench.data.dataset import Example
from workbench.files import write_text
from workbench.nn.batches import count_labels, count_tokens
from workbench.nn.loading import read_config, torch_dtype
from workbench.views.text import counted

GPUS = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]
Arms = dict[str, list[str] | dict[str, Any]]
"""By name: wb's settings, or TRL's arguments. The others are compared with the first."""


@dataclass(frozen=True)
class Comparison:
    arms: Arms
    steps: int = 3
    batch_size: int = 8


COMPARISONS = {
    "zero": Comparison(
        {
            f"ZeRO-{stage}, {counted(ranks, 'rank')}": [
                f"deepspeed.zero_stage={stage}",
                f"launch.nproc={ranks}",
            ]
            for ranks in ((1,) if len(GPUS) == 1 else (1, 2))
            for stage in range(4)
        },
    ),
    "compile": Comparison({"wb": [], "wb, compiled": ["train.compile=true"]}),
}


def matmul_speed(dtype: str) -> float:
    """FLOP/s of a large product."""
    device, size = ("cuda", 8192) if GPUS else ("cpu", 2048)
    matrix, seconds = torch.randn(size, size, device=device, dtype=torch_dtype(dtype)), []
    for _ in range(9):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / median(seconds)


def useful_flops(model: str, examples: list[Example]) -> float:
    """Of a Llama's weights, forward and backward: the layers on every token and the head on each label."""
    config = read_config(model)
    heads = config.num_attention_heads + config.num_key_value_heads
    layer = config.hidden_size * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    head = config.hidden_size * config.vocab_size
    return 6 * (config.num_hidden_layers * layer * count_tokens(examples) + head * count_labels(examples))


class Figures(NamedTuple):
    """What one run measured."""

    speed: float
    share_of_matmul_speed: float
    peak_mib: float
    step_1_begins: float
    step_1_ends: float
    loss_difference: float


def _figures(seen: Seen, amount: int, least_seconds: float, losses: list[float]) -> Figures:
    """`amount` is the tokens after step 1, and `least_seconds` their time at the matmul speed."""
    first = seen.steps[0]
    seconds = seen.steps[-1]["time"] - first["time"]
    step_1_ends = first["time"] - seen.started
    return Figures(
        speed=amount / seconds,
        share_of_matmul_speed=least_seconds / seconds,
        peak_mib=max(size for _, size in seen.memory) / 2**20,
        step_1_begins=step_1_ends - first["seconds"],
        step_1_ends=step_1_ends,
        loss_difference=max(abs(step["loss"] - loss) for step, loss in zip(seen.steps, losses, strict=True)),
    )


def _cells(name: str, runs: list[Figures], first_speed: float) -> dict[str, str]:
    """One row of a table, by the columns' titles."""
    middle = Figures(*map(median, zip(*runs, strict=True)))
    speeds = [run.speed for run in runs]
    return {
        "run": name,
        "tokens/s": f"{middle.speed:,.1f}",
        "range": f"{min(speeds):,.0f}–{max(speeds):,.0f}",
        "time, against the first row": f"{first_speed / middle.speed:.2f}×",
        "share of matmul speed": f"{middle.share_of_matmul_speed:.0%}",
        "peak MiB": f"{middle.peak_mib:,.0f}",
        "step 1 begins and ends at": f"{middle.step_1_begins:.1f} s, {middle.step_1_ends:.0f} s",
        "loss difference": f"{max(run.loss_difference for run in runs):.0e}",
    }


def markdown(rows: list[dict[str, str]]) -> str:
    """A table of rows that hold their cells by the columns' titles."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _table(rounds: dict[str, list[Figures]]) -> str:
    first_speed = median(run.speed for run in next(iter(rounds.values())))
    return markdown([_cells(name, runs, first_speed) for name, runs in rounds.items()])


def compare(comparison: Comparison, data: Path, model: str, dtype: str, rounds: int, folder: Path) -> str:
    """A Markdown table. Exits if the losses disagree."""
    settings = {"objective": "sft", "model": model, "dtype": dtype}
    job, examples = write_job(folder, settings, data, comparison.steps, comparison.batch_size)
    model, timed = job["model"], examples[comparison.batch_size :]
    amount = count_tokens(timed)

    found, rates, losses = defaultdict(list), [matmul_speed(dtype)], list[float]()
    for _ in range(rounds):
        for arm, own in comparison.arms.items():
            is_wb, gpus = isinstance(own, list), GPUS[: 2 if "launch.nproc=2" in own else 1]
            seen = run_wb(folder, own, gpus) if is_wb else run_trl(folder, job | {"arguments": own}, gpus)
            losses = losses or [step["loss"] for step in seen.steps]
            rates.append(matmul_speed(dtype))
            least_seconds = useful_flops(model, timed) / mean(rates[-2:])
            found[arm].append(figures := _figures(seen, amount, least_seconds, losses))
            print(arm, *(f"{value:.4g}" for value in [*figures, rates[-1]]), file=sys.stderr, flush=True)
            if not figures.loss_difference < (1e-3 if dtype == "fp32" else 5e-2):
                sys.exit(f"{arm} has the losses {[step['loss'] for step in seen.steps]}, and not {losses}")
    spread = f"{min(rates) / 1e9:,.0f}–{max(rates) / 1e9:,.0f}"
    about = f"Medians of {rounds} rounds; {count_tokens(timed):,} tokens timed in each run; "
    return f"{_table(found)}\n{about}matmul speed {spread} GFLOP/s.\n"


def _around_table(page: Path, name: str) -> tuple[str, ...]:
    """The page's text before the table, the table, and the text after it."""
    parts = re.fullmatch(rf"(?s)(.*<!-- {name} -->\n)(.*?)(<!-- end -->.*)", page.read_text("utf-8"))
    if not parts:
        sys.exit(f"{page} has no place for the table: <!-- {name} --> and <!-- end -->")
    return parts.groups()


def read_table(page: Path, name: str) -> str:
    return _around_table(page, name)[1]


def write_table(page: Path, name: str, table: str) -> None:
    before, _, after = _around_table(page, name)
    write_text(page, before + table + after)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=list(COMPARISONS), default=list(COMPARISONS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="the page whose tables are replaced")
    asked = parser.parse_args()
    for name in asked.only:
        chosen, file = COMPARISONS[name], asked.data / "alpaca.json"
        with tempfile.TemporaryDirectory() as scratch:
            result = compare(chosen, file, asked.model, asked.dtype, asked.rounds, Path(scratch))
        print(f"\n{name}\n{result}", flush=True)
        if asked.write:
            write_table(asked.write, name, result)
