"""Verdicts for GPUs that simulated runs have corrected. tests/simulation compares the figures themselves."""

import json

import pytest

from tests.cli import call
from tests.projects import project_at
from tests.simulation.scenarios import MODELS
from workbench.hardware import Hardware
from workbench.memory.fit import GIB, option_for
from workbench.memory.networks import workload_of
from workbench.memory.recommend import advise
from workbench.memory.workload import pinned_bytes

COUNT_8B = 8_030_261_248


def project(root, changes, config=MODELS["8b"]):
    (root / "big").mkdir(exist_ok=True)
    (root / "big/config.json").write_text(json.dumps(config))
    (root / "wb.yaml").write_text("model: big\n")
    return project_at(root, changes)


def machine(gpus, gib, host_gib=0):
    return Hardware(("GPU",) * gpus, frozenset({"fp32", "fp16", "bf16"}), 0, gib * GIB, host_gib * GIB)


def option(project, machine):
    return option_for(project, workload_of(project), machine)


def test_stage_2_with_an_offload_keeps_its_gradients_on_the_gpu_and_is_not_advised(tmp_path):
    offloaded = project(tmp_path, {"deepspeed.offload": "optimizer", "train.gradient_checkpointing": True})
    advice = advise(offloaded, workload_of(offloaded), machine(1, 24))
    assert advice.current.estimate.parts["gradients"] == 4 * COUNT_8B and not advice.current.fits
    assert advice.fastest.plan.zero_stage == 3


@pytest.mark.parametrize(("stored", "copies"), [("bfloat16", 1), ("float32", 8)])
def test_host_memory_counts_mapped_weights_once_and_never_shrinks_a_micro_batch(tmp_path, stored, copies):
    lora = project(
        tmp_path, {"lora.rank": 16, "train.batch_size": 64}, MODELS["8b"] | {"torch_dtype": stored}
    )
    tight = option(lora, machine(8, 80, host_gib=128))
    assert tight.host_bytes == copies * 2 * COUNT_8B and tight.fits == (copies == 1)
    assert tight.plan == option(lora, machine(8, 80)).plan and tight.estimate.micro_batch_tokens == 8192


def test_pinned_buffers_are_rounded_up_to_a_power_of_two(tmp_path):
    assert [pinned_bytes(size) for size in (0, 1, 1024, 1025)] == [0, 1, 1024, 2048]
    changes = {"deepspeed.offload": "optimizer"}
    pinned = option(project(tmp_path, changes), machine(3, 80)).estimate
    changes["deepspeed.overrides"] = {"zero_optimization": {"offload_optimizer": {"pin_memory": False}}}
    pageable = option(project(tmp_path, changes), machine(3, 80)).estimate
    # The master weights and the gradients take 16 GiB each, their 16-bit copy 8, and the head's buffer 1.
    rounding = 41 * GIB - (4 + 4 + 2) * COUNT_8B / 3 - 2 * 128256 * 4096
    assert pinned.offloaded_bytes - pageable.offloaded_bytes == pytest.approx(rounding, abs=100)


def test_the_scores_of_a_model_with_eager_attention_are_counted(tmp_path):
    def activations(block_size):
        changes = {
            "data.block_size": block_size,
            "train.micro_batch_size": 4096 // block_size,
            "lora.rank": 8,
        }
        return option(project(tmp_path, changes, MODELS["gemma2-2b"]), machine(1, 80)).estimate.device_bytes

    # For each token, layer and head, 3,072 more scores: in fp32, in bf16, and once more for the soft cap.
    assert activations(4096) - activations(1024) >= 4096 * 26 * 8 * 3072 * 8


def test_a_size_of_gpu_that_is_only_assumed_is_said_to_be(tmp_path, monkeypatch, capsys):
    project(tmp_path, {})
    monkeypatch.setattr("workbench.commands.config_plan.detect", lambda: machine(1, 0))
    assert "80 GiB is assumed" in call(monkeypatch, capsys, tmp_path, "config", "plan")[2]
    assert "assumed" not in call(monkeypatch, capsys, tmp_path, "config", "plan", "--gpu-memory", "24")[2]
