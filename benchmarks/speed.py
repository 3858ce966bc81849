"""wb against TRL at its best setting, on a CPU: the time of a step, and the peak memory.

DATA is a folder with alpaca.json. docs/figures.md gives the method.
"""

import argparse
import json
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from arms import trl_command, wb_command
from same_tokens import RATE, UNCHECKPOINTED, write_job, write_settings
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig
from turns import PausedRun, Turn
from whole_runs import markdown, read_table, write_table

from workbench.hardware import detect

BASE, INSTRUCT, EXPERTS = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "experts"
PROMPT_TOKENS, COMPLETION_TOKENS, GROUP_SIZE = 530, 48, 8
POST_TRAINING_RATE = 1e-6
LORA_RANK = 16
UNPADDED: dict[str, Any] = {"padding_free": True, "max_length": None}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    **{f"micro-batches of {size}": {"per_device_train_batch_size": size} for size in (1, 2)},
    "no padding": UNPADDED,
    "no padding, micro-batches of 2": UNPADDED | {"per_device_train_batch_size": 2},
}
"""All without gradient checkpointing, which is slower. Larger padded micro-batches are no faster."""
OF_1, OF_2, NO_PADDING, NO_PADDING_OF_2 = TRL_SETTINGS


@dataclass(frozen=True)
class Row:
    """One comparison."""

    title: str
    target: float
    """The least that TRL's time over wb's should be, or the most for wb's memory over TRL's."""
    trl_settings: tuple[str, ...]
    """Those that `--tune` tries. The first was the best on the machine of docs/figures.md."""
    objective: str = "sft"
    model: str = BASE
    batch_size: int = 4
    has_adapter: bool = False
    dtype: str = "auto"
    is_of_memory: bool = False


def _memory_row(title: str, dtype: str, has_adapter: bool = False) -> Row:
    return Row(title, 1, (OF_1,), batch_size=2, has_adapter=has_adapter, dtype=dtype, is_of_memory=True)


ROWS = {
    "grpo": Row("GRPO", 3.5, (OF_1, OF_2), "grpo", INSTRUCT, batch_size=1),
    "dpo": Row("DPO", 3, (OF_1,), "dpo", INSTRUCT, batch_size=1),
    "sft": Row("SFT, all weights", 1.75, (NO_PADDING_OF_2, NO_PADDING, OF_1, OF_2)),
    "lora": Row("SFT, LoRA", 2, (OF_1, OF_2, NO_PADDING, NO_PADDING_OF_2), has_adapter=True),
    "experts": Row("SFT, a mixture of experts", 1.5, (NO_PADDING, NO_PADDING_OF_2, OF_1), model=EXPERTS),
    "memory-fp32": _memory_row("all weights, fp32", "fp32"),
    "memory-bf16": _memory_row("all weights, bf16", "bf16"),
    "memory-lora": _memory_row("LoRA", "auto", has_adapter=True),
}


def write_experts(folder: Path) -> str:
    """Write a random Qwen3-MoE with SmolLM2's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=512,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=256,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def long_prompts(alpaca: Path, count: int) -> list[dict[str, str]]:
    """Cut Alpaca's answers into prompts and pairs of replies. The question asks for a long reply."""
    tokenizer, question = AutoTokenizer.from_pretrained(INSTRUCT), "\n\nExplain all of this at length."
    answers = tokenizer([row["output"] + "\n" for row in json.loads(alpaca.read_text("utf-8"))]).input_ids
    stream = (token for answer in answers for token in answer)
    frame = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)

    def text(tokens: int) -> str:
        return tokenizer.decode([next(stream) for _ in range(tokens)])

    length = PROMPT_TOKENS - len(frame["input_ids"])
    return [
        {
            "prompt": text(length) + question,
            "chosen": text(COMPLETION_TOKENS),
            "rejected": text(COMPLETION_TOKENS),
        }
        for _ in range(count)
    ]


def _write_grpo(row: Row, settings: dict[str, Any], alpaca: Path, steps: int, folder: Path) -> dict[str, Any]:
    """Each side samples its own completions. The reward counts a letter, so it differs within a group."""
    prompts = [pair["prompt"] for pair in long_prompts(alpaca, steps * row.batch_size)]
    (folder / "rows.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    (folder / "rewards.py").write_text("def letters(completion):\n    return completion.count('e')\n")
    sampling = {"max_new_tokens": COMPLETION_TOKENS, "group_size": GROUP_SIZE, "kl_coef": 0}
    grpo = {"grpo": sampling | {"rewards": ["rewards.py:letters"]}}
    write_settings(folder, settings | grpo, folder / "rows.json", steps, row.batch_size, POST_TRAINING_RATE)
    return settings | {
        "texts": [{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts],
        "rewarded": "e",
        "lr": POST_TRAINING_RATE,
        "batch": row.batch_size * GROUP_SIZE,
        "arguments": {"num_generations": GROUP_SIZE, "max_completion_length": COMPLETION_TOKENS, "beta": 0},
    }


def write_project(row: Row, alpaca: Path, steps: int, folder: Path) -> dict[str, Any]:
    """Write wb's project. Return TRL's job."""
    automatic = "bf16" if "bf16" in detect().native_dtypes else "fp32"
    dtype = automatic if row.dtype == "auto" else row.dtype
    model = write_experts(folder / "model") if row.model == EXPERTS else row.model
    settings: dict[str, Any] = {"objective": row.objective, "model": model, "dtype": dtype}
    if row.objective == "grpo":
        return _write_grpo(row, settings, alpaca, steps, folder)
    data, lr, arguments = alpaca, RATE, {}
    if row.objective == "dpo":
        data, lr = folder / "rows.json", POST_TRAINING_RATE
        data.write_text(json.dumps(long_prompts(alpaca, steps * row.batch_size)))
    if row.has_adapter:  # a frozen base needs no fp32 weights, in TRL as in wb
        settings["lora"] = {"rank": LORA_RANK, "alpha": 2 * LORA_RANK}
        base = {"dtype": "bfloat16" if dtype == "bf16" else "float32"}
        arguments = {"lora_rank": LORA_RANK, "model_init_kwargs": base}
    return write_job(folder, settings, data, steps, row.batch_size, lr)[0] | {"arguments": arguments}


def _trl_run(folder: Path, job: dict[str, Any], setting: str) -> PausedRun:
    arguments = job["arguments"] | UNCHECKPOINTED | TRL_SETTINGS[setting]
    return PausedRun(trl_command(folder, job | {"arguments": arguments}))


def tune(row: Row, job: dict[str, Any], steps: int, folder: Path) -> str:
    """Let TRL's settings take turns at each of the same steps. Return the fastest."""
    seconds = dict.fromkeys(row.trl_settings, 0.0)
    with ExitStack() as stack:
        runs = {
            setting: stack.enter_context(_trl_run(Path(tempfile.mkdtemp(dir=folder)), job, setting))
            for setting in row.trl_settings
        }
        for _ in range(steps):
            for setting, run in runs.items():
                turn = run.take_turn(1)
                seconds[setting] += turn.seconds
                _tell(f"{row.title}, TRL with {setting}", turn)
    return min(seconds, key=seconds.__getitem__)


def _tell(who: str, turn: Turn) -> None:
    cost = f"{turn.seconds:.2f} s a step, {turn.cpu_seconds:.2f} of CPU time, {turn.peak_mib:,.0f} MiB"
    print(f"{who}: {cost}", file=sys.stderr, flush=True)


def _spread(values: list[float], form: str, unit: str = "") -> str:
    return f"{median(values):{form}}{unit} ({min(values):{form}}–{max(values):{form}})"


def _agreement(row: Row, ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> str:
    """Show that both did the same work."""
    if row.objective == "grpo":
        lengths = (f"{mean(step['length'] for step in steps):.1f}" for steps in (ours, theirs))
        return f"completions of {' and '.join(lengths)} tokens"
    difference = max(abs(one["loss"] - other["loss"]) for one, other in zip(ours, theirs, strict=False))
    return f"losses within {difference:.0e}"


def _time_cells(row: Row, rounds: list[list[Turn]], setting: str) -> dict[str, str]:
    ratios = [trl.seconds / wb.seconds for wb, trl in rounds]
    return {
        "wb, seconds a step": _spread([wb.seconds for wb, _ in rounds], ".2f"),
        "TRL": _spread([trl.seconds for _, trl in rounds], ".2f"),
        "TRL's setting": setting,
        "wb is faster by": _spread(ratios, ".2f", "×"),
        "in CPU time": _spread([trl.cpu_seconds / wb.cpu_seconds for wb, trl in rounds], ".2f", "×"),
        "target": f"{row.target:g}×, {'met' if median(ratios) >= row.target else 'missed'}",
    }


def _memory_cells(row: Row, rounds: list[list[Turn]], highest: list[float]) -> dict[str, str]:
    ratios = [wb.peak_mib / trl.peak_mib for wb, trl in rounds]
    return {
        "wb, peak MiB": _spread([wb.peak_mib for wb, _ in rounds], ",.0f"),
        "TRL": _spread([trl.peak_mib for _, trl in rounds], ",.0f"),
        "wb takes": _spread(ratios, ".2f", "×"),
        "from start to end": f"{highest[0]:,.0f} against {highest[1]:,.0f}",
        "target": f"{row.target:g}×, {'met' if median(ratios) <= row.target else 'missed'}",
    }


def compare(row: Row, asked: argparse.Namespace, folder: Path) -> dict[str, str]:
    """Measure one row. Return its cells, by the columns' titles."""
    # The first step warms up. The last is not timed either, or a run might end before it is stopped.
    job = write_project(row, asked.data / "alpaca.json", asked.rounds * asked.steps + 2, folder)
    setting = tune(row, job, asked.steps, folder) if asked.tune else row.trl_settings[0]
    own = [
        *(["train.micro_batch_size=1"] if row.is_of_memory else []),
        "launch.stall_seconds=3600",
        *asked.set,
    ]
    rounds = []
    with PausedRun(wb_command(folder, own)) as wb, _trl_run(folder, job, setting) as trl:
        for _ in range(asked.rounds):
            rounds.append([wb.take_turn(asked.steps), trl.take_turn(asked.steps)])
            for name, turn in zip(("wb", "TRL"), rounds[-1], strict=True):
                _tell(f"{row.title}, {name}", turn)
        if row.is_of_memory:
            wb.finish()
            trl.finish()
            cells = _memory_cells(row, rounds, [wb.highest_mib, trl.highest_mib])
        else:
            cells = _time_cells(row, rounds, setting)
    same_work = _agreement(row, wb.command.steps(), trl.command.steps())
    return {"work": row.title, "dtype": job["dtype"], **cells, "the same work": same_work}


def write_row(page: Path, table: str, cells: dict[str, str]) -> None:
    """Put the row into the page's table, in the place of any earlier one for the same work."""
    heading, rule, new = markdown([cells]).splitlines()
    lines = [new, *read_table(page, table).splitlines()]
    found = ([line for line in lines if line.startswith(f"| {row.title} |")] for row in ROWS.values())
    in_order = [same_work[0] for same_work in found if same_work]
    write_table(page, table, "\n".join([heading, rule, *in_order, ""]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each side in a round")
    parser.add_argument("--batch-size", type=int, help="in place of the row's own")
    parser.add_argument("--tune", action="store_true", help="first find TRL's best setting on this machine")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for wb")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="the page in whose tables the rows go")
    asked = parser.parse_args()
    if asked.write and (min(asked.rounds, asked.steps) < 5 or asked.set or asked.batch_size):
        parser.error("--write takes the rows as they are, and at least five rounds of five steps")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # or a stopped run would stay behind
    for name in asked.only:
        with tempfile.TemporaryDirectory() as scratch:
            row = replace(ROWS[name], batch_size=asked.batch_size or ROWS[name].batch_size)
            cells = compare(row, asked, Path(scratch))
        print(f"\n{markdown([cells])}", flush=True)
        if asked.write:
            write_row(asked.write, "memory" if ROWS[name].is_of_memory else "speed", cells)


if __name__ == "__main__":
    main()
