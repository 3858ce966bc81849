import math
from unittest.mock import Mock

import pynvml
import pytest
import torch
import transformers

from tests.projects import project_at
from workbench import hardware
from workbench.config.schema import Train
from workbench.ds.plan import make_plan
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.schedule import is_evaluated, learning_rate


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (Hardware(), ("cpu", "fp32", 1)),
        (Hardware((), frozenset({"fp32", "bf16"})), ("cpu", "bf16", 1)),
        (Hardware(("old",) * 2, frozenset({"fp32", "fp16"})), ("cuda", "fp16", 2)),
        (Hardware(("new",) * 8, frozenset({"fp32", "fp16", "bf16"})), ("cuda", "bf16", 8)),
    ],
)
def test_auto_follows_the_hardware_and_says_why(tmp_path, machine, expected):
    plan, findings = make_plan(project_at(tmp_path), machine)
    assert (plan.device, plan.dtype, plan.world_size) == expected
    assert f"auto is {plan.dtype}" in findings[0].message


@pytest.mark.parametrize(
    ("visible", "count"), [(None, 4), ("", 0), ("-1", 0), ("2, 0", 2), ("1,9,2", 1), ("GPU-a", 1)]
)
def test_only_visible_gpus_count(monkeypatch, visible, count):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 4)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda handle: (8, 0))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: Mock(total=2**30))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = hardware.detect()
    assert (len(found.gpus), found.unusable_gpus) == ((count, 0) if torch.version.cuda else (0, count))


def test_a_gpu_that_does_not_tell_its_memory_is_still_used(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda handle: (8, 0))
    refusal = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", Mock(side_effect=refusal))
    monkeypatch.setattr(hardware, "_torch_cuda", lambda: (13, 0))
    monkeypatch.setattr(hardware, "_memory_by_cuda", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = hardware.detect()
    assert (found.gpus, found.gpu_memory) == (("0",), 0)


def test_fp16_on_a_cpu_and_zero_0_are_announced(tmp_path):
    plan, findings = make_plan(project_at(tmp_path, {"dtype": "fp16", "deepspeed.zero_stage": 0}), Hardware())
    assert plan.zero_stage == 1
    assert "emulated" in findings[0].message
    assert "using stage 1" in findings[1].message


@pytest.mark.parametrize(("stage", "offload"), [(0, "optimizer"), (2, "all")])
def test_offload_that_deepspeed_would_ignore_is_refused(tmp_path, stage, offload):
    with pytest.raises(WorkbenchError, match=r"deepspeed\.offload.*deepspeed\.zero_stage"):
        make_plan(
            project_at(tmp_path, {"deepspeed.zero_stage": stage, "deepspeed.offload": offload}), Hardware()
        )


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_decay_is_transformers_own(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = transformers.get_scheduler(schedule, optimizer, 0, 20)
    for step in range(1, 21):
        ours = learning_rate(Train(lr=0.5, schedule=schedule, warmup=0), step, 20)
        assert math.isclose(ours, scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("warmup", [0.2, 4])
def test_warm_up_wastes_no_step_and_wsd_holds_then_falls(warmup):
    rates = [learning_rate(Train(lr=1, schedule="wsd", warmup=warmup), step, 19) for step in range(1, 20)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, *[1] * 14, 2 / 3, 1 / 3])


@pytest.mark.parametrize("steps", [7, 1200, 2000, 2400, 100_000])
def test_automatic_evaluations_are_few_and_meet_the_checkpoints(steps):
    evaluated = [step for step in range(1, steps + 1) if is_evaluated(Train(), step, steps)]
    saved = [*range(500, steps, 500), steps]
    assert 4 <= len(evaluated) <= 10
    assert len(set(evaluated) & set(saved)) >= min(len(saved), 5)
