"""Each patch of the simulator, and each fix that it led to, is taken away in turn."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.scenarios import case
from workbench.memory.simulate import RESULT, SCENARIOS, NotSimulated, Simulation, result_file

pytestmark = pytest.mark.slow

SMALL = "small {} layers=1 block=64 samples.max_new_tokens=4 bucket=100000"
PLAIN = SMALL.format("2x80") + " micro=1 batch=12"
EACH_TIME = PLAIN + " once=false"
SHARDED = SMALL.format("2x80") + " zero=3"
SAMPLING = SHARDED + " objective=grpo batch=2 grpo.max_new_tokens=9 data.eval_fraction=0"
SAMPLING_SHARDED = SAMPLING + " live=0"
OFFLOADED = SMALL.format("2x80") + " offload=optimizer"
PADDED = SMALL.format("1xT4") + " train.packing=false batch=1 block=4096 data.eval_fraction=0 lora.rank=4"
UNTIED = "qwen2-1.5b 64x80 layers=3 block=16 batch=64 samples.every=0 data.eval_fraction=0"
NEEDED_BY = {
    "_tensors_pass_for_cuda": PLAIN,
    "_lists_go_through_the_host": PLAIN,
    "_attention_kernels": PADDED,
    "_fused_norm": PLAIN,
    "_fused_adam": PLAIN,
    "_collectives": PLAIN,
    "_accelerator": PLAIN,
    "_no_autocast": SHARDED,
    "_ranks_agree": SHARDED,
    "_gathers": SHARDED,
    "_sums_start_early": SMALL.format("2x80") + " objective=reward ckpt=true block=2048 once=false",
    "_placeholders_are_free": PLAIN,
    "_models_without_weights": PLAIN,
    "_sizes_by_device": PLAIN,
    "_large_chunks": OFFLOADED,
    "_ordinary_last_step": PLAIN,
    "_exchange_on_the_device": PLAIN,
    "_values_are_sound": PLAIN,
    "_phases": PLAIN,
}
SHORTCUTS = {"_three_micro_batches": PLAIN, "_last_tokens_only": SAMPLING}
FILES = ("_files_without_tensors", PLAIN)
OFF_THE_GPU = ("workbench.worker.model:_off_the_gpu", UNTIED)
SHARED_KEYS = ("transformers.integrations.sdpa_attention:use_gqa_in_sdpa", PADDED)
RECOMPUTED = (
    "workbench.worker.engine:hold_recomputed_weights",
    SHARDED
    + " layers=2 lora.rank=4 ckpt=true deepspeed.overrides.zero_optimization.stage3_max_reuse_distance=0",
)
HOST_AHEAD = [("workbench.worker.engine:keep_host_ahead", text) for text in (SHARDED, OFFLOADED)]
HOST_AHEAD += [
    ("workbench.worker.waiting:_order_sums_on_the_gpu", OFFLOADED + " dtype=fp32 micro=4 once=false")
]
HOST_AHEAD += [
    ("workbench.worker.engine:gather_without_waiting", text)
    for text in (SMALL.format("1x80") + " zero=3", SHARDED + " offload=all")
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("without")


@pytest.fixture(scope="module")
def results(folder):
    """By what is taken away, or `-`, and the scenario."""
    runs = [FILES, *NEEDED_BY.items(), *SHORTCUTS.items(), OFF_THE_GPU, SHARED_KEYS, RECOMPUTED, *HOST_AHEAD]
    texts = [EACH_TIME, SAMPLING_SHARDED, *(text for _, text in runs)]
    runs += [("-", text) for text in dict.fromkeys(texts)]
    subprocess.run(
        [sys.executable, "-m", "tests.simulation.without", folder, *(name for name, _ in runs)],
        input=SCENARIOS.dump_json([case(folder, text).scenario for _, text in runs]),
        env=os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    files = [result_file(folder, number) for number in range(len(runs))]
    crash = NotSimulated("it crashed")
    read = [RESULT.validate_json(file.read_bytes()) if file.exists() else crash for file in files]
    return dict(zip(runs, read, strict=True))


def test_every_patch_is_listed_here():
    source = (Path(__file__).parents[2] / "workbench/simulation/patches.py").read_text()
    pinned = {FILES[0], "_saving_clones_views", *NEEDED_BY, *SHORTCUTS}  # the second by the test of the save
    assert set(re.findall(r"def (\w+)\(world: _World\)", source)) == pinned


@pytest.mark.parametrize(("name", "text"), NEEDED_BY.items(), ids=list(NEEDED_BY))
def test_without_a_patch_the_simulation_fails_or_differs(results, name, text):
    assert isinstance(results["-", text], Simulation)
    assert results[name, text] != results["-", text]


@pytest.mark.parametrize(("name", "text"), SHORTCUTS.items(), ids=list(SHORTCUTS))
def test_a_shortcut_gives_the_figures_of_the_whole_run(results, name, text):
    short, whole = results["-", text], results[name, text]
    assert short.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.01)
    assert short.sent_bytes == pytest.approx(whole.sent_bytes, rel=0.01)
    assert sum(short.waits.values()) == pytest.approx(sum(whole.waits.values()), rel=0.1)


@pytest.mark.parametrize("run", [("_last_tokens_only", SAMPLING), ("-", SAMPLING_SHARDED)])
def test_the_host_waits_once_for_each_sampled_token(results, run):
    waits = results[run].waits
    assert sum(count for place, count in waits.items() if "/nn/" in place or "transformers" in place) == 9
    assert all(count < 9 for place, count in waits.items() if "generation.py" not in place)


def test_stage_3_gathers_the_weights_once_for_nine_sampled_tokens(results):
    parameters = 2 * 4096 * 256 + 2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 1024
    # A gather sends half of two bytes a parameter.
    once, sharded = (results["-", text].sent_bytes / parameters for text in (SAMPLING, SAMPLING_SHARDED))
    training = 4  # the gradients cost two gathers, and the policy's pass and the reference's one each
    backward = 1  # where no weight may stay gathered, the backward pass has to gather too
    assert once == pytest.approx(training + 1, abs=0.01)
    assert sharded == pytest.approx(training + backward + 9, abs=0.01)


def test_no_tensor_is_written_to_disk(results, folder):
    def written(run):
        runs = folder / str(list(results).index(run)) / "runs"
        return sum(path.stat().st_size for path in runs.rglob("*"))

    assert written(("-", PLAIN)) < 1e6 < written(FILES)


def test_the_bytes_sent_are_those_of_a_ring(results):
    parameters = 2 * 4096 * 256 + 2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 1024 + 3 * 256
    # The fp32 gradient is all-reduced once, or for each of six micro-batches. Then the weights are gathered.
    assert results["-", PLAIN].micro_batches == 6
    assert results["-", PLAIN].sent_bytes == pytest.approx(4 * parameters + parameters, rel=0.01)
    assert results["-", EACH_TIME].sent_bytes == pytest.approx(6 * 4 * parameters + parameters, rel=0.01)


def test_a_recomputed_layers_frozen_weights_are_not_gathered_a_third_time(results):
    layers = 2 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 1024)  # a rank sends half of each, in 16 bits
    saved = results[RECOMPUTED].sent_bytes - results["-", RECOMPUTED[1]].sent_bytes
    assert 0.7 * layers <= saved <= layers


def test_the_final_save_makes_no_second_model_on_the_gpu(results):
    fixed, unfixed = results["-", UNTIED].phase_peaks, results[OFF_THE_GPU].phase_peaks
    assert fixed["save"] < 1.01 * fixed["checkpoint"]
    assert unfixed["save"] > 1.5 * fixed["checkpoint"]


def test_shared_keys_do_not_make_a_gpu_without_flash_attention_store_scores(results):
    scores = 4 * 4096 * 4096 * 4  # four heads, in fp32
    assert results[SHARED_KEYS].peak_bytes - results["-", PADDED].peak_bytes > scores


@pytest.mark.parametrize(
    "run", HOST_AHEAD, ids=["stage 3", "offload", "fp32 offload", "one GPU", "offloaded weights"]
)
def test_deepspeeds_own_waits_are_taken_out_of_the_micro_batches(results, run):
    allowed = 1 if "offload=all" in run[1] else 0  # the step on the host waits for the last gradients
    before, after = (sum(results[name, run[1]].micro_batch_waits.values()) for name in (run[0], "-"))
    assert before > after == allowed
    assert results[run].sent_bytes == results["-", run[1]].sent_bytes
