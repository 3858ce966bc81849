"""`wb watch` on long runs, in a real pseudo-terminal: time to the first curve, to answer a key, and idle CPU.

The runs are made up, with files as wide as a 135M model's. They take about 1.5 GB of temporary disk.
"""

import fcntl
import json
import os
import pty
import random
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import folders

SHORT, LONG, ROUNDS = 100_000, 1_000_000, {100_000: 5, 1_000_000: 3}
COLUMNS, ROWS = 200, 60
STATISTICS_LINES = 10_000
QUIET_SECONDS, IDLE_SECONDS = 0.25, 10
LEFT, DOWN = "\x1b[D", "\x1b[B"
KEYS = {
    "cursor": [LEFT] * 9,
    "zoom": list("+++---"),
    "smoothing, log, axis": list("mmmmmllxxx"),
    "spike": list("sss"),
    "rows, and back": ["\r", "q"] * 3,
    "a view, the first time": list("2345678"),
    "a view, again": list("12456783"),
    "in the table of tensors": [DOWN] * 5 + list("sss"),
}


def write_run(root: Path, steps: int) -> Path:
    attempt, rng = (
        folders.busy_run(root, f"run-{steps}", done=600, steps=steps + 1, layers=30),
        random.Random(0),
    )
    row, numbers = (
        json.loads(path.read_text().splitlines()[-1]) for path in (attempt.rows, attempt.parameters)
    )
    row, numbers = (json.dumps(line, separators=(",", ":")).partition(",")[2] for line in (row, numbers))
    with (
        attempt.records.open("a") as records,
        attempt.rows.open("a") as rows,
        attempt.parameters.open("a") as tensors,
    ):
        for step in range(601, steps + 1):
            print(json.dumps(folders.step_record(step, steps, rng), separators=(",", ":")), file=records)
            print(f'{{"step":{step},{row}', file=rows)
            if step % (steps // STATISTICS_LINES) == 0:
                print(f'{{"step":{step},{numbers}', file=tensors)
    return attempt.run.path


class Terminal:
    def __init__(self, descriptor: int, pid: int) -> None:
        self.descriptor, self.process = descriptor, psutil.Process(pid)

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def wait_for(self, *texts: str) -> None:
        seen = b""
        while not all(text.encode() in seen for text in texts):
            if not select.select([self.descriptor], [], [], 120)[0]:
                raise TimeoutError(seen[-2000:])
            seen += os.read(self.descriptor, 1 << 16)

    def settle(self) -> float:
        """When the last byte came."""
        last = time.perf_counter()
        while select.select([self.descriptor], [], [], QUIET_SECONDS)[0]:
            os.read(self.descriptor, 1 << 16)
            last = time.perf_counter()
        return last

    def press(self, key: str) -> tuple[float, float]:
        """The seconds until the screen has stopped changing: by the clock, and of CPU."""
        started, cpu = time.perf_counter(), self.cpu()
        os.write(self.descriptor, key.encode())
        select.select([self.descriptor], [], [], 2)
        return self.settle() - started, self.cpu() - cpu


@contextmanager
def watching(run: Path) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(COLUMNS), "LINES": str(ROWS)}
    command = [sys.executable, "-m", "workbench", "watch", str(run)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield Terminal(ours, process.pid)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def opening(run: Path, steps: int) -> tuple[float, float, float]:
    started = time.perf_counter()
    with watching(run) as terminal:
        terminal.wait_for(f"step {steps:,}", "┬", "embed_tokens")
        return time.perf_counter() - started, terminal.cpu(), terminal.process.memory_info().rss / 2**20


def keys_and_idling(run: Path) -> None:
    with watching(run) as terminal:
        terminal.wait_for("┬")
        terminal.settle()
        cpu = terminal.cpu()
        time.sleep(IDLE_SECONDS)
        print(f"idle, the run alive: {(terminal.cpu() - cpu) / IDLE_SECONDS:.1%} of a core")
        presses = {name: [terminal.press(key) for key in keys] for name, keys in KEYS.items()}
    presses["all"] = [press for some in presses.values() for press in some]
    for name, some in presses.items():
        wall, cpu = (1000 * statistics.median(part) for part in zip(*some, strict=True))
        print(f"key, {name}: {wall:.0f} ms ({cpu:.0f} ms of CPU); slowest {1000 * max(some)[0]:.0f} ms")


def main() -> None:
    medians = {}
    for steps, rounds in ROUNDS.items():
        with tempfile.TemporaryDirectory() as root:
            run = write_run(Path(root), steps)
            results = [opening(run, steps) for _ in range(rounds + (steps == SHORT))][-rounds:]
            wall, cpu, memory = medians[steps] = [*map(statistics.median, zip(*results, strict=True))]
            print(f"{steps:,} steps on screen: {wall:.2f} s ({cpu:.2f} s of CPU), {memory:,.0f} MiB")
            if steps == SHORT:
                keys_and_idling(run)
    wall, cpu, _ = (long / short for long, short in zip(medians[LONG], medians[SHORT], strict=True))
    print(f"{LONG // SHORT} times the steps take {wall:.1f} times as long ({cpu:.1f} times the CPU)")


if __name__ == "__main__":
    # With compiled bytecode, as an installed package has. The first opening writes it, and is not counted.
    with tempfile.TemporaryDirectory() as bytecode:
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode)
        main()
