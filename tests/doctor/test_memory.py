"""The doctor stays within the memory of training, and runs nothing from the Hub."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.projects import project_at
from workbench.doctor import attention, memory
from workbench.doctor.case import of_project
from workbench.doctor.training import TrainingSetup
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.memory.workload import CHUNK_LOGITS

GIB = 1 << 30


def case_of(root, changes=None):
    return of_project(project_at(root, changes), True, lambda *_: None)


def kept_for_backward(root, changes=None):
    """Return the activations that one micro-batch's forward pass keeps, and the vocabulary's size."""
    setup = TrainingSetup(case_of(root, changes))
    examples = next(setup.case.steps())

    def measure(model):
        weights = {weight.data_ptr() for weight in model.parameters()}
        kept = {}

        def note(tensor):
            if tensor.data_ptr() not in weights:
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            setup.loss_sum(examples, model)
        return list(kept.values()), model.config.vocab_size

    return setup.with_model("fp32", measure)


def test_no_more_than_a_chunk_of_logits_is_kept(root, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 2000)
    kept, vocabulary = kept_for_backward(root)
    assert 0 < sum(tensor.numel() for tensor in kept if tensor.shape[-1:] == (vocabulary,)) <= 2000


def test_activations_are_recomputed_if_training_does(root):
    plain, recomputed = (
        sum(tensor.nbytes for tensor in kept_for_backward(root, {"train.gradient_checkpointing": is_on})[0])
        for is_on in (False, True)
    )
    assert recomputed < plain / 3


def test_chunks_and_recomputing_change_no_figure(doctor, monkeypatch):
    whole = doctor("--batches", 1)["dtypes"]
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 8000)
    saving = doctor("--batches", 1, train__gradient_checkpointing=True)["dtypes"]
    for dtype in ("bf16", "fp16"):
        assert saving[dtype]["loss"] == pytest.approx(whole[dtype]["loss"], rel=1e-4)
        assert saving[dtype]["gradient_error"] == pytest.approx(whole[dtype]["gradient_error"], rel=0.25)
        assert saving[dtype]["modules"].keys() == whole[dtype]["modules"].keys()
        for module, figures in whole[dtype]["modules"].items():
            found = saving[dtype]["modules"][module]["peak"]
            # In chunks the head sees only the loss positions, as in training.
            assert found == pytest.approx(figures["peak"], rel=0.3 if module == "lm_head" else 1e-5)


def test_micro_batches_are_fitted_to_the_gpu(root, monkeypatch):
    case = case_of(root, {"train.batch_size": 512, "dtype": "bf16"})

    def most_tokens(size):
        gpu = Hardware(("GPU",), frozenset(DTYPES), gpu_memory=size)
        monkeypatch.setattr("workbench.doctor.training.detect", lambda: gpu)
        return TrainingSetup(case).plan.pass_tokens

    assert most_tokens(int(0.6 * GIB)) < most_tokens(80 * GIB) == 16384


def test_weights_that_cannot_fit_in_fp32_are_told_apart_from_training(root):
    gpu = Hardware(("GPU",), gpu_memory=1000, host_memory=GIB)
    with pytest.raises(WorkbenchError, match=r"in fp32.*this GPU has.*Training may still fit") as raised:
        memory.require_room_for_fp32(case_of(root), gpu)
    assert "CUDA_VISIBLE_DEVICES=" in raised.value.fix


@pytest.mark.parametrize(
    ("installed", "accepted", "tried"),
    [
        ([], None, []),
        ([2], None, ["flash_attention_2"]),
        ([2, 4], ["kernels-community/vllm-flash-attn3", "flash_attention_4"], ["flash_attention_4"]),
    ],
)
def test_only_installed_flash_attention_is_asked_for(monkeypatch, installed, accepted, tried):
    for version in (2, 3, 4):
        name = f"is_flash_attn_{version}_available"
        monkeypatch.setattr(transformers.utils, name, lambda version=version: version in installed)
    asked = []
    model = SimpleNamespace(
        config=SimpleNamespace(_attn_implementation="own"),
        device="cpu",
        base_model=None,
        set_attn_implementation=asked.append,
        _compatible_flash_implementations=accepted,
    )
    monkeypatch.setattr(torch, "tensor", lambda *_, **__: SimpleNamespace(is_cuda=True))
    monkeypatch.setattr(attention, "_probe_paddings", lambda *_: [])
    list(attention.probe_model(model, "bf16", [1]))
    assert asked == ["own", "sdpa", "eager", "flex_attention", *tried]
