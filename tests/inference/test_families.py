"""Every popular family survives LoRA, export and reloading in its published class."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.families.build import CLASSES, POPULAR, save_small
from tests.inference.support import CHATS, IDS, load
from tests.projects import create, project_at, write_project
from tests.worker.many import train_all

pytestmark = pytest.mark.slow

SETTINGS = {
    "lora.rank": 2,
    "data.eval_fraction": 0,
    "train.batch_size": 1,
    "train.steps": 1,
    "train.lr": 0.02,
    "train.warmup": 0,
    "train.schedule": "constant",
    "train.stats_every": 0,
}


@pytest.fixture(scope="module")
def trained_families(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("families"), CHATS)
    for family in POPULAR:
        save_small(family, root / "bases" / family)
    attempts = [create(project_at(root, SETTINGS | {"model": f"bases/{name}"}), name) for name in POPULAR]
    return root, train_all(attempts, root)


@pytest.mark.parametrize("family", POPULAR)
def test_the_export_has_the_logits_of_the_adapter_on_the_published_class(
    trained_families, run, tmp_path, family
):
    root, readers = trained_families
    assert not readers[family].outcome.error
    published, base, out = getattr(transformers, CLASSES[family]), root / "bases" / family, tmp_path / "out"
    run(root, "export", family, out, "--no-check")

    exported, model = load(out, published), load(base, published)
    assert exported.config.architectures == [published.__name__]
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    before = model(input_ids=IDS).logits
    expected = peft.PeftModel.from_pretrained(model, root / "runs" / family / "model")(input_ids=IDS).logits
    # peft only warns of an adapter whose names do not fit, and then leaves the base as it was.
    assert (expected - before).abs().max() > 0.01
    torch.testing.assert_close(exported(input_ids=IDS).logits, expected, rtol=0, atol=1e-4)
