"""Reward models, DPO, PPO and GRPO on a GPU: against float64 on the CPU, in 16 bits, and resumed."""

import pytest

from tests.gpu.support import ON_GPU, in_groups
from tests.projects import project_at
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import assert_follows, case, column, create_all, resumed, write_post_training_project
from tests.worker.post_reference import train_plainly
from workbench.runs.self_check import RunCheck

pytestmark = ON_GPU

OBJECTIVES = ("reward", "dpo", "ppo", "grpo")
ONE_UPDATE = {"ppo__epochs": 1, "grpo__epochs": 1}


def in_16_bits(objective):
    return {
        f"{objective}-{dtype}-{name}": case(objective, dtype, zero, **more, **ONE_UPDATE)
        for dtype in ("bf16", "fp16")
        for name, zero, more in (
            ("whole", 2, {}),
            ("lora", 3, {"lora__rank": 2}),
            ("4bit", 2, {"lora__rank": 2, "lora__base_4bit": True}),
        )
    }


@pytest.fixture(scope="module")
def group(request, tmp_path_factory):
    objective = request.param
    root = write_post_training_project(tmp_path_factory.mktemp(objective))
    cases = in_16_bits(objective) | {objective: case(objective), "stopped": case(objective)}
    runs = train_all(create_all(root, cases), root, faults={"stopped": Faults(stop_at=2)}, keep_going=True)
    return root, runs | train_all([resumed(root, "stopped")], root)


@in_groups({objective: [objective] for objective in OBJECTIVES})
def test_fp32_follows_float64_on_the_cpu_with_or_without_a_resume(group, name):
    root, runs = group
    plain = train_plainly(project_at(root, case(name)))
    assert_follows(runs[name], plain)
    assert_follows(runs["stopped"], plain)


@in_groups({objective: in_16_bits(objective) for objective in OBJECTIVES})
def test_16_bits_start_where_they_must_and_finish(group, name):
    run = group[1][name]
    assert (run.status, run.step, run.skipped) == ("finished", 3, 0), run.outcome
    assert RunCheck.read(run.run).warnings == []
    first = run.metrics[0]
    assert (first.get("kl", 0), first.get("ratio", 1), first.get("margin", 0)) == (0, 1, 0)
    assert all(norm > 0 for norm in column(run, "grad_norm"))
