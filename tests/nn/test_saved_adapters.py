"""An adapter with any of peft's options computes here what it does in peft."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.nn.peft_adapters import OPTIONS, save_adapter, save_base
from workbench.errors import WorkbenchError
from workbench.nn import lora
from workbench.nn.adapted import load_model
from workbench.nn.loading import load_base, torch_dtype
from workbench.nn.merging import compute_in_fp32, lossless_dtype

IDS = torch.tensor([[97, 98, 256, 3, 99, 258, 97]])


@pytest.fixture(
    scope="module", params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["tied", "untied"]
)
def base(request, tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), request.param)


def assert_computes(model, expected):
    torch.testing.assert_close(model.eval()(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", OPTIONS)
@torch.no_grad()
def test_it_is_merged_saved_again_and_kept_as_a_reference(base, kind, tmp_path):
    folder = str(tmp_path / "adapter")
    expected = save_adapter(base, kind, folder)(input_ids=IDS).logits

    merged = load_model(folder, "fp32")
    assert_computes(merged, expected)
    merged.save_pretrained(tmp_path / "merged")
    assert_computes(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), expected)

    has_reference = kind not in ("bias", "own-bias", "both-ends-kept-tied")  # a launch refuses those
    wrapped = lora.with_saved_adapter(load_base(folder, "fp32"), folder, keep_reference=has_reference)
    assert_computes(wrapped, expected)
    lora.save_adapter(wrapped, tmp_path / "again", None)
    assert_computes(load_model(str(tmp_path / "again"), "fp32"), expected)
    if has_reference:
        trained = [weight for weight in wrapped.parameters() if weight.requires_grad]
        for weight in trained:
            weight += 0.1
        with lora.as_reference(wrapped):
            assert_computes(wrapped, expected)
        assert not torch.allclose(wrapped(input_ids=IDS).logits, expected, atol=1e-2)
        assert [id(weight) for weight in wrapped.parameters() if weight.requires_grad] == list(
            map(id, trained)
        )


@pytest.mark.parametrize(("kind", "stays_tied"), [("rows", True), ("kept-tied", True), ("head", False)])
def test_a_merged_head_stays_tied_if_it_equals_the_embeddings(kind, stays_tied, tmp_path):
    save_adapter(save_base(tmp_path / "base", True), kind, tmp_path / "adapter")
    model = load_model(str(tmp_path / "adapter"), "fp32")
    assert model.config.tie_word_embeddings == stays_tied
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alora_invocation_tokens": [3]}, "only after certain tokens"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "runs no code"),
        ({"r": 5}, "peft cannot load this adapter: .*size mismatch"),
        ({"target_modules": ["k_proj", "q_proj", "v_proj"]}, "4 of the adapter's weights are missing"),
    ],
)
def test_what_cannot_be_served_is_refused(change, message, tmp_path):
    save_adapter(save_base(tmp_path / "base", False), "rows", tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(WorkbenchError, match=message):
        load_model(str(file.parent), "fp32")


@pytest.mark.parametrize("kind", OPTIONS)
@torch.no_grad()
def test_a_16_bit_base_gives_what_it_would_if_it_were_loaded_in_fp32(base, kind, tmp_path):
    narrow = shutil.copytree(base, tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(narrow)
    folder = str(tmp_path / "adapter")
    wrapped = save_adapter(narrow, kind, folder, dtype=torch.float32)
    assert lossless_dtype(folder) == ("fp32" if kind in ("pissa", "olora") else "bf16")

    exact = load_model(folder, "fp32")
    assert_computes(exact, wrapped(input_ids=IDS).logits)
    for dtype in ("bf16", "fp16"):
        rounded = {name: weight.to(torch_dtype(dtype)) for name, weight in exact.state_dict().items()}
        torch.testing.assert_close(load_model(folder, dtype).state_dict(), rounded, rtol=0, atol=0)

    unmerged = lora.with_saved_adapter(load_base(folder, lossless_dtype(folder)), folder, in_fp32=True)
    assert_computes(compute_in_fp32(unmerged.get_base_model()), wrapped(input_ids=IDS).logits)
