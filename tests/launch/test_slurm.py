import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.cli import call
from tests.projects import project_at, write_project
from workbench.commands.common.options import overrides
from workbench.config.project import build, read_document
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.launch.cluster import Cluster
from workbench.launch.slurm import render_script

AWKWARD = 'it\'s "a" $(touch x) `touch y` \\ {{ é }} #;'


def srun_arguments(script, folder, **env):
    """What the script hands to srun, here a program that prints its arguments."""
    (folder / "srun").write_text(
        f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\nsys.exit(7)"
    )
    (folder / "srun").chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", **env}
    result = subprocess.run(["bash"], input=script, env=env, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 7, result.stderr
    return json.loads(result.stdout)


def test_every_value_arrives_as_it_was_written(tmp_path):
    root = write_project(tmp_path / AWKWARD)
    project = project_at(
        root, {"model": AWKWARD, "data.train": AWKWARD, "launch.slurm": {"comment": AWKWARD}}
    )
    script = render_script(project, "a", 2, None)
    directives = [shlex.split(line[8:]) for line in script.splitlines() if line.startswith("#SBATCH")]
    assert [f"--comment={AWKWARD}"] in directives
    assert [f"--chdir={root}"] in directives

    arguments = srun_arguments(script, tmp_path)
    assignments = [value for flag, value in zip(arguments, arguments[1:], strict=False) if flag == "--set"]  # noqa: RUF007
    (root / "wb.yaml").write_text("seed: 5\ntrain: {lr: 1}")
    assert build(root, read_document(root), overrides(assignments)).settings == project.settings
    assert not [*tmp_path.rglob("x"), *tmp_path.rglob("y")]


def test_an_unnamed_run_is_named_after_its_job(tmp_path):
    script = render_script(project_at(tmp_path), None, 1, None)
    assert "sft-job12" in srun_arguments(script, tmp_path, SLURM_JOB_ID="12")


def test_only_a_requeued_job_resumes(tmp_path):
    root = write_project(tmp_path / "project")
    script = render_script(project_at(root), "a", 1, None)
    assert "--resume" not in srun_arguments(script, tmp_path, SLURM_RESTART_COUNT="1")
    (root / "runs/a").mkdir(parents=True)
    (root / "runs/a/run.json").touch()
    assert "--resume" not in srun_arguments(script, tmp_path)
    assert "--resume" in srun_arguments(script, tmp_path, SLURM_RESTART_COUNT="1")


@pytest.mark.parametrize("options", [{"time": "1\nrm x"}, {"a b": "c"}, {"nodes": 2}, {"signal": "USR2@5"}])
def test_options_that_would_break_the_script_are_refused(tmp_path, options):
    with pytest.raises(WorkbenchError, match=r"launch\.slurm"):
        render_script(project_at(tmp_path, {"launch.slurm": options}), "a", 1, None)


@pytest.mark.parametrize(
    ("option", "fix"),
    [("nodes", "--nnodes"), ("chdir", "project's folder"), ("array", "--name"), ("--time", "leading --")],
)
def test_a_refused_option_gets_its_own_fix(tmp_path, option, fix):
    with pytest.raises(WorkbenchError) as raised:
        render_script(project_at(tmp_path, {"launch.slurm": {option: 2}}), "a", 1, None)
    assert fix in raised.value.fix


def test_printing_makes_no_run(root, monkeypatch, capsys):
    code, out, _ = call(monkeypatch, capsys, root, "train", "--slurm", "--print", "--nnodes", 4)
    assert (code, out.startswith("#!/bin/bash\n"), '--nodes="4"' in out) == (0, True, True)
    assert not (root / "runs").exists()


def test_slurms_variables_place_the_node(monkeypatch):
    monkeypatch.setenv("SLURM_NNODES", "4")
    monkeypatch.setenv("SLURM_NODEID", "3")
    assert Cluster.find(None, None, None) == Cluster(4, 3)
    assert Cluster.find(1, None, None) == Cluster()
    with pytest.raises(WorkbenchError, match="no node 3 among 2"):
        Cluster.find(2, None, None)


@pytest.mark.parametrize(("given", "passed_on"), [({}, "unset"), ({"SLURM_CPUS_PER_TASK": "64"}, "64")])
def test_srun_is_never_held_to_fewer_cpus_than_the_job_has(tmp_path, given, passed_on):
    (tmp_path / "srun").write_text('#!/bin/bash\necho "${SRUN_CPUS_PER_TASK-unset}"')
    (tmp_path / "srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **given}
    script = render_script(project_at(tmp_path), "a", 1, None)
    result = subprocess.run(["bash"], input=script, env=env, capture_output=True, text=True)
    assert result.stdout.strip() == passed_on


@pytest.mark.parametrize(
    ("options", "is_added"),
    [
        ({"gpus-per-node": 8}, True),
        ({"gres": "tmp:10G,gpu:a100:8"}, True),
        ({"gpus-per-node": 8, "cpus-per-task": 64}, False),
        ({"gpus": 8, "exclusive": True}, False),
        ({"gres": "tmp:10G"}, False),
    ],
)
def test_a_job_that_asks_for_gpus_gets_cpus_for_them(tmp_path, options, is_added):
    script = render_script(project_at(tmp_path, {"launch.slurm": options}), "a", 1, None)
    assert ('--cpus-per-gpu="4"' in script) == is_added


def test_the_login_nodes_hardware_is_neither_described_nor_a_reason_to_refuse(root, monkeypatch, capsys):
    login = Hardware(("old",), frozenset({"fp32"}), gpu_memory=1, host_memory=1, mismatch=("too old", ""))
    monkeypatch.setattr("workbench.launch.prepare.detect", lambda: login)
    flags = ["--dtype=bf16", "--nproc=4", "--set=launch.slurm={gpus-per-node: 4}"]
    code, _, err = call(monkeypatch, capsys, root, "train", "--slurm", "--print", *flags)
    assert code == 0, err
    assert "when the job starts" in " ".join(err.split())
    assert "warning" not in err and "emulated" not in err
