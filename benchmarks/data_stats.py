"""Times `wb data stats` against another checkout of wb, with an empty token cache and with a full one.

    python benchmarks/data_stats.py OTHER_CHECKOUT [--megabytes 20] [--model MODEL]

The rows are those of data_preparation.py. They are cut from one text, so some of them are near-duplicates.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from data_preparation import common_words, write_rows

WARM_REPEATS = 5


def cpu_seconds(checkout: Path, folder: Path, model: str) -> tuple[float, dict[str, int]]:
    """Run the command from a checkout. Return its CPU time, start-up included, and what it printed."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "workbench", "data", "stats", "--json", "--model", model]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    result = subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(result.stdout)


def main() -> None:
    """Print the CPU times and their ratio, for long rows and for short ones."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    checkouts = (options.other, Path(__file__).parents[1])
    words = common_words(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        for mean_words in (170, 30):
            folder = write_rows(Path(scratch, str(mean_words)), words, options.megabytes, mean_words)
            for cache, repeats in (("empty", 1), ("full", WARM_REPEATS)):
                runs = [
                    [cpu_seconds(each, folder, options.model) for each in checkouts] for _ in range(repeats)
                ]
                other, ours = (median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
                _, found = runs[0][1]
                print(
                    f"{found['rows']:,} rows of {mean_words} words, {found['near_duplicates']:,} alike, "
                    f"{cache} cache: {ours:.2f} s against {other:.2f} s, ratio {ours / other:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
