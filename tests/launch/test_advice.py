"""The advice that follows a killed rank or a failed allocation."""

import signal

import pytest

from tests.projects import create, project_at
from workbench.runs.outcome import exit_outcome
from workbench.worker.process.failure import describe

LEAN = {
    "train.micro_batch_size": 1,
    "train.gradient_checkpointing": True,
    "deepspeed.zero_stage": 3,
    "deepspeed.offload": "all",
}


@pytest.mark.parametrize(
    ("changes", "advised"),
    [
        ({}, set(LEAN)),
        (LEAN, set()),
        ({"deepspeed.zero_stage": 3}, set(LEAN) - {"deepspeed.zero_stage"}),
        (LEAN | {"deepspeed.offload": "optimizer"}, {"deepspeed.offload"}),
        ({"train.batch_size": 1}, set(LEAN) - {"train.micro_batch_size"}),
    ],
)
def test_advice_names_the_run_and_nothing_that_it_already_does(root, changes, advised):
    attempt = create(project_at(root, changes), "mine")
    killed = exit_outcome("rank 0", -signal.SIGKILL, attempt.log(0))
    assert "`wb train --resume mine`" in killed.fix
    for outcome in (killed, describe(MemoryError(), 0, attempt)):
        assert {key for key in LEAN if key in outcome.fix} == advised
