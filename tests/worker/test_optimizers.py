"""`train.optimizer` trains as the library's own optimizer does, on any shards, and resumes bit for bit."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.cli import call
from tests.families.build import small_model
from tests.projects import create, project_at, save_gpt2, write_project
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.optimizer_reference import train_with_library
from tests.worker.optimizer_shards import check_muon_on_shards, step_both
from tests.worker.oracle import tables
from tests.worker.post import case as post_case
from tests.worker.post import create_all, write_post_training_project
from tests.worker.test_resume import case, curve, resumed, train_by_size, weights
from workbench.errors import WorkbenchError
from workbench.runs.layout import list_runs
from workbench.runs.reader import RunReader
from workbench.tensors.opening import open_checkpoint
from workbench.worker.optimizers import eight_bit
from workbench.worker.optimizers.base import layer_matrices

pytestmark = pytest.mark.slow

STEPS = 4
BASE = {
    "model": "gpt2-small",  # its embeddings are called wte and wpe
    "train": {"steps": STEPS, "batch_size": 4, "micro_batch_size": 1, "lr": 1e-3, "schedule": "constant"},
    "train.warmup": 0,
    "train.weight_decay": 0.5,
    "train.betas": [0.8, 0.95],
    "train.max_grad_norm": 0.5,
    "train.eval_every": 0,
    "deepspeed.overrides": {
        "zero_optimization": REALLY_PARTITIONED["zero_optimization"] | {"sub_group_size": 9000},
        "fp16": {"initial_scale_power": 8},
    },
}
SHARDINGS = [("fp32", 0, 2), ("fp32", 2, 1), ("fp32", 2, 2), ("bf16", 1, 2), ("fp16", 2, 1)]
CASES = {
    f"{optimizer}-{dtype}-zero{zero}-on{ranks}": case(dtype, zero, ranks) | {"train.optimizer": optimizer}
    for optimizer, more in (("muon", ("fp32", 1, 2)), ("adamw_8bit", ("fp32", 3, 2)))
    for dtype, zero, ranks in [*SHARDINGS, more]
}
IN_FP32 = [name for name in CASES if "fp32" in name]
ADAPTED = {
    f"{optimizer}-lora": case("bf16", 2, 2) | {"train.optimizer": optimizer, "lora.rank": 32}
    for optimizer in ("muon", "adamw_8bit")
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("optimizers"))
    save_gpt2(root, "gpt2-small", n_embd=66, n_layer=1)
    return root


@pytest.fixture(scope="module")
def references(root):
    @cache
    def trained(optimizer, parts):
        return train_with_library(project_at(root, BASE | {"train.optimizer": optimizer}), parts)

    return {name: trained(x["train.optimizer"], 2 if "zero3" in name else 1) for name, x in CASES.items()}


@pytest.fixture(scope="module")
def runs(root):
    cases = CASES | ADAPTED
    attempts = [
        create(project_at(root, BASE | changes), prefix + name)
        for name, changes in cases.items()
        for prefix in ("", "stopped-")
    ]
    train_by_size(attempts, root, {f"stopped-{name}": Faults(stop_at=2) for name in cases})
    train_by_size([resumed(root, f"stopped-{name}") for name in cases], root)
    return {run.name: RunReader(run) for run in list_runs(root / "runs")}


def tolerance(name):
    """Muon orthogonalizes in bf16. 8-bit moments round otherwise where a shard begins inside a block."""
    has_same_blocks = name.startswith("adamw_8bit") and name != "adamw_8bit-fp32-zero2-on2"
    return 0.005 if has_same_blocks else 0.05


@pytest.mark.parametrize("name", CASES)
def test_losses_and_norms_are_those_of_the_library_in_a_plain_loop(runs, references, name):
    run, reference = runs[name], references[name]
    rel = 1e-3 if name in IN_FP32 else 2e-2
    assert min(reference.norms) > BASE["train.max_grad_norm"]
    assert curve(run, "loss") == pytest.approx(reference.losses, rel=rel)
    assert curve(run, "grad_norm") == pytest.approx(reference.norms, rel=5 * rel)
    if name in IN_FP32:
        assert reference.distance(run) < tolerance(name)


@pytest.mark.parametrize("name", IN_FP32)
def test_the_statistics_show_the_gradient_and_the_real_change(runs, references, name):
    expected = references[name].last_statistics
    table = tables(runs[name].attempt)[STEPS]
    for key in ("grad_norm", "update_ratio"):
        actual = {tensor: row[key] for tensor, row in table.items()}
        assert actual == pytest.approx({tensor: row[key] for tensor, row in expected.items()}, rel=0.05)


@pytest.mark.parametrize("state", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("name", CASES)
def test_inspect_reads_the_moments_that_the_library_has(runs, references, name, state):
    moments = references[name].moments
    expected = {tensor: own[state] for tensor, own in moments.items() if state in own}
    checkpoint = open_checkpoint(runs[name].run.checkpoint(STEPS), state)
    assert checkpoint.tensors.keys() - {"lm_head.weight"} == expected.keys()
    is_partial = len(expected) < len(moments)
    assert [finding.code for finding in checkpoint.findings] == ["muon-moments"] * is_partial
    for tensor, moment in expected.items():
        stored = checkpoint.tensors[tensor]
        values = torch.from_numpy(stored.values(0, stored.count)).view(stored.shape)
        assert (values - moment).norm() / moment.norm() < (tolerance(name) if name in IN_FP32 else 0.1)


@pytest.mark.parametrize("name", CASES | ADAPTED)
def test_a_resume_is_bit_for_bit(runs, name):
    run, unbroken = runs[f"stopped-{name}"], runs[name]
    assert (run.status, run.job.start_step) == ("finished", 2)
    assert curve(run) == curve(unbroken)
    if name in ADAPTED:
        ends = [load_file(x.run.model / "adapter_model.safetensors") for x in (run, unbroken)]
        assert all(tensor.isfinite().all() and tensor.any() for tensor in ends[0].values())
    else:
        ends = [weights(run), weights(unbroken)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["muon", "adamw_8bit"])
def test_sharded_state_is_refused_on_other_ranks(runs, root, optimizer):
    longer = ["train.steps=6", "launch.nproc=1"]
    with pytest.raises(WorkbenchError, match="ranks was 2 and would be 1"):
        resumed(root, f"{optimizer}-fp32-zero2-on2", *longer, name="refused")
    assert not (root / "runs/refused").exists()
    fork = resumed(root, f"{optimizer}-fp32-zero0-on2", *longer, name=f"{optimizer}-unsharded")
    (run,) = train_all([fork], root).values()
    assert (run.status, run.job.start_step, run.step) == ("finished", STEPS, 6)


@pytest.mark.parametrize("optimizer", ["muon", "adamw_8bit"])
def test_the_plan_knows_the_size_of_a_checkpoint(runs, root, monkeypatch, capsys, optimizer):
    chosen = ["--set", f"train.optimizer={optimizer}", "--model", "gpt2-small"]
    _, out, _ = call(monkeypatch, capsys, root, "config", "plan", "--json", *chosen)
    folder = runs[f"{optimizer}-fp32-zero2-on1"].run.checkpoint(STEPS)
    size = sum(path.stat().st_size for path in folder.iterdir())
    # The plan leaves out the files' headers, and takes GPT-2's positions for a matrix.
    assert json.loads(out)["current"]["checkpoint_bytes"] == pytest.approx(size, rel=0.08)


@pytest.mark.parametrize("name", ["muon-fp32-zero1-on2", "adamw_8bit-fp32-zero3-on2"])
def test_pruning_keeps_the_weights(runs, root, monkeypatch, capsys, name):
    changes = BASE | CASES[name] | {"train.steps": 6}
    (run,) = train_all(
        [create(project_at(root, changes), f"pruned-{name}")],
        root,
        faults={f"pruned-{name}": Faults(stop_at=STEPS)},
    ).values()
    code, _, err = call(monkeypatch, capsys, root, "runs", "prune", run.run.name, "--yes")
    assert code == 0, err
    assert not run.run.checkpoints()
    (kept,) = run.run.path.rglob(f"*{STEPS}/*.safetensors")
    expected = weights(runs[name])
    torch.testing.assert_close({key: load_file(kept)[key] for key in expected}, expected, rtol=0, atol=0)


def test_muon_on_three_ranks_is_muon_on_whole_matrices(root, references):
    changes = BASE | case("fp32", 2, 3) | {"train.optimizer": "muon"}
    (run,) = train_all([create(project_at(root, changes), "three")], root, check_muon_on_shards).values()
    assert references["muon-fp32-zero2-on1"].distance(run) < tolerance("muon")
    assert len(list(root.glob("shards-checked-*"))) == 3


def test_no_8_bit_block_spans_two_matrices_and_pieces_change_nothing(monkeypatch):
    monkeypatch.setattr(eight_bit, "MAX_PIECE", 1024)
    shapes = [(65, 67), (70, 61), (64, 64), (99, 43)]
    torch.testing.assert_close(*step_both("adamw_8bit", eight_bit.AdamW8bit, shapes), rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral", "gpt_oss"])
def test_the_matrices_are_those_of_the_layers(family):
    model = small_model(family)
    chosen = set(layer_matrices(model))
    names = {name for name, parameter in model.named_parameters() if parameter in chosen}
    assert names == {
        name
        for name, parameter in model.named_parameters()
        if ".layers." in name and parameter.ndim > 1
        and not name.endswith(("bias", "mlp.gate.weight", "router.weight"))
    }  # fmt: skip


@pytest.mark.parametrize("optimizer", ["muon", "adamw_8bit"])
def test_a_critic_keeps_its_own_learning_rate(tmp_path, optimizer):
    root = write_post_training_project(tmp_path)
    settings = post_case("ppo", zero=2, train__steps=2, train__save_every=1, ppo__critic_lr=0)
    (run,) = train_all(create_all(root, {"ppo": settings | {"train.optimizer": optimizer}}), root).values()
    assert run.status == "finished", run.outcome
    before, after = (open_checkpoint(run.run.checkpoint(step), "master").tensors for step in (1, 2))
    moved = {
        name for name, x in before.items() if (x.values(0, x.count) != after[name].values(0, x.count)).any()
    }
    assert moved == {name for name in before if name.startswith("actor.")} != before.keys()
