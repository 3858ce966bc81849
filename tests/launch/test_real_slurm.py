"""The batch script under a single-node Slurm that the test starts in a network namespace."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cli import COMMAND
from tests.launch.live import ends, opened, reaches, start, until
from tests.launch.network import ADDRESSES

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="Slurm is not installed"),
]

CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=2
NodeName={host} NodeAddr={address} CPUs=1
PartitionName=main Nodes={host} Default=YES State=UP
"""


@pytest.fixture
def in_cluster(namespaces, monkeypatch):
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short, since sockets lie in it
    folder.chmod(0o755)
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, address=ADDRESSES[0], folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused; v2 would need systemd
    (folder / "spool").mkdir()
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o400)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    inside = ["ip", "netns", "exec", namespaces[0]]

    def run(*command, **options):
        return subprocess.run([*inside, *command], capture_output=True, text=True, **options)

    munge = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    daemons = [subprocess.Popen([*inside, "munged", "-F", "-f", f"--socket={folder}/munge.socket", *munge])]
    try:
        until((folder / "munge.socket").exists, 30)
        daemons += [subprocess.Popen([*inside, name, "-D"]) for name in ("slurmctld", "slurmd")]
        until(lambda: "idle" in run("sinfo").stdout, 60, pause=1)
        yield run
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(folder)


def test_a_job_saves_on_the_warning_and_on_preemption_and_ends_as_an_unbroken_run(root, in_cluster):
    unbroken = ends(start(root, "train.steps=2000", name="unbroken"), 600)
    root = root.rename(root.with_name('it\'s a "project" $HOME #1'))
    # The time limit is one minute past the warning, so Slurm itself sends it within a minute.
    options = '--set=launch.slurm={time: 6, comment: "a b"}'
    submitted = in_cluster(*COMMAND, "train", "--slurm", "--name", "a", "--steps", "2000", options, cwd=root)
    assert "Submitted job 1" in submitted.stderr
    (root / "wb.yaml").write_text("model: edited-while-it-waits")

    reader = opened(root, "a")
    assert ends(reader).status == "stopped"
    assert list(reader.run.checkpoints())[-1] == reader.step
    until(lambda: (reader.poll(), reader.attempt.number == 2)[1], 400)
    reaches(reader, reader.job.start_step + 5)
    assert in_cluster("scontrol", "requeue", "1").returncode == 0  # as pre-emption does
    assert ends(reader).status == "stopped"
    assert list(reader.run.checkpoints())[-1] == reader.step

    until(lambda: (reader.poll(), reader.status == "finished")[1], 1500)
    assert [entry["loss"] for entry in reader.metrics] == [entry["loss"] for entry in unbroken.metrics]
    until(lambda: "COMPLETED" in in_cluster("scontrol", "show", "job", "1").stdout, 300, pause=1)
