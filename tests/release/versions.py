"""Two versions of `wb`, each run as a user runs it: the released commit, and the working tree."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

RELEASE = "6e95763"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WB = [sys.executable, "-P", "-m", "workbench"]
THREADS = 1  # the order of a sum, and so its last bits, depends on their number


@dataclass(frozen=True)
class Version:
    tree: Path
    """The folder that holds `workbench/`."""
    cache: Path
    """The user's cache, into which `wb` writes the tiny model."""
    witnesses: Path
    """Every process that imports this version leaves a file here, named after its pid."""

    @classmethod
    def of(cls, tree, scratch):
        (scratch / "witnesses").mkdir(parents=True)
        return cls(tree.resolve(), scratch / "cache", scratch / "witnesses")

    @property
    def environment(self):
        foreign = ("SLURM_", "MASTER_")  # the tests may themselves be run in a job
        return {key: value for key, value in os.environ.items() if not key.startswith(foreign)} | {
            "PYTHONPATH": os.pathsep.join([str(HERE / "startup"), str(self.tree)]),
            "PIN_TREE": str(self.tree),
            "PIN_WITNESSES": str(self.witnesses),
            "XDG_CACHE_HOME": str(self.cache),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": str(THREADS),
            "MKL_NUM_THREADS": str(THREADS),
        }

    def run(self, command, cwd, expect=0, env=None):
        result = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env=self.environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == expect, f"{self.tree}: {command}\n{result.stdout}{result.stderr}"
        return result

    def wb(self, *arguments, **options):
        return self.run([*WB, *arguments], **options)

    def json(self, *arguments, **options):
        return json.loads(self.wb(*arguments, "--json", **options).stdout)

    def assert_trained(self, run, attempt):
        """That the attempt's supervisor and all of its workers ran this version's code."""
        heartbeat = json.loads((run / f"attempts/{attempt}/node-0.heartbeat.json").read_text())
        assert heartbeat["workers"]
        for pid, _ in [heartbeat["supervisor"], *heartbeat["workers"]]:
            witness = self.witnesses / str(pid)
            assert witness.exists(), f"process {pid} of {run.name} did not import {self.tree}"
            assert Path(witness.read_text()).is_relative_to(self.tree)


def working_tree(scratch):
    return Version.of(ROOT, scratch)


def release(scratch):
    """Take the released commit out of git, into `scratch`."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    assert archive.returncode == 0, (
        f"These tests need commit {RELEASE} from git. In a shallow clone, run `git fetch --unshallow`.\n"
        + archive.stderr.decode()
    )
    (scratch / "tree").mkdir(parents=True)
    # workbench/commands and workbench/templates are symbolic links, which tar keeps.
    subprocess.run(["tar", "-x", "-C", scratch / "tree"], input=archive.stdout, check=True)
    return Version.of(scratch / "tree", scratch)
