import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.cli import shared_data, wb, wb_json
from tests.projects import project_at
from tests.worker.reference import train_plainly

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("model", "file", "settings"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "alpaca-short.json", {"data.eval_fraction": 0.02}),
        ("distilbert/distilgpt2", "text.txt", {"data.eval_fraction": 0.005, "data.block_size": 128}),
    ],
)
def test_a_real_model_starts_as_in_plain_pytorch_and_learns(tmp_path, model, file, settings):
    wb("init", "--model", model, "--data", shared_data(file), "--dtype", "fp32", cwd=tmp_path)
    settings = settings | {"train.steps": 8, "train.batch_size": 4, "train.lr": 5e-5, "train.eval_every": 4}
    run = wb_json("train", *(f"--set={key}={value}" for key, value in settings.items()), cwd=tmp_path)
    _, (loss,), (norm,) = train_plainly(project_at(tmp_path, settings), steps=1, dtype=torch.float32)
    assert (run["metrics"][0]["loss"], run["metrics"][0]["grad_norm"]) == pytest.approx(
        (loss, norm), rel=1e-4
    )
    evaluations = [entry["eval_loss"] for entry in run["metrics"] if "eval_loss" in entry]
    assert evaluations[-1] < evaluations[0]
    _, loading = AutoModelForCausalLM.from_pretrained(f"{run['path']}/model", output_loading_info=True)
    assert not any(loading.values())
    saved, original = (AutoTokenizer.from_pretrained(name) for name in (f"{run['path']}/model", model))
    assert saved("Thou art 42.")["input_ids"] == original("Thou art 42.")["input_ids"]
