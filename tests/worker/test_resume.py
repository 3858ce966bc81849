"""A resumed run is the run that one would have had."""

import contextlib
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.projects import create, project_at, ragged_rows, save_gpt2, write_project
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from workbench.commands.common.options import overrides
from workbench.commands.starting import Start
from workbench.launch.cluster import Cluster
from workbench.runs.checkpoints import Manifest
from workbench.runs.job import Job
from workbench.runs.layout import list_runs
from workbench.runs.reader import RunReader

pytestmark = pytest.mark.slow

# Ten rows to train on, two a step, three epochs; stopped in the second.
BASE = {
    "model": "gpt2-small",
    "data.eval_fraction": 1 / 6,
    "train.steps": None,
    "train.epochs": 3,
    "train.batch_size": 2,
    "train.weight_decay": 0.1,
    "train.eval_every": 7,
    "train.stats_every": 0,
    "deepspeed.overrides": {
        # Several sub-groups, as a large model has; and a loss scale that is on the move at the stop.
        "zero_optimization": REALLY_PARTITIONED["zero_optimization"] | {"sub_group_size": 9000},
        "fp16": {"initial_scale_power": 17, "loss_scale_window": 2},
    },
}


def case(dtype, zero, ranks, **more):
    return {"dtype": dtype, "deepspeed.zero_stage": zero, "launch.nproc": ranks} | more


DROPOUT = {"train.dropout": 0.2}
SAME = {
    "zero0": case("fp32", 0, 2) | DROPOUT,
    "zero2-global": case("fp32", 2, 1) | DROPOUT | {"data.global_sample_mapping": True},
    "zero3": case("fp32", 3, 2) | DROPOUT,
    "bf16-zero1": case("bf16", 1, 2) | DROPOUT,
    "bf16-offload": case("bf16", 2, 1) | DROPOUT | {"deepspeed.offload": "optimizer"},
    "fp16-zero2": case("fp16", 2, 1) | DROPOUT,
    "fp16-zero3": case("fp16", 3, 1) | DROPOUT,
}
# Which steps overflow depends on each rank's share of the batch, so here the scale only grows.
LOW_SCALE = {"deepspeed.overrides.fp16.initial_scale_power": 5}
RESIZED = {
    f"{dtype}-zero{zero}-from{ranks}": case(dtype, zero, ranks) | LOW_SCALE
    for dtype, zero, ranks in [
        *(("fp32", zero, 2) for zero in range(4)),
        *(("fp32", zero, 1) for zero in (0, 2, 3)),
        ("bf16", 1, 2),
        ("fp16", 2, 2),
        ("fp16", 3, 1),
    ]
}


def resumed(root, run, *assignments, name=None):
    with contextlib.chdir(root):
        return Start.of(overrides(list(assignments)), name, run).attempt(Cluster())


def plant_code(checkpoint, mark):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    file, manifest = checkpoint / "mp_rank_00_model_states.pt", Manifest.read(checkpoint)
    torch.save(MakesAFolder(), file)
    manifest.files[file.name] = file.stat().st_size
    manifest.write(checkpoint)


def train_by_size(attempts, root, faults=None):
    found = {}
    for ranks in (1, 2):
        found |= train_all(
            [x for x in attempts if Job.read(x).plan["world_size"] == ranks], root, faults=faults
        )
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("resume") / "first", list(ragged_rows(12)))
    save_gpt2(root, "gpt2-small", n_embd=33, n_layer=1)
    first = [
        create(project_at(root, BASE | changes), prefix + name)
        for name, changes in (SAME | RESIZED).items()
        for prefix in ("", "stop-at-7-")
    ]
    keeping = {"train.save_every": 1, "train.eval_every": 1, "train.keep_checkpoints": 2, "train.lr": 0.05}
    first.append(create(project_at(root, BASE | keeping | {"train.schedule": "constant"}), "keeping"))
    first.append(
        create(project_at(root, BASE | SAME["zero2-global"] | {"train.save_every": 3}), "stop-at-7-damaged")
    )
    first.append(create(project_at(root, BASE), "stop-at-1-trapped"))
    stops = {f"stop-at-7-{name}": Faults(stop_at=7) for name in [*SAME, *RESIZED, "damaged"]}
    stops["stop-at-1-trapped"] = Faults(stop_at=1)
    trained = train_by_size(first, root, stops)
    assert {trained[name].status for name in stops} == {"stopped"}

    moved = root.rename(root.with_name("moved [here] #1"))
    shutil.rmtree(moved / ".wb")
    shard = next((moved / "runs/stop-at-7-damaged/checkpoints/step-7").glob("*optim_states.pt"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    plant_code(moved / "runs/stop-at-1-trapped/checkpoints/step-1", moved / "sprung")
    second = [resumed(moved, "stop-at-7-fp32-zero2-from1", "train.lr=1e-4", "train.steps=9", name="fork")]
    second.append(resumed(moved, "stop-at-7-fp32-zero2-from1", "train.micro_batch_size=1", name="micro"))
    second += [resumed(moved, f"stop-at-7-{name}") for name in [*SAME, "damaged"]]
    second += [
        resumed(moved, f"stop-at-7-{name}", f"launch.nproc={3 - c['launch.nproc']}")
        for name, c in RESIZED.items()
    ]
    train_by_size([*second, resumed(moved, "stop-at-1-trapped")], moved)
    return {run.name: RunReader(run) for run in list_runs(moved / "runs")}


def curve(run, *names):
    names = names or ("step", "loss", "lr", "grad_norm", "tokens", "skipped", "loss_scale", "eval_loss")
    return [entry.get(name) for entry in run.metrics for name in names]


def weights(run):
    return load_file(run.run.model / "model.safetensors")


@pytest.mark.parametrize(("name", "unbroken"), [*zip(SAME, SAME, strict=True), ("damaged", "zero2-global")])
def test_losses_and_weights_are_bit_for_bit_those_of_an_unbroken_run(runs, name, unbroken):
    run = runs[f"stop-at-7-{name}"]
    assert (run.attempt.number, run.job.start_step) == (2, 6 if name == "damaged" else 7)
    assert curve(run, "step") == list(range(1, 16))
    assert curve(run) == curve(runs[unbroken])
    torch.testing.assert_close(weights(run), weights(runs[unbroken]), rtol=0, atol=0)


def test_the_cases_exercise_dropout_and_a_moving_loss_scale(runs):
    assert runs["zero0"].metrics[0]["loss"] != pytest.approx(
        runs["fp32-zero0-from2"].metrics[0]["loss"], rel=1e-4
    )
    assert len(set(curve(runs["fp16-zero2"], "loss_scale")[7:])) > 1
    assert runs["fp16-zero2"].skipped


def test_an_evaluation_that_a_stop_cut_short_is_made_up_for(runs):
    run = runs["stop-at-7-zero0"]
    assert '"eval"' not in run.run.attempts()[0].records.read_text()
    assert Manifest.read(run.run.checkpoint(7)).eval_loss == run.metrics[6]["eval_loss"]


def test_falling_back_is_said_and_deletes_nothing(runs):
    run = runs["stop-at-7-damaged"]
    assert any("step-7: damaged" in note and "falling back to step 6" in note for note in run.job.notes)
    assert (run.run.checkpoint_folder / "damaged-step-7-attempt-2").is_dir()


@pytest.mark.parametrize("name", RESIZED)
def test_another_number_of_ranks_agrees_to_rounding(runs, name):
    run, unbroken = runs[f"stop-at-7-{name}"], runs[name]
    assert run.job.plan["world_size"] != unbroken.job.plan["world_size"]
    assert curve(run, "step", "tokens", "lr", "loss_scale") == curve(
        unbroken, "step", "tokens", "lr", "loss_scale"
    )
    tolerance = {"fp32": 1e-5, "bf16": 2e-3, "fp16": 3e-4}[name[:4]]
    assert curve(run, "loss") == pytest.approx(curve(unbroken, "loss"), rel=tolerance)
    assert not list(run.run.path.rglob("*.tmp"))


def test_another_micro_batch_size_agrees_to_rounding(runs):
    assert curve(runs["micro"], "loss") == pytest.approx(curve(runs["fp32-zero2-from1"], "loss"), rel=1e-5)


def test_a_fork_keeps_the_curve_and_takes_a_new_learning_rate_and_length(runs):
    fork, parent = runs["fork"], runs["fp32-zero2-from1"]
    assert curve(fork, "loss")[:8] == curve(parent, "loss")[:8]
    assert (fork.status, fork.step) == ("finished", 9)
    assert max(curve(fork, "lr")[7:]) < 1e-4
    assert fork.last("loss") != parent.metrics[8]["loss"]


def test_the_last_checkpoints_and_the_best_are_kept(runs):
    run = runs["keeping"]
    best = min(run.metrics, key=lambda entry: entry["eval_loss"])["step"]
    assert list(run.run.checkpoints()) == [best, 14, 15]


def test_resuming_runs_no_code_from_a_checkpoint(runs):
    run = runs["stop-at-1-trapped"]
    assert (run.status, "mkdir" in run.outcome.error) == ("failed", True)
    assert not (run.run.path.parent.parent / "sprung").exists()
