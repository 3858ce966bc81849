"""Times data preparation against the bare tokenizer, at ten times the rows, and with a warm cache.

    python benchmarks/data_preparation.py [--megabytes 50] [--model MODEL] [--quick]

Each measurement runs in a process of its own. Neither side of a ratio counts the import of transformers. The
exit status is 1 if any ratio misses its target.
"""

import argparse
import itertools
import json
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

BATCH_ROWS = 1000

Measurement = dict[str, float]
"""Seconds of `wall` and `cpu` time, and peak memory in `MiB`."""


def write_rows(folder: Path, words: list[str], megabytes: float, mean_words: int) -> Path:
    """Write a project of prompt/completion rows, whose words are sampled by Zipf's law."""
    folder.mkdir()
    rng = random.Random(0)
    text = rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=1 << 20)

    def sentence(mean: float) -> str:
        start = rng.randrange(len(text) - 10 * mean_words)
        return " ".join(text[start : start + 1 + int(rng.uniform(0.2, 1.8) * mean)]) + "."

    with (folder / "rows.jsonl").open("w") as file:
        written = 0
        while written < megabytes * 1e6:
            row = {"prompt": sentence(mean_words * 0.3), "completion": sentence(mean_words * 0.7)}
            written += file.write(json.dumps(row) + "\n")
    (folder / "wb.yaml").write_text("data:\n  train: rows.jsonl\n")
    return folder


def set_up_bare(folder: Path, model: str) -> Callable[[], None]:
    """Return the baseline: tokenizing the same rows, already read and templated."""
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


def set_up_again(folder: Path, model: str) -> Callable[[], None]:
    """Return the work of a run's start, up to its first example, with the cache as it is."""

    def start() -> None:
        from workbench.config.project import build, read_document
        from workbench.data.prepare import prepare

        dataset = prepare(build(folder, read_document(folder)), model)
        dataset.train[dataset.batch(1)[0]]

    return start


def set_up_first(folder: Path, model: str) -> Callable[[], None]:
    """Return the work of a run's start, with an empty cache."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(model)  # so that transformers' lazy imports are not timed
    shutil.rmtree(folder / ".wb", ignore_errors=True)
    return set_up_again(folder, model)


def measure_here(arm: str, folder: Path, model: str) -> None:
    """Time one arm in this process, and print its `Measurement` as JSON."""
    set_up = {"bare": set_up_bare, "first": set_up_first, "again": set_up_again}[arm]
    work = set_up(folder, model)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    work()
    measurement = {
        "wall": time.perf_counter() - wall_start,
        "cpu": time.process_time() - cpu_start,
        "MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(measurement))


def measure(arm: str, folder: Path, model: str) -> Measurement:
    """Time one arm (`bare`, `first` or `again`) in a new process, and print the result."""
    command = [sys.executable, __file__, "--model", model, "--measure", arm, str(folder)]
    measurement = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    figures = ", ".join(f"{value:.2f} {unit}" for unit, value in measurement.items())
    print(f"  {folder.name} {arm}: {figures}", flush=True)
    return measurement


def check_ratio(
    what: str,
    target: float,
    pairs: list[tuple[Measurement, Measurement]],
    units: tuple[str, ...] = ("wall", "cpu"),
) -> bool:
    """Print the pairs' median ratio in each unit. Return whether that in the first unit meets the target."""
    ratios = {unit: median(top[unit] / bottom[unit] for top, bottom in pairs) for unit in units}
    met = ratios[units[0]] <= target
    figures = ", ".join(f"{ratio:.3f} {unit}" for unit, ratio in ratios.items())
    print(f"{what}: {figures} (at most {target}: {'met' if met else 'MISSED'})", flush=True)
    return met


def common_words(model: str) -> list[str]:
    """List the first 20,000 words that are one token each, which in a BPE vocabulary are the commonest."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = (
        Path(model) / "tokenizer.json" if Path(model).is_dir() else hf_hub_download(model, "tokenizer.json")
    )
    tokenizer = Tokenizer.from_file(str(path))
    pieces = (tokenizer.decode([index]) for index in range(tokenizer.get_vocab_size()))
    words = (piece[1:] for piece in pieces if piece.startswith(" ") and piece[1:].isalpha())
    return list(itertools.islice(words, 20000))


def main() -> None:
    """Run the comparisons, or with the hidden --measure, one measurement for the parent process."""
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
    words = common_words(model)
    met = []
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
            met.append(check_ratio(f"preparation / bare tokenizer, rows of {mean_words} words", 2, pairs))
        # From here on, `folder` and `pairs` are those of the usual rows.
        first_start, _ = pairs[-1]
        second_start = measure("again", folder, model)
        met.append(check_ratio("second start / first", 0.1, [(second_start, first_start)]))
        if not options.quick:
            folder = write_rows(Path(scratch, "tenfold"), words, options.megabytes * 10, 170)
            large = measure("first", folder, model)
            grown = [(large, small) for small, _ in pairs]
            met.append(check_ratio("ten times the rows, time", 11, grown))
            met.append(check_ratio("ten times the rows, peak memory", 1.5, grown, ("MiB",)))
            second_start = measure("again", folder, model)
            met.append(check_ratio("ten times the rows, second start / first", 0.1, [(second_start, large)]))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
