"""One pair of processes runs every case, since each takes ten seconds to start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.test_callback import assert_statistics_of_a_first_step, make_trainer, read
from tests.integrations.test_recorder import OPTIMIZERS, checked_step, network
from tests.projects import project_at, write_project
from tests.worker.oracle import assert_rows, tables
from workbench import Recorder
from workbench.launch.process.ranks import local_environment
from workbench.models.locate import locate_model
from workbench.runs.layout import Run


def by_hand(folder, model, whole):
    optimizer, is_first = OPTIMIZERS["adamw"](model.parameters()), os.environ["RANK"] == "0"
    with Recorder(folder, model, optimizer, stats_every=1) as recorder:
        attempt = Run(folder).attempts()[0]
        for step in range(1, 10):
            loss, norm, expected = checked_step(model, optimizer, step, whole)
            if step == 2 and is_first:
                attempt.request("stop").touch()
            recorder.step(loss, grad_norm=norm)
    assert step == 2
    if is_first:
        assert_rows(tables(attempt)[2], expected, rel=1e-5)


def main(tiny, root):
    from torch.distributed.fsdp import fully_shard

    from workbench.worker.process.setup import join_ranks

    join_ranks()
    by_hand(root / "copies/run", network(), lambda tensor: tensor)
    by_hand(root / "fsdp/run", fully_shard(network()), lambda tensor: tensor.full_tensor())
    settings = {"gradient_accumulation_steps": 4, "max_grad_norm": 0.1, "ddp_backend": "gloo"}
    deeds = {2: lambda: 1 / 0} if os.environ["RANK"] == "1" else {}
    make_trainer(tiny, root, deeds, **settings).train()


@pytest.mark.slow
def test_two_ranks_write_one_run_stop_together_and_name_the_one_that_crashed(tmp_path):
    tiny = locate_model(project_at(write_project(tmp_path / "project")))
    command = [sys.executable, "-m", "tests.integrations.test_two_ranks", tiny, tmp_path]
    unused = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "LOCAL_WORLD_SIZE": "2"}  # Accelerate asks
    environments = [local_environment(rank, 2, "cpu", tmp_path / "store") | unused for rank in range(2)]
    ranks = [subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2]) for env in environments]
    try:
        assert all([rank.wait(300) for rank in ranks])
    finally:
        for rank in ranks:
            rank.kill()
    for name in ("copies", "fsdp"):
        summary = read(tmp_path / name).summary()
        assert (summary["status"], summary["step"], summary["world_size"]) == ("stopped", 2, 2)
    reader = read(tmp_path)
    assert (reader.status, reader.step, reader.summary()["world_size"]) == ("failed", 1, 2)
    assert reader.outcome.error == "rank 1: ZeroDivisionError: division by zero"
    assert_statistics_of_a_first_step(tiny, tables(reader.attempt)[1], rel=1e-3)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
