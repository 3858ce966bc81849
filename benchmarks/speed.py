"""wb against TRL, and against itself, on the same model, examples and dtype, in interleaved rounds.

DATA is a folder with alpaca.json and preference-alpaca.json. docs/figures.md gives the method.
"""

import argparse
import json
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
from tokenizers import Tokenizer

from workbench.config.document import Document
from workbench.config.project import build
from workbench.data.dataset import IGNORED, Example
from workbench.data.prepare import prepare
from workbench.files import write_text
from workbench.models.locate import locate_model
from workbench.nn.batches import count_labels, count_tokens
from workbench.nn.loading import read_config, torch_dtype
from workbench.views.text import counted

GPUS = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]
RATE = 2e-5
Arms = dict[str, list[str] | dict[str, Any]]
"""By name: wb's settings, or TRL's arguments. The others are compared with the first."""


@dataclass(frozen=True)
class Comparison:
    objective: str
    arms: Arms
    steps: int = 3
    batch_size: int = 8


UNCHECKPOINTED = {"gradient_checkpointing": False}
ONE_BY_ONE = UNCHECKPOINTED | {"per_device_train_batch_size": 1}
COMPARISONS = {
    "sft": Comparison(
        "sft",
        {
            "wb": [],
            "TRL, defaults": {},
            "TRL, no padding": UNCHECKPOINTED | {"padding_free": True, "max_length": None},
            "TRL, micro-batches of 1": ONE_BY_ONE,
        },
    ),
    "memory": Comparison(
        "sft", {"wb, micro-batches of 1": ["train.micro_batch_size=1"], "TRL, micro-batches of 1": ONE_BY_ONE}
    ),
    "memory-lora": Comparison(
        "sft",
        {
            "wb, micro-batches of 1": ["train.micro_batch_size=1", "lora.rank=16"],
            "TRL, micro-batches of 1": ONE_BY_ONE | {"lora_rank": 16},
        },
    ),
    "dpo": Comparison("dpo", {"wb": [], "TRL, defaults": {}}),
    "zero": Comparison(
        "sft",
        {
            f"ZeRO-{stage}, {counted(ranks, 'rank')}": [
                f"deepspeed.zero_stage={stage}",
                f"launch.nproc={ranks}",
            ]
            for ranks in ((1,) if len(GPUS) == 1 else (1, 2))
            for stage in range(4)
        },
    ),
    "compile": Comparison("sft", {"wb": [], "wb, compiled": ["train.compile=true"]}),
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


def _parts(example: Example) -> dict[str, list[int]]:
    prompt = example.input_ids[: (example.labels != IGNORED).argmax()]
    sides = {"chosen": example, "rejected": example.rejected} if example.rejected else {"completion": example}
    answers = {name: side.labels[side.labels != IGNORED].tolist() for name, side in sides.items()}
    return {"prompt": prompt.tolist()} | answers


def _as_tokens(example: Example) -> dict[str, list[int]]:
    if example.rejected:
        return {f"{name}_ids": ids for name, ids in _parts(example).items()}
    return {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}


class Figures(NamedTuple):
    """What one run measured."""

    speed: float
    share_of_matmul_speed: float
    peak_mib: float
    step_1_begins: float
    step_1_ends: float
    loss_difference: float


def _figures(seen: Seen, amount: int, least_seconds: float, losses: list[float]) -> Figures:
    """`amount` is the tokens or pairs after step 1, and `least_seconds` their time at the matmul speed."""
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


def _cells(name: str, runs: list[Figures], unit: str, first_speed: float) -> dict[str, str]:
    """One row of a table, by the columns' titles."""
    middle = Figures(*map(median, zip(*runs, strict=True)))
    speeds = [run.speed for run in runs]
    digits, range_digits = (1, 0) if middle.speed > 10 else (2, 2)
    cells = {
        "run": name,
        f"{unit}/s": f"{middle.speed:,.{digits}f}",
        "range": f"{min(speeds):,.{range_digits}f}–{max(speeds):,.{range_digits}f}",
        "time, against the first row": f"{first_speed / middle.speed:.2f}×",
        "share of matmul speed": f"{middle.share_of_matmul_speed:.0%}",
        "peak MiB": f"{middle.peak_mib:,.0f}",
        "step 1 begins and ends at": f"{middle.step_1_begins:.1f} s, {middle.step_1_ends:.0f} s",
        "loss difference": f"{max(run.loss_difference for run in runs):.0e}",
    }
    if unit != "tokens":  # `useful_flops` does not count a reference model
        del cells["share of matmul speed"]
    return cells


def _table(rounds: dict[str, list[Figures]], unit: str) -> str:
    first_speed = median(run.speed for run in next(iter(rounds.values())))
    rows = [_cells(name, runs, unit, first_speed) for name, runs in rounds.items()]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def compare(comparison: Comparison, data: Path, model: str, dtype: str, rounds: int, folder: Path) -> str:
    """A Markdown table. Exits if the losses disagree."""
    objective, size = comparison.objective, comparison.batch_size
    job: dict[str, Any] = {"objective": objective, "model": model, "dtype": dtype}
    train = {"steps": comparison.steps, "batch_size": size, "lr": RATE, "schedule": "constant", "warmup": 0}
    settings = job | {"data": {"train": str(data.resolve()), "eval_fraction": 0}, "train": train}
    (folder / "wb.yaml").write_text(json.dumps(settings))
    project = build(folder, Document(json.dumps(settings), "wb.yaml"))
    dataset = prepare(project, model := locate_model(project))
    examples = [dataset.train[index] for step in range(comparison.steps) for index in dataset.batch(step + 1)]
    decode = Tokenizer.from_file(str(dataset.tokenizer_file)).decode
    texts = [{name: decode(ids) for name, ids in _parts(example).items()} for example in dataset.train]
    job |= {"model": model, "texts": texts, "rows": [*map(_as_tokens, examples)], "lr": RATE, "batch": size}
    timed = examples[size:]
    amount, unit = (count_tokens(timed), "tokens") if objective == "sft" else (len(timed), "pairs")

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
    return f"{_table(found, unit)}\n{about}matmul speed {spread} GFLOP/s.\n"


def write_table(page: Path, name: str, table: str) -> None:
    place = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    text, count = re.subn(place, lambda marks: marks[1] + table + marks[2], page.read_text("utf-8"))
    if not count:
        sys.exit(f"{page} has no place for the table: <!-- {name} --> and <!-- end -->")
    write_text(page, text)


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
        chosen = COMPARISONS[name]
        file = asked.data / ("preference-alpaca.json" if chosen.objective == "dpo" else "alpaca.json")
        with tempfile.TemporaryDirectory() as scratch:
            result = compare(chosen, file, asked.model, asked.dtype, asked.rounds, Path(scratch))
        print(f"\n{name}\n{result}", flush=True)
        if asked.write:
            write_table(asked.write, name, result)
