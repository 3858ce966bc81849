"""Trains many runs in one set of real DeepSpeed workers, since a worker takes ten seconds to start."""

import json
import multiprocessing
import os
import pickle
import sys
from contextlib import chdir, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

from workbench.errors import WorkbenchError
from workbench.launch.process.ranks import local_environment
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader

# Without these a tiny model's parameters stay gathered, and ZeRO-3's faults stay hidden.
REALLY_PARTITIONED = {
    "zero_optimization": {
        "stage3_param_persistence_threshold": 0,
        "stage3_max_live_parameters": 0,
        "stage3_max_reuse_distance": 0,
    }
}


def train_all(attempts, folder, afterwards=None):
    """Each rank then calls `afterwards(folder)`."""
    plan = Job.read(attempts[0]).plan
    logs = [folder / f"many-{rank}.log" for rank in range(plan["world_size"])]
    store = folder / "store"
    store.unlink(missing_ok=True)
    # CUDA does not survive a fork.
    processes = multiprocessing.get_context("forkserver" if plan["device"] == "cpu" else "spawn")
    processes.set_forkserver_preload(["tests.worker.preload"])
    workers = []
    try:
        for rank, log in enumerate(logs):
            env = local_environment(rank, len(logs), plan["device"], store)
            workers.append(
                processes.Process(target=_rank, args=([x.path for x in attempts], env, log, afterwards))
            )
            with chdir(Path(__file__).parents[2]):
                workers[-1].start()
        for worker in workers:
            worker.join(900)
            assert worker.exitcode == 0, "\n".join(log.read_text()[-4000:] for log in logs)
    finally:
        for worker in workers:
            worker.kill()
    return {attempt.run.name: RunReader(attempt.run) for attempt in attempts}


@contextmanager
def _with_faults(attempt):
    """A run's name says where to stop it, or which fault to plant on its last rank."""
    import torch

    from workbench.worker.engine import Engine, UpdateBatch

    name, real_update = attempt.run.name, Engine.update

    def update(engine, work, *rest, **options):
        return real_update(
            engine, UpdateBatch([partial(loss_sum, x) for x in work.passes], work.weight), *rest, **options
        )

    def loss_sum(real):
        if "critic-overflow" in name and step[0] == 2:
            score = real.func.__self__.critic.network.score
            hook = score.register_forward_hook(
                lambda _, __, out: out.register_hook(lambda x: x * torch.inf) and None
            )
            loss = real()
            hook.remove()
            return loss
        if "out-of-memory" in name:
            raise WorkbenchError("planted in a pass")
        loss = real()
        last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if loss.requires_grad and last_rank:
            if "always-inf-gradient" in name or ("one-inf-gradient" in name and step[0] == 3):
                loss.register_hook(lambda gradient: gradient * torch.inf)
            if "one-nan-loss" in name and step[0] == 3:
                return loss + torch.nan
        return loss

    from workbench.worker import loop

    step, real_rate = [0], loop.learning_rate

    def learning_rate(train, number, steps):
        step[0] = number
        if f"stop-at-{number}-" in name and attempt.number == 1:
            attempt.request("stop").touch()
        return real_rate(train, number, steps)

    with (
        patch.object(Engine, "update", update),
        patch.object(loop, "learning_rate", learning_rate),
        patch("shutil.disk_usage", return_value=Mock(free=1000)) if "no-space" in name else nullcontext(),
    ):
        yield


@contextmanager
def _noting_engines(attempt):
    from workbench.worker.engine import InferenceEngine

    real, seen = InferenceEngine.close, []

    def close(runner):
        engine, weights = runner._engine, list(runner.module.parameters())
        seen.append(
            {
                "precision": "fp16"
                if engine.fp16_enabled()
                else "bf16"
                if engine.bfloat16_enabled()
                else "fp32",
                "dtypes": sorted({str(weight.dtype) for weight in weights}),
                "stage": int(engine.zero_optimization_stage()),
                "trained": any(weight.requires_grad for weight in weights),
                "gathered": sum(weight.numel() for weight in weights),
            }
        )
        real(runner)

    with patch.object(InferenceEngine, "close", close):
        yield
    if os.environ["RANK"] == "0":
        (attempt.path / "engines.json").write_text(json.dumps(seen))


def main(paths):
    from workbench.worker import loop
    from workbench.worker.process import setup

    setup.join_ranks()
    for attempt in (Attempt(Path(path)) for path in paths):
        print("RUN", attempt.run.name)
        try:
            with _with_faults(attempt), _noting_engines(attempt):
                loop.train(attempt)
            outcome = Outcome("finished" if attempt.run.model.is_dir() else "stopped")
        except WorkbenchError as error:
            outcome = Outcome("failed", str(error), error.fix)
        except pickle.UnpicklingError as error:
            outcome = Outcome("failed", str(error))
        if os.environ["RANK"] == "0":
            outcome.write(attempt.outcome)


def _rank(paths, env, log, afterwards):
    os.environ |= env
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    main(paths)
    if afterwards:
        afterwards(log.parent)
    os._exit(0)
