"""Real DeepSpeed against plain PyTorch in float64."""

import json
import math
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from tests.projects import create, project_at, ragged_rows, save_gpt2, write_project
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.oracle import expected_row, read_lines, tables
from tests.worker.reference import mean_loss, train_plainly
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model
from workbench.runs import requests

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
GPT2["gpt2-round-robin"] = GPT2["gpt2-zero2"] | {
    "deepspeed.overrides.zero_optimization.round_robin_gradients": True
}
LORA = {
    f"lora-zero{zero}-{steps}": case("fp32", zero, 2, steps=steps) | {"lora.rank": 3}
    for zero, steps in [(2, 1), (2, 2), (3, 2)]
}
WATCHED = case("fp32", 3, 2, steps=2, dropout=0.1, stats_every=0) | {"model": "gpt2-small"}
WATCHING = {
    "unwatched": WATCHED,
    "watched": WATCHED
    | {"train.stats_every": 1, "samples": {"every": 1, "max_new_tokens": 5, "prompts": ["Hi", "q" * 200]}},
    "steered": case(ranks=2, steps=4, schedule="linear") | {"samples": {"max_new_tokens": 3}},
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
    cases = EXACT | HALF | UNEVEN | GPT2 | UNTRAINED | LORA | WATCHING | {"mixed": MIXED}
    cases["failing"] = case(micro=1)
    found = {}
    for ranks in (1, 2):
        chosen = {name: changes for name, changes in cases.items() if changes["launch.nproc"] == ranks}
        attempts = {name: create(project_at(root, BASE | changes), name) for name, changes in chosen.items()}
        for request in [("set-lr", 1.0), ("set-lr", 6e-4), ("save",), ("eval",)] * ("steered" in attempts):
            requests.send(attempts["steered"], *request)
        found |= train_all(list(attempts.values()), root, faults={"failing": Faults(error_in_forward=True)})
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


def test_an_error_in_a_micro_batch_is_not_hidden_by_the_reduction_after_it(runs):
    assert runs["failing"].outcome.error == "planted in a forward pass"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_layers_give_the_same_losses(root, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    attempt = create(project_at(root, BASE | case(micro=3, compile=True)), "compiled")
    (run,) = train_all([attempt], tmp_path).values()
    _, losses, norms = reference
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert list(tmp_path.rglob("*.so"))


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


def rows_of_a_step(project, step, before, after):
    dataset = prepare(project, locate_model(project))
    mean_loss(before, [dataset.train[index] for index in dataset.batch(step)], backward=True)
    later = dict(after.named_parameters())
    return {
        name: expected_row(weight, later[name], weight.grad) for name, weight in before.named_parameters()
    }


@cache
def rows_of_plain_training(root, model, step):
    project = project_at(root, BASE | {"model": model})
    return rows_of_a_step(project, step, *(train_plainly(project, steps)[0] for steps in (step - 1, step)))


def assert_gradients_and_updates(run, expected, rel):
    table = tables(run.attempt)[run.step]
    for key in ("grad_norm", "update_ratio"):
        close = {name: row[key] and pytest.approx(row[key], rel=rel) for name, row in expected.items()}
        assert {name: row[key] for name, row in table.items()} == close, key


@pytest.mark.parametrize("name", EXACT | HALF | GPT2)
def test_each_tensors_gradient_and_update_equal_float64(runs, root, name):
    run = runs[name]
    expected = rows_of_plain_training(root, run.job.settings["model"], run.step)
    assert_gradients_and_updates(
        run, expected, {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.04}[run.job.plan["dtype"]]
    )


@pytest.mark.parametrize("zero", [2, 3])
def test_an_adapters_gradients_and_updates_equal_float64_and_its_base_has_none(runs, root, zero):
    from peft import AutoPeftModelForCausalLM

    folders = (runs[f"lora-zero2-{steps}"].run.model for steps in (1, 2))
    models = (AutoPeftModelForCausalLM.from_pretrained(path, is_trainable=True).double() for path in folders)
    expected = rows_of_a_step(project_at(root, BASE), 2, *models)
    assert {row["grad_norm"] is None for row in expected.values()} == {True, False}
    assert_gradients_and_updates(runs[f"lora-zero{zero}-2"], expected, 1e-4)


def test_statistics_and_samples_leave_training_bit_identical(runs):
    files = [(runs[name].run.model / "model.safetensors").read_bytes() for name in ("watched", "unwatched")]
    assert files[0] == files[1]
    assert not runs["unwatched"].attempt.samples.exists() and not tables(runs["unwatched"].attempt)


def test_samples_are_the_greedy_completions_of_the_model_at_that_step(runs):
    folder, lines = runs["watched"].run.model, read_lines(runs["watched"].attempt.samples)
    assert [(line["step"], line["kind"]) for line in lines] == [(1, "fixed"), (2, "fixed")]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    turns = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
    short, too_long = lines[-1]["samples"]
    answer = tokenizer.decode(ids, skip_special_tokens=True)
    assert short == {"prompt": "Hi", "answer": answer, "cut": True, "limit": "tokens"}
    assert 100 < too_long["prompt"].count("q") < 128
    held_out = read_lines(runs["steered"].attempt.samples)[-1]
    assert (held_out["step"], [sample["prompt"].count("q") for sample in held_out["samples"]]) == (
        4,
        [1, 1, 1],
    )


def test_two_ranks_serve_requests_together(runs):
    run = runs["steered"]
    assert column(run, "lr") == pytest.approx([3e-3, 6e-4, 4e-4, 2e-4])
    assert [(done["action"], done["step"]) for done in run.requests] == [
        (action, 1) for action in ("set-lr", "set-lr", "save", "eval")
    ]
    assert 1 in run.run.checkpoints() and "eval_loss" in run.metrics[0]


def test_every_phase_is_timed_within_its_step(runs):
    for entry in runs["watched"].metrics:
        assert entry["phases"].keys() == {"data", "forward", "backward", "optimizer", "statistics"}
        assert min(entry["phases"].values()) > 0
        assert sum(entry["phases"].values()) <= entry["seconds"] + 1e-5  # each is rounded to a microsecond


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
