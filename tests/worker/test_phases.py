from unittest.mock import Mock

import torch

from workbench.worker import phases


def test_each_second_of_a_step_is_booked_to_one_phase(monkeypatch):
    clock = iter([0, 1, 3, 7, 15, 31])
    monkeypatch.setattr(phases, "time", Mock(perf_counter=lambda: next(clock)))
    stopwatch = phases.Phases(torch.device("cpu"))
    stopwatch.begin("forward")
    stopwatch.begin("optimizer")
    with stopwatch.interrupted_by("statistics"):
        pass
    stopwatch.begin("forward")
    assert stopwatch.end() == {"forward": 1 + 16, "optimizer": 2 + 8, "statistics": 4}
