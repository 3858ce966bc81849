"""The simulator's peak against the live tensors of the same run, really trained on the CPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.simulation.scenarios import simulated

pytestmark = pytest.mark.slow

# With DeepSpeed's own bucket, that one buffer would be most of the peak.
# Left to `auto`, the real run would take this CPU's best dtype, and the simulated one fp32.
COMMON = "small 1xcpu samples.every=0 bucket=100000 dtype=fp32"
TEXTS = [
    f"{COMMON} {settings}"
    for settings in (
        "block=512 batch=4",
        "block=16 batch=2",  # the optimizer's state sets the peak, and not the activations
        "block=1024 batch=1 layers=4 lora.rank=8 ckpt=true",
        "block=128 batch=4 zero=3 objective=dpo",
    )
]


@pytest.fixture(scope="module")
def peaks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.simulation.real_run", folder, *TEXTS]
    subprocess.run(command, env=environment, check=True)
    real = [json.loads((folder / f"peak-{number}.json").read_text()) for number in range(len(TEXTS))]
    return dict(zip(TEXTS, zip(real, simulated(folder, TEXTS).values(), strict=True), strict=True))


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text.removeprefix(COMMON))
def test_the_simulated_peak_is_within_a_tenth_of_the_real_one(peaks, text):
    real, (_, simulation) = peaks[text]
    print(f"real {real / 2**20:.1f} MiB, simulated {simulation.peak_bytes / 2**20:.1f} MiB")
    assert simulation.peak_bytes == pytest.approx(real, rel=0.1)
