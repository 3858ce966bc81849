"""A job that the release submitted is requeued after an upgrade, and its script resumes the run."""

import os
import signal

import pytest

from tests.release import golden, stopping
from tests.release.projects import NAME, write_project
from tests.release.versions import WB

pytestmark = pytest.mark.slow

STEP = 3
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scontrol": 'echo "$@" >> scontrol.log',
}


@pytest.fixture
def job(tmp_path):
    """The environment of a one-node Slurm job, with stand-ins for the commands that the script calls."""
    (tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return {
        "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "12",
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
    }


# The pipeline is stopped in its middle stage, so one stage is skipped, one resumed and one started.
@pytest.mark.parametrize(
    ("project", "run"), [("pretrain", NAME), ("rlhf", f"{NAME}-reward")], ids=["run", "pipeline"]
)
def test_the_releases_script_resumes(project, run, release, current, golden_results, job, tmp_path):
    root = write_project(tmp_path / project, project)
    script = tmp_path / "job.sh"
    script.write_text(release.run([*WB, "train", "--name", NAME, "--slurm", "--print"], root))

    batch = stopping.start_and_hold(release, ["bash", script], root, run, STEP, job)
    batch.send_signal(signal.SIGUSR1)  # Slurm's warning that the job's time is nearly up
    release.finish(batch)
    stopping.assert_stopped(release, root, run, STEP)
    assert (root / "scontrol.log").read_text() == "requeue 12\n"

    current.run(["bash", script], root, job | {"SLURM_RESTART_COUNT": "1"})
    stopping.assert_resumed(current, root, run, STEP)
    golden.assert_same_results(golden.results(current, root, project), golden_results(project))
    assert (root / "scontrol.log").read_text() == "requeue 12\n"
