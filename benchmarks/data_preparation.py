"""Data preparation against the bare tokenizer, at ten times the rows, and on a second start.

    python benchmarks/data_preparation.py [--megabytes 50] [--model MODEL] [--quick]

Each measurement is a process of its own. Both sides of a ratio leave out the import of transformers.
"""

import argparse
import itertools
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

BATCH_ROWS = 1000


def write_rows(folder: Path, words: list[str], megabytes: float, mean_words: int) -> Path:
    """A project whose rows are the tokenizer's own words, drawn by Zipf's law."""
    folder.mkdir()
    draw = random.Random(0)
    text = draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=1 << 20)

    def sentence(mean: float) -> str:
        start = draw.randrange(len(text) - 10 * mean_words)
        return " ".join(text[start : start + 1 + int(draw.uniform(0.2, 1.8) * mean)]) + "."

    with (folder / "rows.jsonl").open("w") as file:
        written = 0
        while written < megabytes * 1e6:
            row = {"prompt": sentence(mean_words * 0.3), "completion": sentence(mean_words * 0.7)}
            written += file.write(json.dumps(row) + "\n")
    (folder / "wb.yaml").write_text("data:\n  train: rows.jsonl\n")
    return folder


def bare(folder: Path, model: str) -> Callable[[], None]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    with (folder / "rows.jsonl").open() as file:
        chats = [
            [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
            for row in map(json.loads, file)
        ]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)

    def tokenize() -> None:
        for start in range(0, len(texts), BATCH_ROWS):
            tokenizer(texts[start : start + BATCH_ROWS], add_special_tokens=False, verbose=False)

    return tokenize


def again(folder: Path, model: str) -> Callable[[], None]:
    def start() -> None:
        from workbench.config.project import build, read_document
        from workbench.data.prepare import prepare

        dataset = prepare(build(folder, read_document(folder)), model)
        dataset.train[dataset.batch(1)[0]]

    return start


def first(folder: Path, model: str) -> Callable[[], None]:
    import shutil

    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(model)
    shutil.rmtree(folder / ".wb", ignore_errors=True)
    return again(folder, model)


def measure_here(arm: str, folder: Path, model: str) -> None:
    work = {"bare": bare, "first": first, "again": again}[arm](folder, model)
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(
        json.dumps(
            {"wall": wall, "cpu": cpu, "MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
        )
    )


def measure(arm: str, folder: Path, model: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--model", model, "--measure", arm, str(folder)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(
        f"  {folder.name} {arm}: " + ", ".join(f"{value:.2f} {unit}" for unit, value in found.items()),
        flush=True,
    )
    return found


def show(
    what: str, target: float, pairs: list[tuple[Any, Any]], units: tuple[str, ...] = ("wall", "cpu")
) -> bool:
    ratios = {unit: median(top[unit] / bottom[unit] for top, bottom in pairs) for unit in units}
    met = ratios[units[0]] <= target
    figures = ", ".join(f"{ratio:.3f} {unit}" for unit, ratio in ratios.items())
    print(f"{what}: {figures} (at most {target}: {'met' if met else 'MISSED'})", flush=True)
    return met


def common_words(model: str) -> list[str]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = (
        Path(model) / "tokenizer.json" if Path(model).is_dir() else hf_hub_download(model, "tokenizer.json")
    )
    tokenizer = Tokenizer.from_file(str(path))
    pieces = (tokenizer.decode([index]) for index in range(tokenizer.get_vocab_size()))
    return list(
        itertools.islice((piece[1:] for piece in pieces if piece[:1] == " " and piece[1:].isalpha()), 20000)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a chat template"
    )
    parser.add_argument("--megabytes", type=float, default=50, help="of the smaller file")
    parser.add_argument("--repeats", type=int, default=3, help="of the comparisons with the bare tokenizer")
    parser.add_argument("--quick", action="store_true", help="leave out the file ten times as large")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    model = options.model
    if options.measure:
        return measure_here(options.measure[0], Path(options.measure[1]), model)
    words, met = common_words(model), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, megabytes, mean_words in (
            ("short", options.megabytes / 4, 30),
            ("usual", options.megabytes, 170),
        ):
            folder = write_rows(Path(scratch, name), words, megabytes, mean_words)
            pairs = [
                (measure("first", folder, model), measure("bare", folder, model))
                for _ in range(options.repeats)
            ]
            met.append(show(f"preparation / bare tokenizer, rows of {mean_words} words", 2, pairs))
        met.append(show("second start / first", 0.1, [(measure("again", folder, model), pairs[-1][0])]))
        if not options.quick:
            folder = write_rows(Path(scratch, "tenfold"), words, options.megabytes * 10, 170)
            large = measure("first", folder, model)
            grown = [(large, small) for small, _ in pairs]
            met.append(show("ten times the rows, time", 11, grown))
            met.append(show("ten times the rows, peak memory", 1.5, grown, ("MiB",)))
            met.append(
                show(
                    "ten times the rows, second start / first",
                    0.1,
                    [(measure("again", folder, model), large)],
                )
            )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
