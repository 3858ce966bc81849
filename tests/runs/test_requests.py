import math
from dataclasses import replace
from importlib.metadata import distributions
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli import call
from tests.folders import live_run
from tests.projects import create, project_at, write_project
from workbench.config.schema import Train
from workbench.errors import WorkbenchError
from workbench.runs import lines, requests, system
from workbench.runs.create import add_attempt
from workbench.runs.job import Job
from workbench.schedule import learning_rate, learning_rate_after_change, warmup_steps


@given(
    schedule=st.sampled_from(["constant", "linear", "cosine", "wsd"]),
    warmup=st.integers(0, 60),
    after=st.integers(1, 49),
    value=st.floats(0, 1, allow_subnormal=False),
)
def test_a_requested_learning_rate_holds_at_the_next_step_and_then_follows_the_decay(
    schedule, warmup, after, value
):
    train, steps = Train(schedule=schedule, warmup=warmup), range(after + 1, 51)
    rates = [learning_rate_after_change(train, step, 50, after, value) for step in steps]
    assert rates[0] == value and rates == sorted(rates, reverse=True)
    if after >= warmup_steps(train, 50):
        factor = value / learning_rate(train, after + 1, 50)
        assert rates == pytest.approx([factor * learning_rate(train, step, 50) for step in steps])


def test_a_newer_learning_rate_replaces_older_ones_for_later_steps_and_a_repeat_replaces_none(tmp_path):
    attempt = live_run(tmp_path)
    job = Job.read(attempt)

    def changes_after(*changes, lr=2e-5):
        settings = job.settings | {"train": job.settings["train"] | {"lr": lr}}
        later = add_attempt(attempt.run, len(attempt.run.attempts()) + 1, replace(job, settings=settings))
        record = {"kind": "request", "action": "set-lr", "value": 0.1}
        lines.append(later.records, *(record | {"id": name, "step": step} for name, step in changes))
        return "".join(change["id"] for change in requests.rate_changes(attempt.run))

    assert changes_after(("a", 10), ("b", 20)) == "ab"
    assert changes_after(("a", 10)) == "ab"
    assert changes_after(("c", 15)) == "ac"
    assert changes_after(lr=1.0) == ""


def test_each_request_is_taken_once_and_a_damaged_one_is_passed_over(tmp_path):
    attempt = live_run(tmp_path)
    assert requests.take(attempt) == []
    ids = [requests.send(attempt, "set-lr", 0.0), requests.send(attempt, "save")]
    for number, text in enumerate(["{", '{"action": "set-lr", "value": "fast"}', '{"action": "dance"}']):
        (attempt.inbox / f"{number}.json").write_text(text)
    assert [(request["id"], request["value"]) for request in requests.take(attempt)] == [
        (ids[0], 0),
        (ids[1], None),
    ]
    assert requests.take(attempt) == []


@pytest.mark.parametrize("value", [-1, "-1e-5", math.nan, math.inf, "fast"])
def test_a_wrong_learning_rate_is_refused(tmp_path, monkeypatch, capsys, value):
    attempt = live_run(tmp_path)
    code, _, error = call(monkeypatch, capsys, tmp_path, "runs", "set-lr", "a", value)
    assert code == 2 and ("is not a learning rate" in error or "Invalid value" in error)
    assert not attempt.inbox.exists()


def test_a_learning_rate_without_its_minus_is_refused(tmp_path, monkeypatch, capsys):
    attempt = live_run(tmp_path)
    code, _, error = call(monkeypatch, capsys, tmp_path, "runs", "set-lr", "a", "1e5")
    assert code == 2 and "100000 is too high" in error and not attempt.inbox.exists()


def test_what_a_run_cannot_do_is_refused_at_once(tmp_path):
    attempt = create(project_at(write_project(tmp_path), {"data.eval_fraction": 0}), "a")
    with pytest.raises(WorkbenchError, match="no evaluation data"):
        requests.send(attempt, "eval")
    job = Job.read(attempt)
    del job.settings["monitor"]
    job.write(attempt)
    with pytest.raises(WorkbenchError, match="an older wb started it"):
        requests.send(attempt, "save")


@pytest.mark.skipif(any(distributions(name="wandb")), reason="wandb is installed")
def test_a_monitor_without_its_package_is_refused_before_the_run_exists(tmp_path, monkeypatch):
    (write_project(tmp_path) / "wandb").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkbenchError, match="wandb is not installed"):
        create(project_at(tmp_path, {"monitor.wandb": "trial"}), "a")
    assert not (tmp_path / "runs/a").exists()


def test_a_gpu_reading_that_fails_is_left_out(monkeypatch):
    unsupported = Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
    fakes = {
        "GetCount": lambda: 1,
        "GetHandleByIndex": str,
        "GetName": lambda _: "A100",
        "GetUtilizationRates": unsupported,
        "GetMemoryInfo": lambda _: SimpleNamespace(used=1, total=2),
        "GetPowerUsage": lambda _: 250_000,
        "GetTemperature": unsupported,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", fake)
    assert system._gpus() == [{"index": 0, "name": "A100", "memory_used": 1, "memory_total": 2, "power": 250}]
