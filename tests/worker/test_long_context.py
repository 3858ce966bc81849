"""A tiled MLP and offloaded activations in real DeepSpeed, against runs without them and against float64."""

import math
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.families.build import save_small
from tests.projects import create, project_at, ragged_rows, write_project
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.reference import train_plainly
from tests.worker.test_resume import curve, resumed
from workbench.hardware import detect
from workbench.runs.self_check import RunCheck

pytestmark = pytest.mark.slow

BASE = {
    "train": {"steps": 3, "batch_size": 3, "micro_batch_size": 1, "lr": 1e-3, "schedule": "constant"},
    "train.warmup": 0,
    "train.gradient_checkpointing": True,
    "data.eval_fraction": 0.125,
    "launch.nproc": 2,
    "deepspeed.overrides": REALLY_PARTITIONED | {"fp16": {"initial_scale_power": 10}},
}
BOTH = {"train.tiled_mlp": True, "train.offload_activations": True}
ZERO3, LORA = {"deepspeed.zero_stage": 3}, {"lora.rank": 4}
WHOLE = {
    "zero2": {},
    "zero3": ZERO3,
    "zero3-olmo": ZERO3 | {"model": "olmo2"},  # whose MLP does not end the layer
    "zero3-bf16": ZERO3 | {"dtype": "bf16"},
    "zero1-fp16": {"deepspeed.zero_stage": 1, "dtype": "fp16"},
}
COMPARED = {
    "lora": ZERO3 | LORA,
    "frozen-mlp": ZERO3 | LORA | {"lora.targets": ["q_proj"]},
    "dora": ZERO3 | LORA | {"lora.dora": True},
    "qlora": LORA | {"lora.base_4bit": True},
}
DPO = ZERO3 | {"objective": "dpo", "data.train": "pairs/data/train.jsonl", "dtype": "bf16"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    # One example has three tiles, while the other rank's has two or is a filler.
    rows = [*ragged_rows(7), {"prompt": "long", "completion": "abc " * 530}]
    root = write_project(tmp_path_factory.mktemp("long"), rows)
    pairs = [{"prompt": f"q{size}", "chosen": "a" * size, "rejected": "b"} for size in range(1, 9)]
    write_project(root / "pairs", pairs)
    for family in ("llama", "olmo2"):
        tokenizer = save_small(family, root / family, max_position_embeddings=4096) / "tokenizer_config.json"
        tokenizer.write_text(tokenizer.read_text().replace("model_max_length", "unused"))
    return root


def project_of(root, changes):
    return project_at(root, BASE | {"model": "llama", "data.block_size": 4096} | changes)


@pytest.fixture(scope="module")
def runs(root):
    cases = {name: changes | BOTH for name, changes in (WHOLE | COMPARED | {"dpo": DPO}).items()}
    cases |= {f"{name}-plain": changes for name, changes in COMPARED.items()}
    return train_all([create(project_of(root, changes), name) for name, changes in cases.items()], root)


def assert_follows(run, losses, norms, tolerance):
    assert run.status == "finished", run.outcome
    assert run.job.plan["tiled_mlp"] and run.job.plan["offload_activations"]
    assert RunCheck.read(run.run).warnings == []
    assert max(entry["tokens"] for entry in run.metrics) > 2048
    assert [entry["loss"] for entry in run.metrics] == pytest.approx(losses, rel=tolerance)
    assert [entry["grad_norm"] for entry in run.metrics] == pytest.approx(norms, rel=tolerance)


@pytest.mark.parametrize("name", WHOLE)
def test_training_follows_float64(root, runs, name):
    _, losses, norms = train_plainly(project_of(root, WHOLE[name]))
    tolerance = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 2e-2}[runs[name].job.plan["dtype"]]
    assert_follows(runs[name], losses, norms, tolerance)


@pytest.mark.parametrize("name", COMPARED)
def test_an_adapter_trains_as_it_does_without_them(runs, name):
    plain = runs[f"{name}-plain"]
    assert not plain.job.plan["tiled_mlp"] and not plain.job.plan["offload_activations"]
    losses, norms = ([entry[key] for entry in plain.metrics] for key in ("loss", "grad_norm"))
    assert_follows(runs[name], losses, norms, 1e-5)


def test_the_reference_rounds_as_the_policy_does(runs):
    assert runs["dpo"].metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_a_run_that_auto_tiled_resumes_bit_for_bit_on_a_machine_with_more_memory(root):
    project = project_of(root, {"dtype": "bf16", "train.dropout": 0.1, "deepspeed.reduce_once": True})
    small = replace(detect(), host_memory=1200 << 20)  # two ranks' runtime and weights fit, and little more
    with patch("workbench.launch.prepare.detect", return_value=small):
        attempts = [create(project, name) for name in ("unbroken", "broken")]
    first = train_all(attempts, root, faults={"broken": Faults(stop_at=1)})
    unbroken, run = first["unbroken"], train_all([resumed(root, "broken")], root)["broken"]
    assert run.job.start_step == 1 and run.job.plan["tiled_mlp"] and run.job.plan["reduce_once"]
    assert curve(run) == curve(unbroken) and len(run.metrics) == 3
    assert len({(each.run.model / "model.safetensors").read_bytes() for each in (run, unbroken)}) == 1
