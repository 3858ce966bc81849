"""`wb config plan --simulate`, as a user calls it."""

import json

import pytest

from tests.cli import wb, wb_json
from tests.simulation.scenarios import MODELS

pytestmark = pytest.mark.slow

# JetMoE reads on the host how many tokens each expert was given.
NEEDS_VALUES = MODELS["small"] | {"model_type": "jetmoe", "kv_channels": 64, "num_local_experts": 4}
PROJECT = """\
model: plain
data: {train: absent.jsonl, block_size: 64}
monitor: {wandb: never-contacted}
stages:
  a: {objective: grpo, grpo: {rewards: ["absent.py:reward"], max_new_tokens: 8}}
  b: {model: routed}
"""


@pytest.fixture
def root(tmp_path):
    for name, config in (("plain", MODELS["small"]), ("routed", NEEDS_VALUES)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    (tmp_path / "wb.yaml").write_text(PROJECT)
    return tmp_path


def test_each_stage_is_simulated_from_its_config_alone_or_gets_a_note(root):
    before = set(root.rglob("*"))
    simulated, noted = wb_json("config", "plan", "--simulate", "--gpus", "16", cwd=root)["stages"]
    current = simulated["current"]
    assert current["simulated_bytes"] <= current["device_bytes"] and current["simulation_note"] is None
    assert current["simulation"]["sent_bytes"] > 0 and "rollout" in current["simulation"]["phase_peaks"]
    assert noted["current"]["simulated_bytes"] is None and noted["current"]["device_bytes"] > 0
    assert "could not be simulated" in noted["current"]["simulation_note"]
    assert set(root.rglob("*")) == before


def test_the_report_says_where_the_peak_falls_and_what_it_cannot_see(root):
    text = wb("config", "plan", "--simulate", "--stage", "a", "--gpus", "2", cwd=root).stdout
    for words in ("it fits", "falls in", "to the other ranks", "0 inside micro-batches", "fragmentation"):
        assert words in " ".join(text.split())
