"""Runs that have ended, with small checkpoints and models that wb's readers can open."""

import json
import os
import shutil
import sys
from dataclasses import replace

import torch
from safetensors.torch import save_file

from tests.folders import add_steps, live_run
from workbench.runs import lines
from workbench.runs.checkpoints import Manifest, point_latest_at
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome

KILLED = 9


def weights_at(step):
    generator = torch.Generator().manual_seed(step)
    return {"embed.weight": torch.randn(40, 30, generator=generator), "norm.weight": torch.ones(30) * step}


def save_checkpoint(attempt, step):
    """Save what DeepSpeed saves without ZeRO: tied weights, and Adam's moments."""
    folder = attempt.run.checkpoint(step)
    folder.mkdir(parents=True)
    weights = weights_at(step)
    state = {
        index: {"exp_avg": weight / 2, "exp_avg_sq": weight**2}
        for index, weight in enumerate(weights.values())
    }
    optimizer = {"state": state, "param_groups": [{"params": [0, 1]}]}
    file = folder / "mp_rank_00_model_states.pt"
    torch.save({"module": weights | {"head.weight": weights["embed.weight"]}, "optimizer": optimizer}, file)
    Manifest(step, 1, step, None, {file.name: file.stat().st_size}).write(folder)
    point_latest_at(folder)
    lines.append(attempt.records, {"kind": "checkpoint", "step": step})


def ended_run(root, name="a", status="finished", losses=(3.0, 1.0, 2.0), changes=None, **job):
    """Make a run with an evaluation and a checkpoint at each step. `job` replaces fields of its Job."""
    attempt = live_run(root, name, steps=len(losses) if status == "finished" else 100, changes=changes)
    replace(Job.read(attempt), **{"project": str(root)} | job).write(attempt)
    for step, loss in enumerate(losses, 1):
        add_steps(attempt, [loss], first=step, time=[attempt.run.created() + step])
        lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": loss})
        save_checkpoint(attempt, step)
    if status == "finished":
        attempt.run.model.mkdir()
        save_file(weights_at(len(losses)), attempt.run.model / "model.safetensors")
        (attempt.run.model / "config.json").write_text("{}")
    if status:
        Outcome(status).write(attempt.outcome)
    return attempt.run


def make_adapter(run, base):
    (run.model / "config.json").unlink()
    (run.model / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))


def fork_of(run, name, step):
    """Make a stopped fork, which shares the checkpoint of `step` and has a copy of the history."""
    attempt = live_run(run.path.parents[1], name)
    replace(Job.read(attempt), start_step=step).write(attempt)
    shutil.copytree(run.checkpoint(step), attempt.run.checkpoint(step), copy_function=os.link)
    history = map(lines.parse, run.attempts()[0].records.read_bytes().splitlines())
    lines.append(attempt.records, *(record for record in history if record["step"] <= step))
    Outcome("stopped").write(attempt.outcome)
    return attempt.run


def bytes_under(folder):
    """The bytes of a folder's files as `du` counts them, each once."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return sum({path.stat().st_ino: path.stat().st_size for path in files}.values())


def is_killed_at(change, action):
    """Do `action` in a process that dies before its `change`th change to a file. False: it ended first."""
    pid = os.fork()
    if pid == 0:
        changes = []

        def count(event, arguments):
            is_write = event == "open" and "w" in str(arguments[1])
            if is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
                changes.append(event)
                if len(changes) == change:
                    os._exit(KILLED)

        sys.addaudithook(count)
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, KILLED)
    return code == KILLED
