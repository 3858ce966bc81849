"""Against checkpoints that real DeepSpeed processes save."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.cli import wb, wb_json
from tests.tensors.support import (
    assert_describes,
    assert_holds,
    findings_of,
    mutated,
    rewrite_pickle,
    rows_of,
)
from workbench.errors import WorkbenchError
from workbench.tensors.opening import open_checkpoint
from workbench.tensors.sources import File
from workbench.tensors.survey import survey
from workbench.tensors.torch_file import load_archive

COMMON = ["1-fp32", "1-bf16-accumulate", "2-bf16-accumulate", "2-fp16", "3-fp32", "3-bf16-accumulate"]
LAYOUTS = {
    1: [*COMMON, "0-fp32", "0-bf16", "0-fp16", "1-bf16-accumulate-offload", "3-fp16-accumulate"],
    2: [*COMMON, "0-fp32", "1-fp16-accumulate", "2-fp32", "2-fp32-robin", "2-bf16-elastic", "3-fp16-offload"],
    3: COMMON,
}
CASES = [(ranks, layout) for ranks, layouts in LAYOUTS.items() for layout in layouts]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    roots = {}

    def folder(ranks, layout):
        if ranks not in roots:
            root = tmp_path_factory.mktemp(f"ranks-{ranks}")
            launch(root, ranks)
            roots[ranks] = root
        return roots[ranks] / layout

    return folder


def launch(root, ranks):
    command = [sys.executable, Path(__file__).with_name("save_zero.py"), root, json.dumps(LAYOUTS[ranks])]
    shared = {
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
    }
    with (root / "log").open("w") as log:
        workers = [
            subprocess.Popen(
                command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}, stdout=log, stderr=log
            )
            for rank in map(str, range(ranks))
        ]
        try:
            codes = [worker.wait(600) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
    assert not any(codes), (root / "log").read_text()[-4000:]


@pytest.fixture
def copy(saved, tmp_path):
    return lambda ranks, layout: shutil.copytree(saved(ranks, layout) / "step-2", tmp_path / "step-2")


@pytest.mark.parametrize(("ranks", "layout"), CASES)
def test_every_state_equals_the_live_engines(saved, ranks, layout):
    folder = saved(ranks, layout)
    # With round-robin gradients DeepSpeed's live getters cut in the wrong places; its twin's do not.
    truth = torch.load(saved(ranks, layout.removesuffix("-robin")) / "truth.pt")
    for state in ("weights", "master", "exp_avg", "exp_avg_sq"):
        assert_holds(open_checkpoint(folder, state), truth[state])
        found = survey(open_checkpoint(folder, state))
        assert not found.findings
        untied = [tensor.numel() for name, tensor in truth[state].items() if name != "head.weight"]
        assert found.total()["parameters"] == sum(untied)
    assert found.kind.startswith(f"ZeRO-{layout[0]}")


@pytest.mark.parametrize(
    ("ranks", "layout"), [case for case in CASES if case[1][0] != "0" and case[1] != "1-bf16-accumulate"]
)
def test_statistics_equal_zero_to_fp32s(saved, ranks, layout):
    rows = rows_of(saved(ranks, layout), "master")
    merged = torch.load(saved(ranks, layout) / "truth.pt")["zero_to_fp32"]
    # Under ZeRO-1 it leaves the frozen layer out.
    assert rows.keys() - merged.keys() <= {"layers.1.weight", "layers.1.bias"}
    for name, tensor in merged.items():
        assert_describes(rows[name], tensor)


def test_the_fixtures_have_the_layouts_they_are_for(saved):
    def optimizer_of(layout):
        archive = load_archive(File(next(saved(3, layout).glob("step-2/*rank_0_*optim_states.pt"))))
        return archive.content["optimizer_state_dict"]

    assert "zero_stage" not in optimizer_of("1-bf16-accumulate")
    assert len(optimizer_of("3-fp32")["fp32_flat_groups"]) > 2  # sub-groups


@pytest.mark.parametrize("layout", ["2-fp16", "3-bf16-accumulate"])
def test_any_missing_or_truncated_shard_is_named(copy, layout):
    folder = copy(3, layout)
    for path in sorted(folder.glob("*.pt")):
        content = path.read_bytes()
        path.unlink()
        for state in ("weights", "master", "exp_avg"):
            assert findings_of(folder, state) == {("error", str(path), "missing shard")}
        path.write_bytes(content[: len(content) // 2])
        with pytest.raises(WorkbenchError, match=f"{path.name}: truncated"):
            open_checkpoint(folder)
        path.write_bytes(content)


def test_a_missing_shard_fails_the_command(copy):
    folder = copy(2, "3-fp32")
    (shard := folder / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    assert shard.name in wb("inspect", folder, cwd=folder, expect=2).stderr
    assert shard.name in wb("inspect", folder, "--check", cwd=folder, expect=1).stdout


def test_shards_of_other_saves_are_noticed(saved, copy):
    folder, name = copy(2, "3-fp32"), "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    shutil.copy(saved(2, "3-fp32") / "step-1" / name.format(1), folder)
    assert ("error", str(folder), "the shards are from different steps") in findings_of(folder)
    shutil.copy(saved(3, "3-fp32") / "step-2" / name.format(1), folder)
    with pytest.raises(WorkbenchError, match="not one of 2 partitions"):
        open_checkpoint(folder)
    shutil.copy(saved(3, "3-fp32") / "step-2" / name.format(2), folder)
    with pytest.raises(WorkbenchError, match=f"{name.format(2)}: a shard of another checkpoint"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallel"),
        ("layer_01-model_00-model_states.pt", "pipeline parallel"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallel"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_other_layouts_are_refused_by_name(copy, name, layout):
    folder = copy(1, "1-fp32")
    (folder / name).touch()
    with pytest.raises(WorkbenchError, match=layout):
        open_checkpoint(folder)


def test_one_slice_of_a_tensor_parallel_model_is_refused(copy):
    folder = copy(1, "1-fp32")
    content = torch.load(path := folder / "mp_rank_00_model_states.pt")
    content["checkpoint_parallel_dimensions"]["tp_degree"] = 2
    torch.save(content, path)
    with pytest.raises(WorkbenchError, match="tensor parallel"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content.pop("dp_world_size"), "it lacks 'dp_world_size'"),
        (
            lambda content: content.update(dp_world_size=0),
            "its number of ranks is not a positive whole number",
        ),
        (lambda content: content["param_shapes"].pop(), "unexpected content"),  # Python's own ValueError
    ],
)
def test_a_malformed_model_file_is_reported_with_its_cause(copy, change, cause):
    folder = copy(1, "1-fp32")
    content = torch.load(path := folder / "mp_rank_00_model_states.pt")
    change(content)
    torch.save(content, path)
    with pytest.raises(WorkbenchError) as raised:
        open_checkpoint(folder, "master")
    assert raised.value.message == f"not laid out as DeepSpeed writes it: {cause}"


def test_zero_0_numbers_what_it_cannot_name(copy):
    folder = copy(1, "0-fp32")
    content = torch.load(path := folder / "mp_rank_00_model_states.pt")
    content["module"]["frozen_twin"] = torch.ones(13)  # now two weights could own the moment of that shape
    torch.save(content, path)
    assert list(rows_of(folder, "exp_avg")) == [
        f"group{group}.{index}" for group in (0, 1) for index in (0, 1, 2)
    ]


def test_zero_0_with_a_fused_optimizer(saved, copy):
    # FusedAdam needs a compiler, so the layout is made from the unfused one, as its source describes.
    folder = copy(1, "0-fp16")
    masters = torch.load(saved(1, "0-fp16") / "truth.pt")["master"]
    content = torch.load(path := folder / "mp_rank_00_model_states.pt")
    untrained = ("positions", "head.weight")
    flat = torch.cat([masters[name].float().flatten() for name in content["module"] if name not in untrained])
    content["optimizer"] = {"fp32_groups_flat": [flat]}
    torch.save(content, path)
    expected = {name: tensor if name == "positions" else tensor.float() for name, tensor in masters.items()}
    assert_holds(open_checkpoint(folder, "master"), expected)


def test_an_ungathered_zero_3_save_is_an_error(saved):
    findings = survey(open_checkpoint(saved(2, "3-fp32") / "ungathered.bin")).findings
    errors = [finding for finding in findings if finding.level == "error" and finding.code == "placeholder"]
    assert {error.where for error in errors} >= {"gain", "embed.weight", "layers.1.bias"}
    assert all("placeholder" in error.message for error in errors)


def test_a_run_gives_its_model_a_step_or_its_optimizer(saved, tmp_path):
    source, run = saved(2, "3-bf16-accumulate"), tmp_path / "runs" / "first"
    shutil.copytree(source / "step-1", run / "checkpoints" / "step-9")
    shutil.copytree(source / "step-2", run / "checkpoints" / "step-10")
    (run / "run.json").write_text('{"format": 1, "created": 0}')
    truth = torch.load(source / "truth.pt")
    (run / "model").mkdir()
    weights = {f"model.{name}": tensor for name, tensor in truth["weights"].items() if name != "head.weight"}
    save_file(weights, run / "model" / "model.safetensors")

    for row in wb_json("inspect", "latest", "--state", "exp_avg", cwd=tmp_path)["tensors"]:
        assert_describes(row, truth["exp_avg"][row["name"]])
    same = wb_json("inspect", "first", "--step", 10, "--diff", "run:first", cwd=tmp_path)["tensors"]
    assert [row["changed"] for row in same] == [0] * len(truth["weights"])
    earlier = wb_json("inspect", run, "--step", 9, "--diff", run / "checkpoints", cwd=tmp_path)["tensors"]
    still = {row["name"] for row in earlier if not row["changed"]}
    assert still == {"layers.1.weight", "layers.1.bias", "positions"}
    assert "steps 9, 10" in wb("inspect", "first", "--step", 3, cwd=tmp_path, expect=2).stderr


@pytest.mark.parametrize("layout", ["0-fp32", "2-fp16", "3-bf16-accumulate"])
def test_mutated_shards_are_read_or_refused(copy, layout):
    folder, chance, refused = copy(2, layout), random.Random(layout), 0
    paths = sorted(folder.glob("*.pt"))
    for _ in range(150):
        original = (path := chance.choice(paths)).read_bytes()
        rewrite_pickle(path, lambda data: mutated(data, chance))
        try:
            survey(open_checkpoint(folder, chance.choice(("weights", "master", "exp_avg"))))
        except WorkbenchError as error:
            refused += 1
            assert str(folder) in error.where
        path.write_bytes(original)
    assert 0 < refused < 150
