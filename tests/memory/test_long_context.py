"""When `auto` tiles the MLP and offloads activations, and what an imaginary GPU then holds."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.simulation.scenarios import case, simulated
from workbench.ds.plan import make_plan
from workbench.launch.long_context import with_kept_choices
from workbench.memory.fit import fit, fits_device
from workbench.memory.networks import workload_of
from workbench.memory.simulate import Simulation

QLORA = "lora.rank=16 lora.base_4bit=true batch=1"
TARGETS = [f"8b 1x24 {QLORA} ckpt=true block=80000", f"8b 1x80 {QLORA} ckpt=true block=350000"]


def choices(option):
    return option.plan.tiled_mlp, option.plan.offload_activations


@pytest.mark.parametrize(
    ("text", "expected", "fits"),
    [
        (f"8b 1x80 {QLORA} ckpt=true block=100000", (False, False), True),
        (f"8b 1x80 {QLORA} ckpt=true block=160000", (True, False), True),
        (TARGETS[0], (True, True), True),
        (TARGETS[1], (True, True), True),
        (f"{TARGETS[0]} train.offload_activations=false", (True, False), False),
        (f"{TARGETS[0]} train.tiled_mlp=false", (False, True), False),
        (f"8b 1x24 {QLORA} block=80000", (False, False), False),
        ("8b 1x24 ckpt=true block=80000", (False, False), False),  # the weights are what does not fit
        ("1b 1xcpu lora.rank=16 ckpt=true block=1000000", (True, False), False),
        (f"8b 1x80 {QLORA} ckpt=true block=512 train.tiled_mlp=true", (True, False), True),
    ],
)
def test_auto_turns_on_only_what_is_needed(tmp_path, text, expected, fits):
    option = case(tmp_path, text).option
    assert (choices(option), option.fits) == (expected, fits)


def test_without_gradient_checkpointing_true_gets_a_warning(tmp_path):
    planned = case(tmp_path, "1b 1x80 train.tiled_mlp=true")
    plan, findings = make_plan(planned.option.project, planned.scenario.machine)
    assert not plan.tiled_mlp
    assert "has no effect without train.gradient_checkpointing" in [finding.message for finding in findings]


def test_a_resume_keeps_the_choices_on_another_gpu_unless_a_setting_changes(tmp_path):
    small = case(tmp_path, TARGETS[0])
    project, machine = small.option.project, small.scenario.machine

    def resumed(plan, gib, settings=project.settings, checkpoints=(1,)):
        job = SimpleNamespace(settings=settings.model_dump(), plan=plan)
        earlier = SimpleNamespace(job=job, run=SimpleNamespace(checkpoints=lambda: checkpoints))
        now = replace(machine, gpu_memory=gib << 30)
        plan, _ = make_plan(project, now)
        return choices(fit(with_kept_choices(project, earlier), plan, workload_of(project), now, {}))

    assert resumed(vars(small.option.plan), 80) == (True, True)
    assert resumed(vars(small.option.plan), 80, checkpoints=()) == (False, False)
    assert resumed({}, 24) == (False, False)  # a run of the first release
    assert resumed({}, 24, project.changed({"train.gradient_checkpointing": False}).settings) == (True, True)


@pytest.mark.slow
def test_llama_8b_with_qlora_fits_80_000_tokens_in_24_gib_and_350_000_in_80(tmp_path):
    for text, (option, result) in simulated(tmp_path, TARGETS).items():
        assert isinstance(result, Simulation), result
        assert fits_device(option.plan, case(tmp_path, text).scenario.machine, result.peak_bytes)
        assert result.peak_bytes <= option.estimate.device_bytes <= 1.15 * result.peak_bytes
        assert result.host_bytes == pytest.approx(option.estimate.offloaded_bytes, rel=0.05)
        assert (result.mixed_devices, result.micro_batch_waits) == ([], {})
