"""The plan of a GRPO run whose completions share their prompt, against the micro-batches that it gives."""

import pytest

from tests.memory.test_memory import LLAMA, with_model
from tests.nn.test_prefixes import groups, row_tokens
from tests.projects import project_at
from workbench.hardware import Hardware
from workbench.memory.fit import GIB, option_for
from workbench.memory.networks import workload_of
from workbench.nn.batches import split_micro_batches

CPU = Hardware(host_memory=64 * GIB)
GPU = Hardware(("GPU",), frozenset({"fp32", "bf16"}), gpu_memory=80 * GIB)


def planned(root, machine, prompt, completion, **changes):
    sizes = {"data.block_size": prompt + completion, "grpo.max_new_tokens": completion}
    project = project_at(root, {"objective": "grpo", "train.batch_size": 4} | sizes | changes)
    return option_for(project, workload_of(project), machine)


@pytest.fixture
def root(tmp_path):
    return with_model(tmp_path, LLAMA | {"max_position_embeddings": 8192})


@pytest.mark.parametrize(
    ("machine", "prompt", "completion", "tokens", "micro_batches"),
    [
        (CPU, 530, 48, 1024, 4),
        (CPU, 2000, 100, 1999 + 8 * 101, 4),  # it grows to hold a group
        (CPU, 150, 256, 8 * 149, 8),  # but not far for a short prompt
        (GPU, 530, 48, 4 * (529 + 8 * 49), 1),  # a fifth of the tokens of 32 whole sequences
    ],
)
def test_the_estimate_counts_the_micro_batches_that_run(
    root, machine, prompt, completion, tokens, micro_batches
):
    option = planned(root, machine, prompt, completion)
    assert (option.estimate.micro_batch_tokens, option.estimate.micro_batches) == (tokens, micro_batches)
    examples = groups([prompt] * 4, [completion] * 8)
    split = split_micro_batches(examples, option.plan, 0, packed=True, shared=True)
    assert len(split) == micro_batches
    assert max(row_tokens([examples[index] for index in indices]) for indices in split) <= tokens


def test_a_group_is_parted_if_it_has_no_room(root):
    roomy = planned(root, CPU, 4000, 500)
    tight = Hardware(host_memory=int((roomy.estimate.device_bytes + GIB / 2) / 0.9) - 1000)
    parted = planned(root, tight, 4000, 500)
    assert parted.fits and 4500 < parted.plan.shared_tokens < roomy.plan.shared_tokens == 3999 + 8 * 501


@pytest.mark.parametrize(
    ("prompt", "changes"), [(20, {}), (530, {"train.packing": False}), (530, {"train.micro_batch_size": 2})]
)
def test_nothing_is_sized_for_sharing_that_will_not_happen_or_that_the_user_limits(root, prompt, changes):
    assert planned(root, CPU, prompt, 48, **changes).plan.shared_tokens == 0
