"""Each planted fault is found in its module, and a healthy model raises no alarm."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.doctor.planted import SAFE, alarms, changed, overflowing, verdicts
from tests.projects import save_gpt2
from tests.worker.faults import leaky_packing
from workbench.doctor import attention

ONE = ("--batches", 1)


def test_a_healthy_model_raises_no_alarm(doctor):
    report = doctor(dtype="auto")
    assert (verdicts(report), alarms(report), report["batches"]) == (SAFE, [], 4)
    errors = {name: dtype["gradient_error"] for name, dtype in report["dtypes"].items()}
    assert 0 < errors["fp16"] < errors["bf16"] / 4 < 0.01  # three more bits
    assert report["recommended"] in report["machine"]["native_dtypes"]
    own = [probe for probe in report["attention"] if probe["implementation"] in ("sdpa", "eager")]
    assert [probe["result"] for probe in own] == ["ok"] * (3 * 2 * 2 * 3)


def test_a_fault_in_packing_is_reported_and_the_model_is_examined_padded(doctor):
    with leaky_packing():
        report = doctor(*ONE)
    [warning] = [finding for finding in report["findings"] if finding["level"] == "warning"]
    assert "one example has an effect on another" in warning["message"]
    assert report["dtypes"] == doctor(*ONE, train__packing="false")["dtypes"]


@pytest.mark.parametrize(
    ("factors", "module"),
    [
        ({f"model.layers.1.mlp.{part}_proj.weight": 3e3 for part in ("gate", "up")}, "model.layers.1.mlp"),
        ({"model.layers.0.self_attn.v_proj.weight": 3e5}, "model.layers.0.self_attn.v_proj"),
        ({"lm_head.weight": 3e5}, "lm_head"),
    ],
)
def test_an_activation_overflow(doctor, root, factors, module):
    report = doctor(changed(root, module, factors), *ONE, dtype="fp16", expect=1)
    assert verdicts(report) == SAFE | {"fp16": (False, module)}
    assert alarms(report) == [("error", module)]
    assert report["dtypes"]["fp16"]["modules"][module]["headroom"] < 1
    assert report["findings"][-1]["fix"] == "wb config set dtype bf16"


def test_an_unsafe_dtype_is_an_error_only_where_the_project_may_use_it(doctor, root):
    model = overflowing(root)
    assert alarms(doctor(model, *ONE, dtype="bf16")) == [("warning", "model.layers.1.mlp")]
    assert alarms(doctor(model, *ONE, dtype="auto", expect=1)) == [("error", "model.layers.1.mlp")]


def with_tiny_gradients(root, name, size):
    """Little of the gradient gets back through the MLP's last layer."""
    return changed(root, name, {"model.layers.0.mlp.down_proj.weight": size})


def test_a_gradient_underflow(doctor, root):
    report = doctor(with_tiny_gradients(root, "faint", 1e-9), *ONE, dtype="fp16", expect=1)
    assert verdicts(report) == SAFE | {"fp16": (False, "model.layers.0.mlp.down_proj")}
    shares = {name: of["underflow"] for name, of in report["dtypes"]["fp16"]["modules"].items()}
    assert (shares["model.layers.0.mlp.up_proj"], shares["model.layers.1.mlp.up_proj"]) == (1, 0)
    assert "underflow" in report["findings"][-1]["message"]


@pytest.mark.slow
def test_underflow_is_judged_at_the_scale_that_the_run_reaches(doctor, root):
    model, fixed = with_tiny_gradients(root, "fainter", 1e-4), "{fp16: {loss_scale: 1}}"
    stuck = doctor(model, *ONE, dtype="fp16", deepspeed__overrides=fixed, expect=1)
    assert stuck["dtypes"]["fp16"]["loss_scale"] == 1
    assert alarms(stuck) == [("error", "model.layers.0.mlp.down_proj")]
    low = "{fp16: {initial_scale_power: 0}}"
    climbing = doctor(model, *ONE, dtype="fp16", deepspeed__overrides=low, train__steps=5000)
    assert (verdicts(climbing), alarms(climbing)) == (SAFE, [("warning", "model.layers.0.mlp.down_proj")])
    assert "initial_scale_power" in climbing["findings"][-1]["fix"]
    assert alarms(doctor(model, *ONE, dtype="fp16")) == []


def test_gradients_that_overflow_at_a_fixed_scale(doctor):
    report = doctor(*ONE, dtype="fp16", deepspeed__overrides=f"{{fp16: {{loss_scale: {2**30}}}}}", expect=1)
    assert verdicts(report) == SAFE | {"fp16": (False, "lm_head")}
    assert "loss_scale to 0" in report["findings"][-1]["fix"]


def test_a_problem_in_fp32_is_reported_once(doctor, root):
    module = "model.layers.1.self_attn.o_proj"
    report = doctor(changed(root, "nan", {f"{module}.weight": float("nan")}), *ONE, dtype="bf16", expect=1)
    assert verdicts(report) == dict.fromkeys(SAFE, (False, module))
    assert (alarms(report), report["recommended"]) == ([("error", module)], None)


def plant_fill(monkeypatch, fill):
    real = modeling_llama.eager_attention_forward

    def attend(module, query, key, value, mask, **options):
        return real(module, query, key, value, fill(mask) if module.layer_idx == 1 else mask, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)


def test_a_mask_fill_that_fp16_cannot_hold(doctor, monkeypatch):
    plant_fill(monkeypatch, lambda mask: mask.masked_fill(mask < 0, -1e9))
    report = doctor(*ONE, dtype="fp16", train__attention="eager", expect=1)
    assert verdicts(report) == SAFE | {"fp16": (False, "model.layers.1.self_attn")}
    assert report["findings"][-1]["fix"] == "wb config set train.attention sdpa"


def test_a_mask_fill_that_becomes_infinite_shows_where_a_position_sees_only_padding(doctor, monkeypatch):
    plant_fill(monkeypatch, lambda mask: torch.where(mask < 0, -1e9, 0).to(mask.dtype))
    report = doctor(*ONE, dtype="fp16", train__attention="eager")
    assert alarms(report) == [("warning", "model.layers.1.self_attn")]
    failed = [
        p for p in report["attention"] if p["implementation"] in ("eager", "sdpa") and p["result"] != "ok"
    ]
    assert {(p["implementation"], p["dtype"], p["padding"], p["result"]) for p in failed} == {
        ("eager", "fp16", side, "fill overflows") for side in ("left", "all")
    }
    assert alarms(doctor(*ONE, dtype="fp16")) == []  # sdpa is in use


@pytest.mark.slow
def test_scores_that_overflow_the_fill_make_fp16_unsafe_for_a_run_that_samples(doctor, root):
    def opposed(bias):
        bias[:12], bias[12:24] = 5, -5  # of queries and keys: scores are near -50
        return bias

    save_gpt2(root, "gpt2", n_embd=12, n_layer=2)
    model = changed(root, "opposed", {"transformer.h.1.attn.c_attn.bias": opposed}, root / "gpt2")
    settings = {"objective": "grpo", "grpo__rewards": "exact", "grpo__max_new_tokens": 4}
    report = doctor(model, *ONE, dtype="fp16", train__attention="eager", **settings, expect=1)
    assert verdicts(report) == SAFE | {"fp16": (False, "transformer.h.1.attn")}


def test_torchs_own_attention_is_probed(doctor):
    found = {
        (probe["mask"], probe["dtype"], probe["padding"]): probe["result"]
        for probe in doctor(*ONE)["attention"]
        if probe["implementation"] == "torch.nn.MultiheadAttention"
    }
    assert len(found) == 4 * 3 * 3
    assert (found["boolean", "fp32", "right"], found["boolean", "fp32", "all"]) == ("ok", "nan")
    assert [found["additive -1e9", dtype, "left"] for dtype in SAFE] == ["ok", "ok", "fill overflows"]
    assert [found["additive fp32", dtype, "right"] for dtype in SAFE] == ["ok", "rejected", "rejected"]


def test_flash_attention_is_given_no_additive_mask(monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model, ranks = modeling_llama.LlamaForCausalLM(modeling_llama.LlamaConfig(vocab_size=8, **sizes)), []

    def flash(module, query, key, value, mask, **_):
        ranks.append(mask.dim())
        return value.transpose(1, 2), None

    monkeypatch.setitem(modeling_llama.ALL_ATTENTION_FUNCTIONS, "flash_attention_2", flash)
    monkeypatch.setattr(attention, "_try_to_switch", lambda *_: None)
    model.config._attn_implementation = "flash_attention_2"
    assert [probe.result for probe in attention.probe_model(model, "fp32", [1, 2])] == ["ok"] * 3
    assert ranks == [2]
