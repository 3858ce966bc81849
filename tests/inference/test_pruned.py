"""What the commands make of a run after `wb runs prune`, on checkpoints that DeepSpeed wrote."""

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file

from tests.inference.conftest import COMMON, ON_PAIRS, RUNS, write_inputs
from tests.projects import create, project_at
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from workbench.runs.layout import Run
from workbench.tensors.masters_file import MASTERS_FILE

pytestmark = pytest.mark.slow

SHARDED = {"launch.nproc": 2, "deepspeed.zero_stage": 3, "deepspeed.overrides": REALLY_PARTITIONED}
STOPPED = {
    "zero3": SHARDED | {"dtype": "bf16"},
    "zero3-lora": SHARDED | {"lora.rank": 2},
    "zero2": {"launch.nproc": 2, "dtype": "bf16"},
    "zero0": {"launch.nproc": 2, "dtype": "bf16", "deepspeed.zero_stage": 0},
    "reward": ON_PAIRS | {"launch.nproc": 2, "objective": "reward"},
    "ppo": RUNS["ppo"] | {"launch.nproc": 2},
}
# Its learning rate is so high that an early step is the best.
OVERSHOT = SHARDED | {"train.steps": 4, "train.lr": 0.3, "train.save_every": 1, "train.eval_every": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pruned")
    write_inputs(root)
    cases = STOPPED | {"overshot": OVERSHOT}
    attempts = [create(project_at(root, COMMON | own), name) for name, own in cases.items()]
    readers = train_all(attempts, root, faults=dict.fromkeys(STOPPED, Faults(stop_at=1)))
    assert [reader.status for reader in readers.values()] == ["stopped"] * len(STOPPED) + ["finished"]
    return root


def exported(run, root, out, *arguments):
    run(root, "export", *arguments, out, "--dtype", "fp32")
    return {path.name: path.read_bytes() for path in (root / out).iterdir()}


@pytest.mark.parametrize("name", STOPPED)
def test_an_unfinished_run_gives_the_same_model_afterwards_and_says_why_it_cannot_go_on(run, root, name):
    folder = Run(root / "runs" / name)
    data = ["--data", "pairs.jsonl" if name == "reward" else "data/train.jsonl", "--json"]
    before = exported(run, root, f"{name}-before", name)
    measures = run(root, "eval", name, *data)
    if name in ("zero2", "zero3"):
        merged = get_fp32_state_dict_from_zero_checkpoint(str(folder.checkpoint_folder))

    assert run(root, "runs", "prune", name, "--yes", "--json")["freed_bytes"] > 0
    assert not folder.checkpoints()
    assert exported(run, root, f"{name}-after", name) == before
    assert run(root, "eval", name, *data) == measures | {"model": f"runs/{name}/weights/step-1"}
    assert run(root, "inspect", name, "--step", 1, "--json")["tensors"]
    if name in ("zero2", "zero3"):
        kept = load_file(folder.weights(1) / MASTERS_FILE)
        assert len(kept) == len(merged) - 1  # the tied head
        assert all(torch.equal(weight, merged[key]) for key, weight in kept.items())

    assert "optimizer" in run(root, "inspect", name, "--state", "exp_avg", expect=2)[1]
    for fork in ([], ["--name", "fork"]):
        _, err = run(root, "train", "--resume", name, *fork, "--detach", expect=2)
        assert "it was pruned" in err and f"wb export {name} OUT" in err


def test_a_finished_run_keeps_its_final_model_and_its_best_step(run, root):
    best = run(root, "runs", "show", "overshot", "--json")["best"]["step"]
    assert best < 4
    choices = [[], ["--step", "best"], ["--step", 4]]
    before = [exported(run, root, f"before-{n}", "overshot", *step) for n, step in enumerate(choices)]
    result = run(root, "runs", "prune", "overshot", "--yes", "--json")
    assert result["runs"] == [{"name": "overshot", "kept": ["model", f"weights/step-{best}"]}]
    for n, step in enumerate(choices):
        after = exported(run, root, f"after-{n}", "overshot", *step)
        assert after["model.safetensors"] == before[n]["model.safetensors"]
    assert before[0]["model.safetensors"] != before[1]["model.safetensors"]

    assert f"It has steps {best}, 4" in run(root, "eval", "overshot", "--step", 99, expect=2)[1]
    assert "--model run:overshot" in run(root, "train", "--resume", "overshot")[1]
    _, err = run(root, "train", "--resume", "overshot", "--name", "fork", "--steps", 9, expect=2)
    assert "it was pruned" in err and "--model run:overshot" in err
