"""What the tests on a GPU share. With WB_CPU_FOR_GPU=1 a CPU stands in, to try the tests themselves."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (HAS_GPU or os.environ.get("WB_CPU_FOR_GPU")), reason="no CUDA device"),
]
no_stand_in = pytest.mark.skipif(not HAS_GPU, reason="a CPU cannot stand in")


def in_groups(groups):
    """Parametrize a test by the fixture `group`, and by the `name` of each case in that group.

    A group's runs share a worker, and pytest-xdist runs the groups side by side.
    """
    cases = [
        pytest.param(group, name, id=name, marks=pytest.mark.xdist_group(group))
        for group, names in groups.items()
        for name in names
    ]
    return pytest.mark.parametrize(("group", "name"), cases, indirect=["group"], scope="module")
