"""Post-training on two ranks, with ZeRO-3's parameters really partitioned."""

import pytest
import torch

from tests.projects import project_at
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import (
    assert_follows,
    case,
    column,
    create_all,
    engines,
    resumed,
    weights,
    write_post_training_project,
)
from tests.worker.post_reference import train_plainly

pytestmark = pytest.mark.slow

SHORT = {"train__steps": 2, "train__batch_size": 3, "ppo__epochs": 1, "grpo__epochs": 1}
LORA = SHORT | {"lora__rank": 2, "lora__targets": ["v_proj"], "train__lr": 1e-2}
MIXED = {"ppo__ema_decay": 0.5, "ppo__pretrain_data": "text.txt", "data__block_size": 24}
CHECKPOINTING = {"train__gradient_checkpointing": True}
FIRST = {
    f"{x}-{zero}": case(x, zero=zero, ranks=2, **SHORT)
    for zero in (2, 3)
    for x in ("sft", "reward", "dpo", "grpo")
}
FIRST |= {f"{x}-lora": case(x, zero=3, ranks=2, **LORA, **CHECKPOINTING) for x in ("sft", "reward")}
for name in ("sft-2", "sft-3"):
    FIRST[name]["train.lr"] = 1e-6  # so that its answers still end at many lengths


def rlhf(zero, dtype="fp32", ranks=2):
    return case(
        "ppo",
        dtype,
        zero,
        ranks,
        model=f"run:sft-{zero}",
        ppo__reward_model=f"run:reward-{zero}",
        **SHORT,
        **MIXED,
    )


def adapted(zero, ranks):
    start = {"model": "run:sft-lora", "ppo__reward_model": "run:reward-lora"}
    return case("ppo", "fp32", zero, ranks, **start, **LORA, **CHECKPOINTING)


# Without a limit of the project's own, the policy is gathered once for all of a step's sampling.
GATHERED = {
    "deepspeed.overrides": {
        "zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    }
}
SECOND = {
    "gathered": rlhf(3) | GATHERED,
    "rlhf-2": rlhf(2),
    "rlhf-3": rlhf(3),
    "rlhf-3-bf16": rlhf(3, "bf16") | {"train.steps": 1},
    "rlhf-3-fp16-offload": rlhf(3, "fp16") | {"train.steps": 1, "deepspeed.offload": "all"},
    "one-prompt": rlhf(3) | {"train.steps": 1, "train.batch_size": 1},
    "stop-at-1-rlhf": rlhf(3),
    "stop-at-1-lora": adapted(3, 2),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_post_training_project(tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def runs(root):
    stops = dict.fromkeys(["stop-at-1-rlhf", "stop-at-1-lora"], Faults(stop_at=1))
    found = train_all(create_all(root, FIRST), root)
    found |= train_all(create_all(root, SECOND), root, faults=stops)
    assert {found[name].status for name in stops} == {"stopped"}
    alone = [resumed(root, name, {"launch.nproc": 1}) for name in stops]
    return found | train_all(alone + create_all(root, {"lora-alone": adapted(2, 1)}), root)


@pytest.mark.parametrize(
    "name", [f"{x}-{zero}" for x in ("reward", "dpo", "grpo", "rlhf") for zero in (2, 3)] + ["one-prompt"]
)
def test_two_ranks_equal_plain_pytorch(runs, root, name):
    assert_follows(runs[name], train_plainly(project_at(root, (FIRST | SECOND)[name])))


def test_gathering_the_policy_to_sample_changes_no_bit(runs):
    assert [runs[name].job.plan["gather_to_sample"] for name in ("gathered", "rlhf-3")] == [True, False]
    torch.testing.assert_close(weights(runs["gathered"]), weights(runs["rlhf-3"]), rtol=0, atol=0)
    assert runs["gathered"].last("eval_loss") == runs["rlhf-3"].last("eval_loss")


@pytest.mark.parametrize(
    ("name", "dtype"), [("rlhf-3", "fp32"), ("rlhf-3-bf16", "bf16"), ("rlhf-3-fp16-offload", "fp16")]
)
def test_all_four_models_are_partitioned_and_in_the_runs_dtype(runs, name, dtype):
    assert [(x["stage"], x["gathered"], x["precision"]) for x in engines(runs[name])] == [(3, 0, dtype)] * 3
    first = runs[name].metrics[0]
    assert (first["kl"], first["ratio"], first["skipped"]) == (0, 1, False)


@pytest.mark.parametrize("objective", ["reward", "dpo", "grpo", "rlhf"])
def test_three_held_out_rows_count_once_each(runs, objective):
    name = "eval_accuracy" if objective in ("reward", "dpo") else "eval_length"
    thirds = [3 * runs[f"{objective}-{zero}"].last(name) for zero in (2, 3)]
    assert thirds == pytest.approx([round(thirds[0])] * 2)


@pytest.mark.parametrize(
    ("name", "unbroken"), [("stop-at-1-rlhf", "rlhf-3"), ("stop-at-1-lora", "lora-alone")]
)
def test_a_resume_on_one_rank_keeps_the_average_and_the_frozen_weights(runs, name, unbroken):
    assert (runs[name].job.start_step, runs[name].status) == (1, "finished")
    for metric in ("loss", "kl", "reward", "grad_norm"):
        assert column(runs[name], metric) == pytest.approx(column(runs[unbroken], metric), rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights(runs[name]), weights(runs[unbroken]), rtol=0, atol=1e-4)
