"""Exports of checkpoints whose parameters are really split between ranks."""

import pytest
import torch

from tests.inference.conftest import COMMON, RUNS, write_inputs
from tests.inference.save_tied import save_all
from tests.inference.support import IDS, load
from tests.projects import create, project_at
from tests.worker import many

pytestmark = pytest.mark.slow

SHARDED = {"launch.nproc": 2, "deepspeed.zero_stage": 3, "deepspeed.overrides": many.REALLY_PARTITIONED}
OWN = {"sft": RUNS["sft"], "ppo": RUNS["ppo"] | {"lora.rank": 2, "data.eval_fraction": 0}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("two").resolve()
    write_inputs(root)
    attempts = [create(project_at(root, COMMON | own | SHARDED), name) for name, own in OWN.items()]
    many.train_all(attempts, root, afterwards=save_all)
    return root


@pytest.mark.parametrize("name", ["zero-2", "zero-3", "zero-3-gathering"])
def test_tied_and_frozen_weights_come_out_unsharded(run, root, tmp_path, name):
    report = run(root, "export", name, tmp_path / "out", "--model", "base", "--json")
    found, base = load(tmp_path / "out"), load(root / "base")
    torch.testing.assert_close(found(IDS).logits, torch.load(root / f"{name}-logits-0.pt"))
    assert not torch.allclose(found(IDS).logits, base(IDS).logits, atol=0.01)
    assert report["parameters"] == found.num_parameters() == sum(x.numel() for x in base.parameters())
    assert found.lm_head.weight is found.model.embed_tokens.weight


@pytest.mark.parametrize("name", OWN)
def test_a_runs_shards_hold_the_model_that_its_ranks_gathered(run, root, tmp_path, name):
    for out, source in (("shards", "checkpoints/step-2"), ("gathered", "model")):
        run(root, "export", f"runs/{name}/{source}", tmp_path / out)
    data = ["--data", "pairs.jsonl", "--json"]
    shards, gathered = (run(root, "eval", name, *step, *data) for step in (["--step", 2], []))
    assert shards["margin"] == pytest.approx(gathered["margin"], abs=1e-6)
    rows = run(root, "inspect", tmp_path / "shards", "--diff", tmp_path / "gathered", "--check", "--json")
    assert not any(row["changed"] for row in rows["tensors"])
    run(root, "inspect", name, "--step", 2, "--check")  # a frozen tied head is no placeholder
