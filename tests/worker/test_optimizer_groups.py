"""Each parameter follows its own learning rate, even where DeepSpeed regroups them, as it does for Muon."""

import pytest
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from tests.worker.many import train_all
from tests.worker.post import case, create_all, write_post_training_project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("zero", [1, 2])
def test_muon_trains_the_policy_and_leaves_a_critic_with_no_learning_rate_alone(tmp_path, monkeypatch, zero):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    root = write_post_training_project(tmp_path)
    settings = case("ppo", zero=zero, train__steps=2, train__save_every=1, ppo__critic_lr=0)
    settings["deepspeed.overrides"] = {"optimizer": {"type": "Muon"}}
    (run,) = train_all(create_all(root, {"muon": settings}), root).values()
    assert run.status == "finished", run.outcome
    before, after = (
        get_fp32_state_dict_from_zero_checkpoint(run.run.checkpoint_folder, f"step-{step}") for step in (1, 2)
    )
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {name for name in before if name.startswith("actor.")}
    assert len(moved) < len(before)
