import json
import random

import pytest
import torch
from safetensors.torch import save_file

from tests.cli import wb
from tests.tensors.support import assert_holds, findings_of, mutated
from workbench.errors import WorkbenchError
from workbench.tensors.opening import open_checkpoint

WEIGHTS = {f"layers.{index}.weight": torch.full((2, 3), index + 1.0) for index in range(3)}


def sharded(folder, stem="model", suffix="safetensors"):
    files = {name: f"{stem}-{number:05}-of-00003.{suffix}" for number, name in enumerate(WEIGHTS, 1)}
    for name, file in files.items():
        (torch.save if suffix == "bin" else save_file)({name: WEIGHTS[name]}, folder / file)
    (index := folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    return index


@pytest.mark.parametrize(
    "names", [("model", "safetensors"), ("pytorch_model", "bin"), ("diffusion_pytorch_model", "safetensors")]
)
def test_shards_are_joined_and_a_missing_one_is_named(tmp_path, names):
    index = sharded(tmp_path, *names)
    assert_holds(open_checkpoint(tmp_path), WEIGHTS)
    assert_holds(open_checkpoint(index), WEIGHTS)
    (shard := next(tmp_path.glob("*00002-of*"))).unlink()
    assert findings_of(tmp_path) == {("error", str(shard), "missing shard")}
    index.unlink()
    assert ("error", str(shard), "missing shard") in findings_of(tmp_path)


def test_a_missing_shard_is_bad_input_or_fails_the_check(tmp_path):
    sharded(tmp_path)
    (shard := tmp_path / "model-00003-of-00003.safetensors").unlink()
    result = wb("inspect", ".", cwd=tmp_path, expect=2)
    assert shard.name in result.stderr and shard.name in result.stdout and "layers.1.weight" in result.stdout
    wb("inspect", ".", "--check", cwd=tmp_path, expect=1)


def test_shards_that_disagree_with_their_index(tmp_path):
    sharded(tmp_path)
    save_file({"layers.0.weight": torch.ones(2)}, tmp_path / "model-00002-of-00003.safetensors")
    assert findings_of(tmp_path) == {
        ("error", "layers.0.weight", "in more than one shard"),
        ("error", "layers.1.weight", "in the index, but not in model-00002-of-00003.safetensors"),
    }


@pytest.mark.parametrize("shard", ["../other.safetensors", "/other.safetensors", "a\0", "", "a" * 300, 7])
def test_an_index_names_only_files_in_its_folder(tmp_path, shard):
    sharded(tmp_path).write_text(json.dumps({"weight_map": {"x": shard}}))
    with pytest.raises(WorkbenchError, match=r"index\.json.*weight_map"):
        open_checkpoint(tmp_path)


def test_mutated_indexes_are_read_or_refused(tmp_path):
    original, chance, refused = (index := sharded(tmp_path)).read_bytes(), random.Random(0), 0
    for _ in range(300):
        index.write_bytes(mutated(original, chance))
        try:
            assert open_checkpoint(tmp_path).tensors.keys() <= WEIGHTS.keys()
        except WorkbenchError as error:
            refused += 1
            assert error.where == str(index)
    assert 0 < refused < 300


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin", "last.ckpt", "a.pth"])
def test_a_folder_gives_its_one_model(tmp_path, name):
    (save_file if name.endswith("safetensors") else torch.save)(WEIGHTS, tmp_path / name)
    torch.save({}, tmp_path / "training_args.bin")
    assert_holds(open_checkpoint(tmp_path), WEIGHTS)
    with pytest.raises(WorkbenchError, match="has no exp_avg"):
        open_checkpoint(tmp_path, "exp_avg")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["notes.txt"], "holds no checkpoint"),
        (["a.pt", "b.pt"], "holds 2 checkpoints: a.pt, b.pt"),
        (["__0_0.distcp"], "distributed checkpoint"),
        (["consolidated.00.pth", "consolidated.01.pth"], "tensor parallel"),
        (["zero/w/fp32.pt", "mp_rank_00_model_states.pt"], "universal"),
        (["latest"], "holds no checkpoint"),
    ],
)
def test_other_folders_are_refused(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(WorkbenchError, match=cause):
        open_checkpoint(tmp_path)
