from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, GPTNeoXConfig, T5Config

from tests.projects import project_at
from workbench.config.schema import Lora
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.nn import lora
from workbench.nn.adapted import load_model
from workbench.nn.loading import _refuse_unfit


def test_models_that_see_ahead_are_refused():
    for config in (BertConfig(), T5Config()):
        with pytest.raises(WorkbenchError, match="not a causal"):
            _refuse_unfit(config, "model", "lm")
    _refuse_unfit(GPTNeoXConfig(), "model", "lm")


def test_layers_that_the_config_leaves_out_are_not_dropped_silently(tmp_path):
    (tmp_path / "wb.yaml").write_text("model: tiny")
    config = Path(locate_model(project_at(tmp_path))) / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 1'))
    with pytest.raises(WorkbenchError, match=r"more layers .* model\.layers\.1\."):
        load_model(str(config.parent), "fp32")


def test_a_reward_adapter_that_lost_its_head_does_not_score_everything_zero(tmp_path):
    base = load_model(locate_model(project_at(tmp_path, {"model": "tiny"})), "fp32", "score")
    lora.with_new_adapter(base, Lora(rank=2)).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if ".score." not in name}, file)
    with pytest.raises(WorkbenchError, match=r"missing, such as .*score\.weight"):
        load_model(str(file.parent), "fp32", "classifier")


def test_an_adapter_whose_start_rewrites_the_base_is_its_own_reference(tmp_path):
    name, ids = locate_model(project_at(tmp_path, {"model": "tiny"})), torch.arange(9)[None]
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights="pissa")
    saved = peft.get_peft_model(load_model(name, "fp32"), config)
    saved.save_pretrained(tmp_path / "adapter")
    loaded = lora.with_saved_adapter(load_model(name, "fp32"), str(tmp_path / "adapter"), keep_reference=True)
    torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)
    with lora.as_reference(loaded):
        torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)
