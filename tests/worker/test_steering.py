from unittest.mock import Mock

from tests.folders import live_run, resumed
from workbench.config.schema import Train
from workbench.runs import lines, requests
from workbench.runs.job import Job
from workbench.worker.steering import Steering


def test_a_learning_rate_set_at_the_checkpoints_step_can_be_replaced_before_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.worker.steering.dist", Mock(get_rank=lambda: 0))

    def steering(attempt):
        def record(kind, **values):
            lines.append(attempt.records, {"kind": kind, **values})

        start = Job.read(attempt).start_step
        return Steering(attempt, Mock(record=record), Train(schedule="constant"), 100, start)

    first = live_run(tmp_path)
    requests.send(first, "set-lr", 0.9)
    steering(first).poll(10)
    second = resumed(first, 10)
    assert steering(second).learning_rate(11, 2e-5) == 0.9
    third = resumed(second, 10)
    requests.send(third, "set-lr", 1e-5)
    assert steering(third).learning_rate(11, 2e-5) == 1e-5
    assert steering(resumed(third, 10)).learning_rate(11, 2e-5) == 1e-5
