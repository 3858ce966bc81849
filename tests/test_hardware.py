"""What wb makes of GPUs, drivers and memory limits that this machine does not have."""

from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

from tests.projects import project_at, write_project
from workbench import hardware
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchSpec
from workbench.launch.preflight import check_project
from workbench.launch.prepare import prepare_launch

GIB = 1 << 30


@pytest.fixture
def gpu(monkeypatch):
    """Give this machine one GPU. `memory` is what NVML says, and `by_cuda` what CUDA's driver does."""

    def install(capability=(8, 0), torch_cuda=(13, 0), driver=13000, memory=80 * GIB, by_cuda=None):
        refusal = None if memory else pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        answers = {
            "nvmlInit": Mock(),
            "nvmlDeviceGetCount": lambda: 1,
            "nvmlDeviceGetHandleByIndex": int,
            "nvmlDeviceGetName": lambda handle: "Card",
            "nvmlDeviceGetCudaComputeCapability": lambda handle: capability,
            "nvmlDeviceGetMemoryInfo": Mock(return_value=Mock(total=memory), side_effect=refusal),
            "nvmlSystemGetCudaDriverVersion_v2": lambda: driver,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)

        def writing(value):
            def call(pointer, *_):
                pointer.contents.value = value
                return 0

            return call

        library = SimpleNamespace(
            cuInit=lambda flags: 0 if by_cuda else 100,
            cuDeviceGetCount=writing(1),
            cuDeviceGet=writing(0),
            cuDeviceTotalMem_v2=writing(by_cuda),
        )
        monkeypatch.setattr(hardware, "ctypes", Mock(wraps=hardware.ctypes, CDLL=lambda name: library))
        monkeypatch.setattr(hardware, "_torch_cuda", lambda: torch_cuda)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def launch(root):
    return prepare_launch(LaunchSpec(project_at(write_project(root)), "a"), Cluster())


@pytest.mark.parametrize(
    ("machine", "cause", "fix"),
    [
        ({"capability": (7, 0)}, "no longer runs on the Card (compute capability 7.0)", "CUDA 12.6"),
        ({"driver": 12040}, "runs only up to CUDA 12.4", "Update the driver"),
        ({"capability": (12, 0), "torch_cuda": (12, 6)}, "too old for the Card", "12.8 or later"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_before_a_run_is_made(gpu, tmp_path, machine, cause, fix):
    gpu(**machine)
    with pytest.raises(WorkbenchError) as raised:
        launch(tmp_path)
    assert cause in str(raised.value) and fix in raised.value.fix
    assert any(cause in found.message for found in check_project(project_at(tmp_path), hardware.detect()))


@pytest.mark.parametrize(
    "machine",
    [
        {"capability": (7, 5)},
        {"capability": (7, 0), "torch_cuda": (12, 6), "driver": 12020},
        {"capability": (12, 0), "torch_cuda": (12, 8)},
    ],
)
def test_a_gpu_that_torch_can_use_is_not(gpu, machine):
    gpu(**machine)
    assert hardware.detect().mismatch is None


def test_cuda_tells_the_memory_where_nvml_does_not(gpu):
    gpu(memory=0, by_cuda=10 * GIB)
    assert hardware.detect().gpu_memory == 10 * GIB


def test_a_mig_slice_does_not_get_the_whole_cards_memory(gpu, monkeypatch):
    gpu(by_cuda=10 * GIB)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a")
    assert hardware.detect().gpu_memory == 10 * GIB


def test_unknown_memory_is_not_passed_over_in_silence(gpu, tmp_path):
    gpu(memory=0)
    assert any("warning" in note and "cannot check that" in note for note in launch(tmp_path).job.notes)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step\n", {"job/step/memory.max": "max", "job/memory.max": 5000}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n1:name=systemd:/\n0::/\n",
            {
                "memory/slurm/job/step/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job/memory.limit_in_bytes": 5000,
                "memory/other/memory.limit_in_bytes": 1,
            },
        ),
        # A container sees its own group as the root, under a path that is the host's.
        ("4:memory:/docker/a:b\n", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_limit_of_a_cgroup_counts_in_either_version(tmp_path, monkeypatch, membership, limits):
    files = {f"sys/fs/cgroup/{path}": f"{limit}\n" for path, limit in limits.items()}
    for path, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(hardware, "_FILE_SYSTEM", tmp_path)
    assert hardware.detect().host_memory == 5000
