"""Whether a sweep of eight learning rates finds the full grid's winner: `sweep.py WORK [RECIPE]`.

It trains `tiny` on a recipe's starter data, with and without halving. The noise is the standard deviation of
the winning learning rate's loss over three seeds, on the same held-out rows.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

LEARNING_RATES = "train.lr=1e-4,3e-4,1e-3,2e-3,4e-3,8e-3,2e-2,6e-2"
SETTINGS = ["--steps", "100", "--set", "samples.every=0", "--set", "train.stats_every=0"]


def wb(project: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "workbench", *arguments]
    return subprocess.run(command, cwd=project, check=True, stdout=subprocess.PIPE, text=True).stdout


def sweep(project: Path, name: str, *flags: str) -> dict[str, Any]:
    return json.loads(wb(project, "sweep", "--name", name, "--json", *SETTINGS, *flags))


def weights(project: Path, run: str) -> bytes:
    return (project / "runs" / run / "model/model.safetensors").read_bytes()


def make_project(project: Path, recipe: str) -> None:
    """The last tenth of the starter data becomes `data.eval`, so that the seed does not choose the rows."""
    project.mkdir(parents=True)
    wb(project, "init", "--recipe", recipe, "--model", "tiny", "--dtype", "fp32")
    [train] = (project / "data").iterdir()
    lines = train.read_text().splitlines(keepends=True)
    cut = len(lines) * 9 // 10
    train.write_text("".join(lines[:cut]))
    train.with_stem("held-out").write_text("".join(lines[cut:]))
    wb(project, "config", "set", "data.eval", f"data/held-out{train.suffix}")


def main(work: Path, recipe: str) -> None:
    project = work / recipe
    if not project.exists():
        make_project(project, recipe)
    halved = sweep(project, "halved", "--vary", LEARNING_RATES)
    full = sweep(project, "full", "--vary", LEARNING_RATES, "--no-halving")
    print("train.lr  full grid  sweep (steps)")
    for whole, part in zip(full["trials"], halved["trials"], strict=True):
        scores = ["-" if trial["score"] is None else f"{trial['score']:.4f}" for trial in (whole, part)]
        print(f"{whole['values']['train.lr']:<8g}  {scores[0]:>9}  {scores[1]} ({part['steps']})")

    best, found = (next(t for t in each["trials"] if t["name"] == each["best"]) for each in (full, halved))
    seeds = sweep(project, "seeds", "--vary", "seed=1,2", "--set", f"train.lr={best['values']['train.lr']}")
    noise = statistics.stdev([best["score"], *(trial["score"] for trial in seeds["trials"])])
    gap = found["score"] - best["score"]
    steps, full_steps = (sum(trial["steps"] for trial in each["trials"]) for each in (halved, full))
    print(f"winner: {found['values']['train.lr']:g}; the full grid's: {best['values']['train.lr']:g}")
    print(f"gap {gap:.4f}, noise {noise:.4f}; {steps} of {full_steps} steps ({steps / full_steps:.0%})")
    unbroken = next(trial for trial in full["trials"] if trial["values"] == found["values"])
    is_identical = weights(project, found["name"]) == weights(project, unbroken["name"])
    print(f"the winner's weights are those of its run with no stop: {is_identical}")
    if gap > noise or 2 * steps >= full_steps or not is_identical:
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2] if len(sys.argv) > 2 else "sft")
