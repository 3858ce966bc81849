"""Real DeepSpeed against plain PyTorch in float64."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from tests.projects import create, project_at, ragged_rows, save_gpt2, write_project
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.reference import mean_loss, train_plainly
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model

BASE = {
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.weight_decay": 0.1,
    "data.eval_fraction": 0.125,  # three rows, which two ranks cannot share evenly
    "deepspeed.overrides": REALLY_PARTITIONED | {"fp16": {"initial_scale_power": 10}},
}
OFFLOADS = [(1, "optimizer"), (2, "optimizer"), (3, "all")]


def case(dtype="fp32", zero=2, ranks=1, micro="auto", offload="none", **more):
    return {
        "dtype": dtype,
        "deepspeed.zero_stage": zero,
        "launch.nproc": ranks,
        "train.micro_batch_size": micro,
        "deepspeed.offload": offload,
    } | {f"train.{key}": value for key, value in more.items()}


EXACT = {
    f"fp32-zero{zero}-{ranks}x{micro}": case("fp32", zero, ranks, micro)
    for zero in range(4)
    for ranks, micro in [(1, 4), (1, 1), (1, 3), (2, 1), (2, "auto")]
} | {f"fp32-zero{zero}-offload": case("fp32", zero, 2, offload=offload) for zero, offload in OFFLOADS}
HALF = {
    f"{dtype}-zero{zero}-{offload}": case(dtype, zero, 2, 1, offload, steps=3)
    for dtype in ("bf16", "fp16")
    for zero, offload in [*((zero, "none") for zero in range(4)), *OFFLOADS]
}
UNEVEN = {
    f"uneven-zero{zero}-{size}": case("fp32", zero, 2, 1, batch_size=size, steps=3)
    for zero in (0, 2, 3)
    for size in (1, 3)
}
GPT2 = {f"gpt2-zero{zero}": case("fp32", zero, 2, steps=3) | {"model": "gpt2-small"} for zero in (2, 3)}
GPT2["gpt2-no-gather"] = GPT2["gpt2-zero3"] | {
    "deepspeed.overrides.zero_optimization.stage3_gather_16bit_weights_on_model_save": False
}
MIXED = case(ranks=2, steps=2) | {"data.train": ["data/train.jsonl", "second.jsonl"]}
UNTRAINED = {
    f"untrained-zero{zero}": case("bf16", zero, 2, steps=1, lr=0) | {"model": "wide"} for zero in (1, 2, 3)
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("training"))
    save_gpt2(root, "gpt2-small", n_embd=33, n_layer=2)  # odd sizes, so that shards are padded
    save_gpt2(root, "wide", n_embd=768, n_layer=1, n_inner=8)
    return root


@pytest.fixture(scope="module")
def runs(root):
    (root / "second.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ragged_rows(7)))
    cases = EXACT | HALF | UNEVEN | GPT2 | UNTRAINED | {"mixed": MIXED}
    found = {}
    for ranks in (1, 2):
        chosen = {name: changes for name, changes in cases.items() if changes["launch.nproc"] == ranks}
        found |= train_all([create(project_at(root, BASE | c), name) for name, c in chosen.items()], root)
    return found


@pytest.fixture(scope="module")
def reference(root):
    return train_plainly(project_at(root, BASE))


def column(run, name):
    return [entry[name] for entry in run.metrics]


@pytest.mark.parametrize("name", EXACT)
def test_ten_steps_equal_plain_pytorch_however_the_work_is_split(runs, reference, name):
    model, losses, norms = reference
    assert column(runs[name], "loss") == pytest.approx(losses, rel=1e-5)
    assert column(runs[name], "grad_norm") == pytest.approx(norms, rel=1e-5)
    saved = load_file(runs[name].run.model / "model.safetensors")
    for key, expected in model.state_dict().items():
        assert (saved[key] - expected).norm() < 1e-4 * expected.norm(), key


def test_first_loss_is_that_of_guessing(runs):
    assert runs["fp32-zero2-1x1"].metrics[0]["loss"] == pytest.approx(math.log(261), rel=0.03)


@pytest.mark.parametrize("name", HALF)
def test_half_precision_follows_float64_within_its_rounding(runs, reference, name):
    _, losses, norms = reference
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name[:4]]
    assert column(runs[name], "loss") == pytest.approx(losses[:3], rel=torch.finfo(dtype).eps / 4)
    assert column(runs[name], "grad_norm") == pytest.approx(norms[:3], rel=2 * torch.finfo(dtype).eps)
    assert {tensor.dtype for tensor in load_file(runs[name].run.model / "model.safetensors").values()} == {
        dtype
    }
    assert ("loss_scale" in runs[name].metrics[0]) == (dtype == torch.float16)


@pytest.mark.parametrize("name", UNEVEN | GPT2)
def test_uneven_batches_and_tied_weights(runs, root, name):
    model, losses, norms = train_plainly(project_at(root, BASE | (UNEVEN | GPT2)[name]))
    assert column(runs[name], "loss") == pytest.approx(losses, rel=1e-5)
    assert column(runs[name], "grad_norm") == pytest.approx(norms, rel=1e-5)
    saved, loading = AutoModelForCausalLM.from_pretrained(runs[name].run.model, output_loading_info=True)
    assert not any(loading.values())
    ids = torch.arange(20)[None]
    torch.testing.assert_close(saved(ids).logits, model(ids).logits.float(), atol=1e-3, rtol=0)


def test_the_result_keeps_the_models_own_dropout_and_tokenizer(runs):
    folder = runs["gpt2-zero3"].run.model
    assert GPT2Config.from_pretrained(folder).resid_pdrop == 0.1
    assert "<|assistant|>" in AutoTokenizer.from_pretrained(folder).chat_template


@pytest.mark.parametrize("name", EXACT)
def test_evaluation_and_token_counts_take_each_row_once(runs, reference, root, name):
    project = project_at(root, BASE)
    dataset = prepare(project, locate_model(project))
    (held_out,) = dataset.eval.values()
    assert len(held_out) == 3
    assert runs[name].last("eval_loss") == pytest.approx(mean_loss(reference[0], list(held_out)), rel=1e-5)
    expected = [sum(len(dataset.train[i].input_ids) for i in dataset.batch(step)) for step in range(1, 11)]
    assert column(runs[name], "tokens") == expected


@pytest.mark.parametrize("name", EXACT | HALF | GPT2 | UNTRAINED)
def test_live_statistics_equal_float64_of_the_saved_weights(runs, name):
    step, rows = runs[name].parameters()
    saved = load_file(runs[name].run.model / "model.safetensors")
    assert step == runs[name].step
    assert {row["name"] for row in rows} == set(saved)
    for row in rows:
        values = saved[row["name"]].double().numpy()
        expected = [values.mean(), values.std(), values.min(), values.max()]
        actual = [row[key] for key in ("mean", "std", "min", "max")]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12 * abs(values).max())
        assert (row["shape"], row["nonfinite"]) == (list(values.shape), 0)
        assert f"torch.{row['dtype']}" == str(saved[row["name"]].dtype)


@pytest.mark.parametrize("name", UNTRAINED)
def test_768_bf16_ones_have_mean_one_and_no_spread(runs, name):
    rows = {row["name"]: row for row in runs[name].parameters()[1]}
    ones = rows["transformer.ln_f.weight"]
    assert (ones["shape"], ones["dtype"], ones["mean"], ones["std"]) == ([768], "bfloat16", 1.0, 0.0)
    assert rows["transformer.h.0.attn.c_proj.weight"]["shape"] == [768, 768]


@pytest.mark.parametrize("name", ["fp32-zero2-2x1", "fp32-zero3-2x1"])
def test_deepspeeds_own_tool_reads_the_checkpoint(runs, name):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    weights = get_fp32_state_dict_from_zero_checkpoint(runs[name].run.path / "checkpoints")
    torch.testing.assert_close(
        dict(weights), load_file(runs[name].run.model / "model.safetensors"), rtol=0, atol=0
    )


def test_each_source_has_its_own_evaluation_loss(runs, root):
    project = project_at(root, BASE | MIXED)
    model, held_out = train_plainly(project)[0], prepare(project, locate_model(project)).eval
    expected = {source: mean_loss(model, list(rows)) for source, rows in held_out.items()}
    assert len(expected) == 2
    assert runs["mixed"].last("eval_loss_by_source") == pytest.approx(expected, rel=1e-5)
    everything = [row for rows in held_out.values() for row in rows]
    assert runs["mixed"].last("eval_loss") == pytest.approx(mean_loss(model, everything), rel=1e-5)
