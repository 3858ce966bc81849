"""The rlhf recipe, shortened, through real workers."""

import signal
import subprocess

import pytest

from tests.cli import COMMAND, wb, wb_json
from tests.launch.live import assert_nothing_is_left, ends, opened, reaches

pytestmark = pytest.mark.slow


def test_rlhf_outlives_its_terminal_and_goes_on_after_a_stop(root):
    root = root.with_name("rlhf")
    wb("init", root, "--recipe", "rlhf", "--model", "tiny", cwd=root.parent)
    train = ["train", "--steps=40", "--set=train.batch_size=2", "--set=stages.ppo.ppo.max_new_tokens=2"]
    with subprocess.Popen([*COMMAND, *train], cwd=root, stdin=subprocess.DEVNULL) as terminal:
        sft = opened(root, "pipeline-sft")
        reaches(sft, 1)
        terminal.send_signal(signal.SIGKILL)
    reward = opened(root, "pipeline-reward")
    reaches(reward, 1)
    reward.attempt.request("stop").touch()
    assert_nothing_is_left(root)
    assert [run["status"] for run in wb_json("runs", "list", cwd=root)] == ["finished", "stopped"]

    report = wb_json(*train, cwd=root)
    assert (report["name"], report["status"], report["step"]) == ("pipeline-ppo", "finished", 40)
    assert report["settings"]["ppo"]["reward_model"] == "run:pipeline-reward"
    assert (ends(sft).attempt.number, ends(reward).attempt.number) == (1, 2)
    assert [entry["step"] for entry in reward.metrics] == list(range(1, 41))
    assert 0 < reward.job.start_step < 40
    assert_nothing_is_left(root)
