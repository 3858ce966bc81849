"""Measures how long light commands take, as a fraction of `import torch` in the same run."""

import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 7
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "wb --help": ["-m", "workbench", "--help"],
    "wb config render": ["-m", "workbench", "config", "render"],
    "wb inspect --help": ["-m", "workbench", "inspect", "--help"],
    "wb inspect tiny": ["-m", "workbench", "inspect", "tiny"],
}


def seconds(arguments: list[str], folder: str) -> float:
    """Time one run of Python with these arguments, in `folder`."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as project:
    seconds(["-m", "workbench", "init"], project)
    # The commands take turns, so that a change in the machine's load falls on all alike.
    rounds = [{name: seconds(command, project) for name, command in COMMANDS.items()} for _ in range(ROUNDS)]
medians = {name: statistics.median(times[name] for times in rounds) for name in COMMANDS}
for name, median in medians.items():
    print(f"{name:18} {median:5.2f} s  {median / medians['import torch']:4.0%}")
