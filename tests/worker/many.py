"""Trains many runs in one set of real DeepSpeed workers, since a worker takes ten seconds to start."""

import json
import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.worker.faults import Faults, planted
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


def train_all(attempts, folder, afterwards=None, faults=None, keep_going=False):
    """`faults` maps a run's name to its `Faults`. At the end each rank calls `afterwards(folder)`.

    With `keep_going`, which needs a single rank, any exception fails only its own run.
    """
    work = [(attempt.path, (faults or {}).get(attempt.run.name, Faults())) for attempt in attempts]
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
            # The fork server's environment is that of the first test, so later tests' own must be handed on.
            env |= {name: value for name, value in os.environ.items() if name.startswith("TORCH")}
            workers.append(processes.Process(target=_rank, args=(work, env, log, afterwards, keep_going)))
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
def _noting_engines(attempt):
    from workbench.worker.engine import InferenceEngine

    real, seen = InferenceEngine.close, []

    def close(runner):
        engine, weights = runner._engine, list(runner.module.parameters())
        precision = "fp32"
        if engine.fp16_enabled():
            precision = "fp16"
        elif engine.bfloat16_enabled():
            precision = "bf16"
        seen.append(
            {
                "precision": precision,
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


def main(work, keep_going=False):
    from workbench.worker import loop
    from workbench.worker.process import setup

    setup.join_ranks()
    for path, faults in work:
        attempt = Attempt(path)
        print("RUN", attempt.run.name)
        try:
            with planted(faults, attempt), _noting_engines(attempt):
                loop.train(attempt)
            outcome = Outcome("finished" if attempt.run.model.is_dir() else "stopped")
        except WorkbenchError as error:
            outcome = Outcome("failed", str(error), error.fix)
        except pickle.UnpicklingError as error:
            outcome = Outcome("failed", str(error))
        except Exception:
            if not keep_going:
                raise
            outcome = Outcome("failed", traceback.format_exc())
        if os.environ["RANK"] == "0":
            outcome.write(attempt.outcome)


def _rank(work, env, log, afterwards, keep_going):
    os.environ |= env
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    main(work, keep_going)
    if afterwards:
        afterwards(log.parent)
    os._exit(0)
