"""Two nodes, each in a network namespace that the test makes."""

import shutil
import subprocess

import psutil
import pytest

from tests.cli import COMMAND
from tests.launch.live import assert_nothing_is_left, ends, opened, reaches, start
from tests.launch.network import ADDRESSES, ip

pytestmark = pytest.mark.real


def test_two_nodes_give_the_losses_of_two_ranks_and_resume_after_one_is_lost(root, namespaces):
    settings = ["train.steps=150", "train.save_every=5", "deepspeed.zero_stage=3"]
    local = ends(start(root, *settings, "launch.nproc=2", name="local"))

    def on_both(*arguments):
        common = ["train", "--nnodes", "2", "--rdzv-endpoint", f"{ADDRESSES[0]}:29500", *arguments]
        return [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *COMMAND, *common, "--node-rank", str(node)], cwd=root
            )
            for node, name in enumerate(namespaces)
        ]

    commands = on_both("--name", "spread", *(f"--set={setting}" for setting in settings))
    reader = opened(root, "spread")
    reaches(reader, 12)
    assert len(reader.pids) == 2
    lost = [psutil.Process(int(pid)) for pid in ip("netns", "pids", namespaces[1]).split()]
    for action in (psutil.Process.suspend, psutil.Process.kill):  # so that none of them has a last word
        for process in lost:
            action(process)
    assert [command.wait(60) for command in commands] == [1, -9]
    assert "a node was lost" in ends(reader).outcome.error

    commands = on_both("--resume", "spread")
    assert [command.wait(400) for command in commands] == [0, 0]
    assert (ends(reader).status, reader.job.start_step >= 10) == ("finished", True)
    assert [entry["loss"] for entry in reader.metrics] == [entry["loss"] for entry in local.metrics]
    assert list(reader.run.path.rglob("*.tmp")) == []
    for scratch in root.parent.glob("tmp/wb-*"):  # the lost node's own
        shutil.rmtree(scratch)
    assert_nothing_is_left(root)
