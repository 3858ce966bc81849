"""Two versions of `wb`, each run as a user runs it: the released commit, and the working tree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "6e95763"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYTHON = [sys.executable, "-P"]  # -P keeps the current folder off the import path
WB = [*PYTHON, "-m", "workbench"]
THREADS = 1  # the order of a sum, and so its last bits, depends on their number
TIMEOUT = 900


class Version:
    """One source tree of `wb`, and the means to run it without importing any other."""

    def __init__(self, tree, scratch):
        self.tree = tree.resolve()  # the folder that holds `workbench/`
        # Every process that imports this version leaves a file here, named after its pid.
        self.witnesses = scratch / "witnesses"
        self.witnesses.mkdir(parents=True)
        self._server = None

        foreign = ("SLURM_", "MASTER_")  # the tests may themselves be run in a job
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        self.environment = inherited | {
            "PYTHONPATH": os.pathsep.join([str(HERE / "startup"), str(self.tree)]),
            "PIN_TREE": str(self.tree),
            "PIN_WITNESSES": str(self.witnesses),
            "XDG_CACHE_HOME": str(scratch / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": str(THREADS),
            "MKL_NUM_THREADS": str(THREADS),
        }

    def start(self, command, cwd, env=None):
        """Start a program in whose processes `workbench` is this version."""
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=self.environment | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        """Wait for a program from `start` to succeed, and return its stdout."""
        stdout, stderr = process.communicate(timeout=TIMEOUT)
        assert process.returncode == 0, f"{self.tree}: {process.args}\n{stdout}{stderr}"
        return stdout

    def run(self, command, cwd, env=None):
        """Run a program that must succeed, and return its stdout."""
        return self.finish(self.start(command, cwd, env))

    def forked(self, *arguments, cwd, env=None):
        """Run `python ARGUMENTS` in a fork of server.py, which saves the seconds that imports take."""
        if self._server is None:
            self._server = subprocess.Popen(
                [*PYTHON, HERE / "server.py"],
                cwd=self.witnesses,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        words = [str(word) for word in arguments]
        request = {"arguments": words, "cwd": str(cwd), "env": env or {}}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        reply = self._server.stdout.readline()
        assert reply, f"server.py could not load {self.tree}: see its stderr"
        return subprocess.CompletedProcess(words, **json.loads(reply))

    def wb(self, *arguments, cwd, expect=0, env=None):
        """Run a `wb` command that starts no training, and check its exit status unless `expect` is None."""
        result = self.forked("-m", "workbench", *arguments, cwd=cwd, env=env)
        if expect is not None:
            assert result.returncode == expect, f"{self.tree}: {arguments}\n{result.stdout}{result.stderr}"
        return result

    def json(self, *arguments, **options):
        """Run a `wb` command with --json, and return the document."""
        return json.loads(self.wb(*arguments, "--json", **options).stdout)

    def assert_trained(self, run, attempt):
        """Check that an attempt's supervisor and all of its workers ran this version's code."""
        heartbeat = json.loads((run / f"attempts/{attempt}/node-0.heartbeat.json").read_text())
        assert heartbeat["workers"]
        for pid, _ in [heartbeat["supervisor"], *heartbeat["workers"]]:
            witness = self.witnesses / str(pid)
            assert witness.exists(), f"process {pid} of {run.name} did not import {self.tree}"
            assert Path(witness.read_text()).is_relative_to(self.tree)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._server is not None:
            self._server.communicate(timeout=TIMEOUT)  # closes its stdin, which ends it


def working_tree(scratch):
    """Return the version that these tests are part of."""
    return Version(ROOT, scratch)


def release(scratch):
    """Take the released commit out of git, into `scratch`."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    shallow = subprocess.run(["git", "-C", ROOT, "rev-parse", "--is-shallow-repository"], capture_output=True)
    has_history = shallow.stdout.strip() == b"false"
    if archive.returncode and not has_history:
        pytest.skip(f"commit {RELEASE} is not here: use a full clone, or run `git fetch --unshallow`")
    assert archive.returncode == 0, archive.stderr.decode()
    tree = scratch / "tree"
    tree.mkdir(parents=True)
    # workbench/commands and workbench/templates are symbolic links, which tar keeps.
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return Version(tree, scratch)
