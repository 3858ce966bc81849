"""Added tokens get rows that leave the model as it was, in families whose embeddings differ."""

import peft
import pytest
import torch

from tests.families.build import VOCABULARY, save_small
from tests.nn.peft_adapters import GROWN, NEW_TOKENS, save_adapter, save_base
from tests.projects import project_at
from workbench.errors import WorkbenchError
from workbench.nn import lora
from workbench.nn.adapted import load_for_run, load_model

OLD_IDS = torch.arange(3, 20)[None]
IDS = torch.tensor([[5, GROWN - 1, 7, 261, GROWN - 2, 9]])


def load(base, changes, **options):
    settings = project_at(base, {"data.add_tokens": NEW_TOKENS} | changes).settings
    return load_for_run(str(base), "fp32", "lm", settings, False, settings.lora.rank > 0, **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma3n_text", "qwen3_5", "opt", "gpt2", "phi"])
@torch.no_grad()
def test_new_rows_change_no_old_logit_and_survive_saving(family, tmp_path):
    base = save_small(family, tmp_path / "base")
    before = load_model(str(base), "fp32")(input_ids=OLD_IDS).logits
    whole = load(base, {}).eval()
    torch.testing.assert_close(whole(input_ids=OLD_IDS).logits[..., :261], before[..., :261])
    whole.save_pretrained(tmp_path / "whole")
    reloaded = load_model(str(tmp_path / "whole"), "fp32")
    torch.testing.assert_close(reloaded(input_ids=IDS).logits, whole(input_ids=IDS).logits)

    wrapped = load(base, {"lora.rank": 2}).eval()
    for name, weight in wrapped.named_parameters():
        if "trainable_tokens" in name:
            weight += 0.1 * torch.randn_like(weight)
    expected = wrapped(input_ids=IDS).logits
    assert not torch.allclose(expected[0, 0, -1], whole(input_ids=IDS).logits[0, 0, -1])
    lora.save_adapter(wrapped, tmp_path / "adapter", None)
    merged = load_model(str(tmp_path / "adapter"), "fp32")
    torch.testing.assert_close(merged(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert merged.config.tie_word_embeddings == whole.config.tie_word_embeddings
    plain = peft.PeftModel.from_pretrained(reloaded, tmp_path / "adapter").eval()
    torch.testing.assert_close(plain(input_ids=IDS).logits, expected)


def count(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("saved", [None, "grown-in-full", "grown-rows", "pissa"])
def test_a_model_without_weights_trains_as_many_parameters(saved, tmp_path):
    model = save_base(tmp_path / "base", False)
    changes = {"lora.rank": 2, "lora.dora": True, "lora.modules_to_save": ["norm"]}
    if saved:
        save_adapter(model, saved, tmp_path / "adapter")
        model = tmp_path / "adapter"
    expected = count(load(model, changes))
    with torch.device("meta"):
        assert count(load(model, changes, without_weights=True)) == expected


def test_a_listed_token_keeps_its_row_unless_that_is_zero(tmp_path):
    base = save_base(tmp_path / "base", False)
    model = load_model(str(base), "fp32")
    model.lm_head.weight.data[256] = 0
    model.save_pretrained(base)
    loaded = load(base, {"data.add_tokens": ["<|end|>"]})
    assert loaded.config.vocab_size == VOCABULARY
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)
    torch.testing.assert_close(loaded.lm_head.weight[256], model.lm_head.weight.mean(0))


@pytest.mark.parametrize(
    ("key", "message"), [("lora.targets", "which has an adapter"), ("lora.modules_to_save", "only one")]
)
def test_new_rows_that_would_not_be_saved_are_refused(key, message, tmp_path):
    with pytest.raises(WorkbenchError, match=message):
        load(save_base(tmp_path / "base", True), {"lora.rank": 2, key: ["lm_head"]})
