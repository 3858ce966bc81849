"""KTO and distillation on real DeepSpeed, against plain PyTorch and TRL."""

import json

import pytest
import torch

from tests import cli
from tests.projects import project_at, save_gpt2
from tests.worker.distill_reference import Distill, TrlDistill
from tests.worker.faults import Faults
from tests.worker.kto_reference import Kto, TrlKto, parts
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

# At this block size, some completions are cut when KTO puts them after another prompt.
SHARED = {"data.train": "feedback.jsonl", "data.block_size": 28, "train.micro_batch_size": 3}
OBJECTIVES = {
    "kto": {"objective": "kto", "kto": {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.6}},
    "distill": {"objective": "distill", "distill": {"teacher": "teacher"}},
    "on-policy": {
        "objective": "distill",
        "distill": {"teacher": "teacher", "on_policy": True, "max_new_tokens": 4, "temperature": 0.7},
    },
}


def of(name, *arguments, **more):
    return case("sft", *arguments, **more) | SHARED | OBJECTIVES[name]


ONE_RANK = {name: of(name) for name in OBJECTIVES}
ONE_RANK["kto"] |= {"eval.metrics": ["exact"], "eval.max_new_tokens": 2}
SHARDED = {f"{name}-sharded": of(name, zero=3, ranks=2) for name in OBJECTIVES}
ADAPTED = {f"{name}-lora": of(name, "bf16", zero=3, lora__rank=2) for name in ("kto", "on-policy")}
FP16 = {f"{name}-fp16": of(name, "fp16") for name in ("kto", "distill")}
IN_CHUNKS = Faults(chunk_logits=4000)  # five tokens at a time


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("project"))
    pairs = [json.loads(line) for line in (root / "pairs.jsonl").read_text().splitlines()]
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 4 > 0}
        for number, pair in enumerate(pairs)
    ]
    (root / "feedback.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # Of another family and width than the student, and with its head tied to its embeddings.
    save_gpt2(root, "teacher", n_embd=12, n_layer=1, initializer_range=0.3)
    return root


@pytest.fixture(scope="module")
def plain(root):
    loops = {name: Kto if name == "kto" else Distill for name in OBJECTIVES}
    return {name: loop(project_at(root, ONE_RANK[name])).train() for name, loop in loops.items()}


@pytest.fixture(scope="module")
def runs(root):
    return train_all(create_all(root, ONE_RANK), root, faults={"distill": IN_CHUNKS})


@pytest.fixture(scope="module")
def halved(root):
    stopped = {f"{name}-stopped": changes for name, changes in ADAPTED.items()}
    stops = dict.fromkeys(stopped, Faults(stop_at=2))
    found = train_all(create_all(root, ADAPTED | FP16 | stopped), root, faults=stops)
    return found | train_all([resumed(root, name) for name in stopped], root)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_metric_and_weight_equals_plain_pytorch(runs, plain, name):
    assert_follows(runs[name], plain[name])


def test_ktos_case_has_a_kl_that_the_clamp_does_not_hide(runs):
    assert max(column(runs["kto"], "kl")) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_losses_and_gradients_equal_trls(runs, root, name):
    assert_follows(
        runs[name], (TrlKto if name == "kto" else TrlDistill)(project_at(root, ONE_RANK[name])).train()
    )


@pytest.mark.slow
def test_two_ranks_under_zero_3_equal_plain_pytorch(root, plain):
    runs = train_all(create_all(root, SHARDED), root, faults={"distill-sharded": IN_CHUNKS})
    for name in OBJECTIVES:
        assert_follows(runs[f"{name}-sharded"], plain[name])
        assert [engine["stage"] for engine in engines(runs[f"{name}-sharded"])] == [3, 3]


@pytest.mark.slow
def test_16_bits_stay_near_float64(halved, plain):
    for name in ("kto", "distill"):
        expected = [entry["loss"] for entry in plain[name].seen]
        assert column(halved[f"{name}-fp16"], "loss") == pytest.approx(expected, rel=0.02)
    first, *_, last = halved["kto-lora"].metrics
    assert (first["loss"], first["kl"]) == (pytest.approx(plain["kto"].seen[0]["loss"]), 0)
    assert first["good_reward"] == 0 != last["good_reward"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTED)
def test_a_resume_is_exact(halved, name):
    whole, stopped = halved[name], halved[f"{name}-stopped"]
    assert stopped.attempt.number == 2
    for metric in ("loss", "grad_norm"):
        assert column(stopped, metric) == column(whole, metric)
    torch.testing.assert_close(weights(stopped), weights(whole), rtol=0, atol=0)


@pytest.fixture
def wb(root, monkeypatch, capsys):
    def call(*arguments):
        status, output, errors = cli.call(monkeypatch, capsys, root, *arguments, "--json")
        assert not status, errors
        return json.loads(output)

    return call


@pytest.mark.slow
def test_eval_gives_the_held_out_kl_that_training_gave(runs, wb):
    assert wb("eval", "run:distill")["teacher_kl"] == pytest.approx(
        runs["distill"].metrics[-1]["eval_loss"], 1e-5
    )


@pytest.mark.slow
def test_eval_judges_a_kto_run_by_its_reward(runs, plain, wb):
    examples = plain["kto"].dataset.examples
    rewards = torch.tensor([0.3 * plain["kto"].log_ratio(*parts(each)).item() for each in examples])
    is_good = torch.tensor([each.is_good for each in examples])
    good, bad = rewards[is_good], rewards[~is_good]
    result = wb("eval", "run:kto", "--data", "feedback.jsonl")
    assert result["examples"] == len(good)
    assert [result[name] for name in ("good_reward", "bad_reward", "ranked_right")] == pytest.approx(
        [each.double().mean().item() for each in (good, bad, good[:, None] > bad)], abs=1e-3
    )
    assert wb("eval", "run:kto", "--data", "pairs.jsonl")["judged_by"] == "implicit_reward"
