"""wb as a user runs it on a GPU: a kill, the dashboard, too little memory, and the other commands."""

import pytest
import torch

from tests.cli import wb, wb_json
from tests.families.build import save_small
from tests.gpu.support import HAS_GPU, ON_GPU, no_stand_in
from tests.launch.live import ends, processes_of, reaches, start
from tests.projects import write_project
from tests.tui.driving import drive
from tests.worker.post import column

pytestmark = ON_GPU

SETTINGS = ["model=llama", "dtype=bf16", "launch.nproc=1", "train.lr=3e-4"]
AS_FLAGS = [f"--set={setting}" for setting in SETTINGS]


@pytest.fixture
def root(tmp_path):
    save_small("llama", write_project(tmp_path) / "llama")
    return tmp_path


def test_a_killed_run_with_deterministic_kernels_ends_bit_for_bit_as_an_unbroken_one(root):
    settings = [*SETTINGS, "train.steps=150", "train.save_every=10", "train.deterministic=true"]
    unbroken, killed = (start(root, *settings, name=name) for name in ("unbroken", "killed"))
    reaches(killed, 25)
    for process in processes_of(killed.run.path):
        process.kill()
    assert ends(killed).step < 150
    resumed = ends(start(root, resume="killed"))
    assert (resumed.status, resumed.job.start_step >= 20) == ("finished", True), resumed.outcome
    assert column(resumed, "loss") == column(ends(unbroken), "loss")
    ours, theirs = ((run.run.model / "model.safetensors").read_bytes() for run in (resumed, unbroken))
    assert ours == theirs


@no_stand_in
def test_the_dashboard_shows_the_card(root, record_property):
    run = ends(start(root, *SETTINGS, "train.steps=200", name="a"))

    async def script(user):
        await user.after("6", "GPU 0", torch.cuda.get_device_name(), "GPU memory", " W", "backward")
        record_property("screen", user.screen)

    drive(script, run.attempt, size=(140, 36))


@no_stand_in
def test_running_out_of_memory_names_the_settings_that_help(root):
    almost_none = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.0005"}
    said = " ".join(wb("train", *AS_FLAGS, cwd=root, expect=1, env=almost_none).stderr.split())
    assert "ran out of memory" in said
    assert "a lower train.micro_batch_size" in said and "train.gradient_checkpointing" in said


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_is_evaluated_inspected_exported_and_talked_to(root, rank):
    more = [f"--set=lora.rank={rank}", "--set=data.eval_fraction=0.25", "--set=samples.every=5"]
    wb("train", *AS_FLAGS, *more, cwd=root)
    during_training = wb_json("runs", "show", "latest", cwd=root)["metrics"][-1]["eval_loss"]
    assert wb_json("eval", "latest", cwd=root)["loss"] == pytest.approx(during_training, rel=1e-2)
    assert "q_proj" in wb("inspect", "latest", cwd=root).stdout
    wb("export", "latest", "out", cwd=root)
    assert (root / "out/model.safetensors").is_file()
    assert len(wb_json("chat", "out", "--prompt=hello", "--max-new-tokens=8", cwd=root)["answers"]) == 1


def test_the_doctor_finds_a_sound_model_safe(root, record_property):
    report = wb_json("doctor", *AS_FLAGS, cwd=root)
    record_property("attention", report["attention"])
    safe = {dtype: verdict["safe"] for dtype, verdict in report["dtypes"].items()}
    assert safe == {"fp32": True, "bf16": True, "fp16": True}
    assert report["recommended"] == ("bf16" if HAS_GPU else "fp32")
