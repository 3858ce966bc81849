"""The doctor's figures against whole tensors from plain PyTorch, and what it holds while it works."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.projects import project_at
from workbench.data.prepare import prepare
from workbench.doctor import trial
from workbench.doctor.trial import (
    LossScaleRange,
    Trial,
    TrialBatch,
    TrialFailure,
    run_trial,
    settle_loss_scale,
)
from workbench.models.locate import locate_model
from workbench.nn import adapted


def plain_gradients(folder, example, dtype, scale=1.0):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    ids, labels = (torch.tensor(array)[None] for array in (example.input_ids, example.labels))
    output = model(ids, labels=labels)
    (output.loss * scale).backward()
    return output, {name: weight.grad.double() / scale for name, weight in model.named_parameters()}


def test_figures_agree_with_plain_pytorch(doctor, root):
    project = project_at(root, {"train.batch_size": 1})
    folder = locate_model(project)
    dataset = prepare(project, folder)
    example = dataset.train[dataset.batch(1)[0]]
    report = doctor("--batches", 1, train__batch_size=1, train__steps=5000)["dtypes"]
    exact, truth = plain_gradients(folder, example, torch.float32)
    assert report["fp32"]["loss"] == pytest.approx(exact.loss.item(), rel=1e-6)
    peak = exact.logits[0, :-1][example.labels[1:] >= 0].abs().max().item()
    assert report["fp16"]["modules"]["lm_head"]["headroom"] == pytest.approx(65504 / peak, rel=1e-4)

    scale = report["fp16"]["loss_scale"]
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        _, found = plain_gradients(folder, example, dtype, report[name]["loss_scale"] or 1)
        wrong = sum((found[key] - truth[key]).square().sum() for key in truth)
        error = (wrong / sum(gradient.square().sum() for gradient in truth.values())).sqrt().item()
        assert report[name]["gradient_error"] == pytest.approx(error, rel=0.25)
    _, at_twice = plain_gradients(folder, example, torch.float16, 2 * scale)
    assert not all(gradient.isfinite().all() for gradient in at_twice.values())


def test_one_copy_of_the_model_lives_at_a_time(doctor, monkeypatch):
    real, weights, alive = adapted.load_model, [], []

    def load_model(*arguments, **options):
        alive.append(sum(weight() is not None for weight in weights))
        model = real(*arguments, **options)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(adapted, "load_model", load_model)
    gc.disable()
    try:
        doctor("--batches", 1)
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


@pytest.mark.parametrize(("rows", "batches"), [(64, 1), (1024, 1), (1024, 8)])
def test_what_is_kept_does_not_grow_with_the_tensors_or_the_batches(rows, batches):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False))
    batch = TrialBatch(lambda model: model(torch.ones(rows, 256, requires_grad=True)).sum(), rows, 1.0)
    readings = run_trial(model, [batch] * batches).readings
    kept = sum(r.sample.nbytes for r in readings if r.sample is not None)
    assert kept == 4 * 4 * trial.SAMPLE_SIZE  # two outputs, and the gradients of the input and the weight
    assert model[0].weight.grad is None


@given(st.integers(0, 32), st.integers(1, 3000), st.integers(-3, 50))
def test_the_scale_is_the_highest_at_which_deepspeeds_own_scaler_applies_a_step(power, steps, limit):
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    scaler, applied = DynamicLossScaler(2**power, 100, 1, 1, False, raise_error_at_min_scale=False), [1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deepspeed.comm.get_rank", lambda: 1)
        for _ in range(steps + 40 * (power > limit)):  # with time to come down
            if scaler.cur_scale <= 2**limit:
                applied.append(scaler.cur_scale)
            scaler.update_scale(scaler.cur_scale > 2**limit)
    config = {"loss_scale": 0, "initial_scale_power": power, "loss_scale_window": 100, "min_loss_scale": 1}
    tried = []

    def attempt(scale):
        tried.append(scale)
        return Trial(scale, failure=TrialFailure("layer", "backward") if scale > 2**limit else None)

    found = settle_loss_scale(attempt, LossScaleRange.of(config, steps), Trial(1.0), "fp16")
    assert (found.scale, bool(found.failure)) == (max(applied), limit < 0)
    assert len(tried) <= 10
