"""What a worker sets up for a GPU, as far as a CPU shows it, and ranks on which sampling fails."""

import json
import os
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pynvml
import pytest
import torch

from tests.cli import call
from tests.projects import create, project_at, write_project
from tests.worker.faults import Faults
from tests.worker.many import train_all
from workbench.worker.determinism import deterministic_kernels

SAMPLING = {"samples.every": "auto", "train.eval_every": 1, "data.eval_fraction": 0.2}
CASES = {
    "plain": ({}, Faults()),
    "deterministic": ({"train.deterministic": True}, Faults()),
    "one fails": (SAMPLING | {"deepspeed.zero_stage": 2}, Faults(failing_samples="last")),
    "all fail": (SAMPLING | {"deepspeed.zero_stage": 3}, Faults(failing_samples="all")),
    "stopped": ({}, Faults(stop_at=1)),
}


def _sample_with_one_rank_failing(folder):
    """Return what the last rank raises under ZeRO-3, when no other rank reports a failure."""
    from workbench.worker import samples

    objective = Mock()
    objective.context.plan.zero_stage = 3
    sampler = samples.FixedSamples(objective, Mock(attempt=SimpleNamespace(path=folder)))
    sampler._is_due, sampler._max_tokens = Mock(return_value=True), Mock()
    sampler._sample = Mock(side_effect=TypeError("planted"))
    try:
        with patch.object(samples, "FAILURE_WAIT", timedelta(seconds=0.1)):
            sampler.sample_if_due(1, 1.0, is_last=False)
    except TypeError as error:
        return str(error)
    return None


def _observe(folder):
    from deepspeed.accelerator import get_accelerator
    from deepspeed.utils import groups

    from workbench.worker.process import setup

    if torch.distributed.get_rank() == 1:
        backend = groups._clone_world_group()._get_backend(torch.device("cpu"))
        seen = {
            "timeout": backend.options._timeout.total_seconds(),
            "nccl": torch.distributed.distributed_c10d._get_default_timeout("nccl").total_seconds(),
            "raised": _sample_with_one_rank_failing(folder),
        }
        # Once more as on a GPU, whose memory NVML does not tell.
        refusal = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        gpu = Mock(spec=get_accelerator(), **{"available_memory.side_effect": refusal})
        with (
            patch.object(setup, "get_accelerator", lambda: gpu),
            patch("torch.distributed.init_process_group"),
            patch("torch.cuda.mem_get_info", return_value=(7, 9)),
        ):
            setup.join_ranks()
            seen["free"] = gpu.available_memory()
        (folder / "seen.json").write_text(json.dumps(seen))
    (folder / f"workspace-{torch.distributed.get_rank()}").write_text(os.environ["CUBLAS_WORKSPACE_CONFIG"])
    torch.distributed.barrier()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("setup"))
    common = {"launch.nproc": 2, "train.steps": 2}
    names = {name: name.replace(" ", "-") for name in CASES}
    attempts = [create(project_at(root, common | CASES[name][0]), names[name]) for name in CASES]
    runs = train_all(attempts, root, _observe, {names[name]: CASES[name][1] for name in CASES})
    return root, runs, json.loads((root / "seen.json").read_text())


@pytest.mark.slow
def test_deepspeeds_own_process_group_waits_as_long_as_wbs(trained):
    assert trained[2]["timeout"] == trained[2]["nccl"] == 24 * 3600


@pytest.mark.slow
def test_deepspeed_learns_the_free_memory_where_nvml_refuses(trained):
    assert trained[2]["free"] == 7


@pytest.mark.slow
def test_a_failure_to_sample_strands_no_rank(trained):
    root, runs, seen = trained
    assert runs["one-fails"].status == runs["all-fail"].status == "finished"
    assert "no samples: TypeError: planted" in (root / "many-1.log").read_text()
    assert seen["raised"] == "planted"


@pytest.mark.slow
def test_the_setting_reaches_the_worker_and_changes_no_loss_on_a_cpu(trained):
    root, runs, _ = trained
    assert (root / "workspace-0").read_text() == ":4096:8"
    plain, deterministic = (
        [row["loss"] for row in runs[name].metrics] for name in ("plain", "deterministic")
    )
    assert deterministic == pytest.approx(plain, rel=1e-6)


@pytest.mark.slow
def test_a_login_node_does_not_read_a_checkpoints_tensors(trained, monkeypatch, capsys):
    read = Mock(return_value=True)
    monkeypatch.setattr("workbench.runs.checkpoints._matches_checksums", read)
    flags = ["--resume=stopped", "--slurm", "--print", "--set=launch.slurm={gpus: 2}"]
    code, _, err = call(monkeypatch, capsys, trained[0], "train", *flags)
    assert (code, read.call_count, "checkpoint of step 1" in " ".join(err.split())) == (0, 0, True), err
    assert "only to rounding" not in " ".join(err.split())


def test_an_operation_with_no_deterministic_kernel_raises_and_does_not_merely_warn(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")

    def put():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    with deterministic_kernels(True), pytest.raises(RuntimeError, match="deterministic"):
        put()
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    with deterministic_kernels(False):
        put()


def test_attention_never_goes_to_cudnn():
    from torch.nn.attention import varlen

    import workbench.nn.loading  # noqa: F401 (every command that runs a model imports it)

    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert not varlen._should_use_cudnn(0)
