"""Time `wb watch` on long runs in a real pseudo-terminal: opening, responding to keys, and idling.

The runs are made up, with as many tensors as a 135M model has. They take about 1.5 GB of temporary disk.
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
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import folders

SHORT_RUN_STEPS = 100_000
LONG_RUN_STEPS = 1_000_000
FULLY_RECORDED_STEPS = 600
"""A run's first steps have every kind of record. The later ones only add bulk, and are quick to write."""
STATISTICS_LINES = 10_000
COLUMNS = 200
ROWS = 60
QUIET_SECONDS = 0.25
"""The screen counts as finished once nothing has been written to it for this long."""
IDLE_SECONDS = 10
LEFT = "\x1b[D"
DOWN = "\x1b[B"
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


class Timing(NamedTuple):
    """How long something took, in seconds by the clock and in seconds of the dashboard's CPU time."""

    wall: float
    cpu: float


def median(timings: list[Timing]) -> Timing:
    """Take the median of each kind of time."""
    return Timing(
        wall=statistics.median(timing.wall for timing in timings),
        cpu=statistics.median(timing.cpu for timing in timings),
    )


def last_line_after_step(path: Path) -> str:
    """Return a file's last record as compact JSON, from the key that follows its step."""
    record = json.loads(path.read_text().splitlines()[-1])
    return json.dumps(record, separators=(",", ":")).partition(",")[2]


def write_run(root: Path, steps: int) -> Path:
    """Write a live run that has done this many steps, and return its folder."""
    attempt = folders.busy_run(root, f"run-{steps}", done=FULLY_RECORDED_STEPS, steps=steps + 1, layers=30)
    rng = random.Random(0)
    rows_line = last_line_after_step(attempt.rows)
    parameters_line = last_line_after_step(attempt.parameters)
    with (
        attempt.records.open("a") as records,
        attempt.rows.open("a") as rows,
        attempt.parameters.open("a") as parameters,
    ):
        for step in range(FULLY_RECORDED_STEPS + 1, steps + 1):
            print(json.dumps(folders.step_record(step, steps, rng), separators=(",", ":")), file=records)
            print(f'{{"step":{step},{rows_line}', file=rows)
            if step % (steps // STATISTICS_LINES) == 0:
                print(f'{{"step":{step},{parameters_line}', file=parameters)
    return attempt.run.path


class Terminal:
    """The user's side of the pseudo-terminal in which a dashboard runs."""

    def __init__(self, descriptor: int, pid: int) -> None:
        self.descriptor = descriptor
        self.process = psutil.Process(pid)

    def cpu(self) -> float:
        """Return the seconds of CPU time that the dashboard has used so far."""
        times = self.process.cpu_times()
        return times.user + times.system

    def wait_for(self, *texts: str) -> None:
        """Read the screen's output until all of these texts have appeared in it."""
        seen = b""
        while not all(text.encode() in seen for text in texts):
            if not select.select([self.descriptor], [], [], 120)[0]:
                raise TimeoutError(seen[-2000:])
            seen += os.read(self.descriptor, 1 << 16)

    def settle(self) -> float:
        """Read until the screen has stopped changing, and return when its last byte came."""
        last = time.perf_counter()
        while select.select([self.descriptor], [], [], QUIET_SECONDS)[0]:
            os.read(self.descriptor, 1 << 16)
            last = time.perf_counter()
        return last

    def press(self, key: str) -> Timing:
        """Press a key, and time it until the screen has stopped changing."""
        started = time.perf_counter()
        cpu = self.cpu()
        os.write(self.descriptor, key.encode())
        select.select([self.descriptor], [], [], 2)
        return Timing(self.settle() - started, self.cpu() - cpu)


@contextmanager
def watching(run: Path) -> Iterator[Terminal]:
    """Run `wb watch` on a run for the length of the block."""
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


def time_opening(run: Path, steps: int, rounds: int) -> Timing:
    """Print and return the median time from the command until the overview is on screen."""
    timings = []
    mebibytes = []
    for _ in range(rounds):
        started = time.perf_counter()
        with watching(run) as terminal:
            terminal.wait_for(f"step {steps:,}", "┬", "embed_tokens")  # the banner, a chart and the tensors
            timings.append(Timing(time.perf_counter() - started, terminal.cpu()))
            mebibytes.append(terminal.process.memory_info().rss / 2**20)
    wall, cpu = median(timings)
    memory = statistics.median(mebibytes)
    print(f"{steps:,} steps on screen: {wall:.2f} s ({cpu:.2f} s of CPU), {memory:,.0f} MiB")
    return Timing(wall, cpu)


def time_idling_and_keys(run: Path) -> None:
    """Print the share of a core that an idle dashboard uses, and the time for each group of `KEYS`."""
    with watching(run) as terminal:
        terminal.wait_for("┬")
        terminal.settle()
        cpu = terminal.cpu()
        time.sleep(IDLE_SECONDS)
        print(f"idle, the run alive: {(terminal.cpu() - cpu) / IDLE_SECONDS:.1%} of a core")
        groups = {name: [terminal.press(key) for key in keys] for name, keys in KEYS.items()}
    groups["all"] = [timing for timings in groups.values() for timing in timings]
    for name, timings in groups.items():
        wall, cpu = median(timings)
        slowest = max(timing.wall for timing in timings)
        print(
            f"key, {name}: {1000 * wall:.0f} ms ({1000 * cpu:.0f} ms of CPU); slowest {1000 * slowest:.0f} ms"
        )


def main() -> None:
    """Time a short and a long run, and compare them."""
    with tempfile.TemporaryDirectory() as root:
        run = write_run(Path(root), SHORT_RUN_STEPS)
        with watching(run) as terminal:  # this opening writes the bytecode, and is not counted
            terminal.wait_for("┬", "embed_tokens")
        short = time_opening(run, SHORT_RUN_STEPS, rounds=5)
        time_idling_and_keys(run)
    with tempfile.TemporaryDirectory() as root:
        long = time_opening(write_run(Path(root), LONG_RUN_STEPS), LONG_RUN_STEPS, rounds=3)
    factor = LONG_RUN_STEPS // SHORT_RUN_STEPS
    print(
        f"{factor} times the steps take {long.wall / short.wall:.1f} times as long "
        f"({long.cpu / short.cpu:.1f} times the CPU)"
    )


if __name__ == "__main__":
    # The dashboard gets to keep compiled bytecode, as an installed package has.
    with tempfile.TemporaryDirectory() as bytecode:
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode)
        main()
