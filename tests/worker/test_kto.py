"""KTO on real DeepSpeed, against plain PyTorch and TRL."""

import json

import pytest
import torch

from tests.projects import project_at
from tests.worker.faults import Faults
from tests.worker.kto_reference import Kto, TrlKto
from tests.worker.many import train_all
from tests.worker.post import (
    assert_follows,
    case,
    column,
    create_all,
    resumed,
    weights,
    write_post_training_project,
)


def kto(*arguments, **more):
    own = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.6}
    # At this block size, some completions are cut when they follow another prompt.
    data = {"data.train": "feedback.jsonl", "data.block_size": 28}
    return case("sft", *arguments, **more) | data | {"objective": "kto", "kto": own}


ONE_RANK = {"plain": kto(train__micro_batch_size=3, eval__metrics=["exact"], eval__max_new_tokens=2)}
TWO_RANKS = {
    "sharded": kto(zero=3, ranks=2, train__micro_batch_size=3),
    "bf16-lora": kto("bf16", zero=3, ranks=2, lora__rank=2),
    "fp16": kto("fp16", ranks=2),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("kto"))
    pairs = [json.loads(line) for line in (root / "pairs.jsonl").read_text().splitlines()]
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 4 > 0}
        for number, pair in enumerate(pairs)
    ]
    (root / "feedback.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root


@pytest.fixture(scope="module")
def plain(root):
    return Kto(project_at(root, ONE_RANK["plain"])).train()


@pytest.fixture(scope="module")
def run(root):
    return train_all(create_all(root, ONE_RANK), root)["plain"]


@pytest.fixture(scope="module")
def runs(root):
    attempts = create_all(root, TWO_RANKS | {"stopped": TWO_RANKS["bf16-lora"]})
    found = train_all(attempts, root, faults={"stopped": Faults(stop_at=2)})
    return found | train_all([resumed(root, "stopped")], root)


def test_every_metric_and_weight_equals_plain_pytorch(run, plain):
    assert_follows(run, plain)
    assert max(column(run, "kl")) > 0.1  # or the clamp would hide a wrong estimate
    assert run.metrics[-1]["eval_exact"] == 0


@pytest.mark.slow
def test_losses_and_gradients_equal_trls(run, root):
    assert_follows(run, TrlKto(project_at(root, ONE_RANK["plain"])).train())


@pytest.mark.slow
def test_two_ranks_under_zero_3_equal_plain_pytorch(runs, plain):
    assert_follows(runs["sharded"], plain)


@pytest.mark.slow
def test_16_bits_start_from_the_reference_and_stay_near_float64(runs, plain):
    expected = [entry["loss"] for entry in plain.seen]
    assert column(runs["fp16"], "loss") == pytest.approx(expected, rel=0.02)
    first, *_, last = runs["bf16-lora"].metrics
    assert (first["loss"], first["kl"], first["good_reward"]) == (pytest.approx(expected[0]), 0, 0)
    assert last["good_reward"] != 0


@pytest.mark.slow
def test_a_resume_is_exact(runs):
    whole, stopped = runs["bf16-lora"], runs["stopped"]
    assert stopped.attempt.number == 2
    for name in ("loss", "grad_norm", "kl"):
        assert column(stopped, name) == column(whole, name)
    torch.testing.assert_close(weights(stopped), weights(whole), rtol=0, atol=0)
