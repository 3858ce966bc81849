"""What the `eval` section is refused for, at a launch and at a resume."""

import re
from dataclasses import replace

import pytest

from tests.projects import create, project_at, write_project
from workbench.errors import WorkbenchError
from workbench.launch.preflight import check_settings
from workbench.launch.resume.settings import accept_changes, resumed_project
from workbench.runs.job import Job

EXACT = {"eval.metrics": "exact"}
SAMPLING = {"objective": "grpo", "grpo.rewards": {"pattern": "a"}}
REFUSED = {
    "eval.metrics: a reward model writes no": EXACT | {"objective": "reward"},
    "eval.metrics: plain text has no prompts": EXACT | {"objective": "pretrain"},
    "eval.metrics: text.txt is plain text": EXACT | {"data.train": "text.txt", "data.block_size": 8},
    "eval.metrics: there are no held-out rows": EXACT | {"data.eval_fraction": 0},
    "prompts.jsonl:1: has no reference answer": EXACT | SAMPLING | {"data.eval": "prompts.jsonl"},
    "eval.metrics: there is no file gone.py": {"eval.metrics": "gone.py:f"},
    "s.py defines no function g": {"eval.metrics": "s.py:g"},
    "s.py:f: is given no `answer`": {"eval.metrics": "s.py:f"},
    "name n to one metric only": {"eval.metrics": [{"pattern": text, "name": "n"} for text in "ab"]},
    "eval.best_by: number is neither.*choose from: loss, exact": EXACT | {"eval.best_by": "number"},
    "eval.best_by: .*Did you mean exact": EXACT | {"eval.best_by": "eval_exact"},
    "eval.patience: there are no held-out rows": {"eval.patience": 2, "data.eval_fraction": 0},
    "eval.patience: it counts evaluations": {"eval.patience": 2, "train.eval_every": 0},
    "eval.every: .*train.eval_every": {"eval.every": 5},
    "eval: .*data.eval": {"eval": "test.jsonl"},
}  # fmt: skip


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("eval"))
    (root / "text.txt").write_text("Some words. " * 40)
    (root / "prompts.jsonl").write_text('{"prompt": "Why?"}\n')
    (root / "s.py").write_text("def f(*, answer): ...\ndef size(completion): return len(completion)")
    return root


@pytest.mark.parametrize("message", REFUSED)
def test_a_launch_is_refused_before_a_run_is_made(root, message):
    with pytest.raises(WorkbenchError) as raised:
        create(project_at(root, REFUSED[message]), "refused")
    assert re.search(message, f"{raised.value} {raised.value.fix}")
    assert not (root / "runs/refused").exists()


@pytest.mark.parametrize("changes", [{"eval.metrics": "math"}, SAMPLING | {"grpo.rewards": "math"}])
def test_math_names_its_missing_extra(root, changes, monkeypatch):
    monkeypatch.setattr("workbench.scoring.checks.find_spec", lambda name: None)
    with pytest.raises(WorkbenchError, match="not installed") as raised:
        check_settings(project_at(root, changes))
    assert "pip install math-verify" in raised.value.fix


def test_a_launch_warns_of_references_that_nothing_can_match_and_digests_the_scorers_file(root):
    project = project_at(root, {"eval.metrics": ["json", "s.py:size"], "data.eval": "data/train.jsonl"})
    job = Job.read(create(project, "warned"))
    assert [
        note
        for note in job.notes
        if "train.jsonl:1: the reference is not JSON" in note and "24 of 24" in note
    ]
    assert "s.py" in job.extras["files"]


def test_only_held_out_prompts_need_a_reference_and_only_for_a_check_that_compares(root):
    prompts = SAMPLING | {"data.train": "prompts.jsonl"}
    create(project_at(root, prompts | EXACT | {"data.eval": "data/train.jsonl"}), "held-out")
    create(project_at(root, prompts | {"eval.metrics": "json_valid", "data.eval": "prompts.jsonl"}), "valid")
    assert (root / "runs/held-out").is_dir() and (root / "runs/valid").is_dir()


@pytest.fixture(scope="module")
def job(root):
    return Job.read(create(project_at(root), "earlier"))


BY_PATTERN = {"eval.metrics": [{"pattern": "a"}], "eval.best_by": "pattern"}


@pytest.mark.parametrize(
    ("before", "change", "may_resume"),
    [
        ({}, EXACT | {"eval.max_new_tokens": 9, "eval.patience": 2}, True),
        (EXACT, {"eval.best_by": "exact"}, False),
        (BY_PATTERN, {"eval.metrics": ["exact", {"pattern": "a"}, {"pattern": "b"}]}, True),
        (BY_PATTERN, {"eval.metrics": [{"pattern": "b"}, {"pattern": "a"}]}, False),
        (BY_PATTERN, {"eval.max_new_tokens": 9}, False),
    ],
)
def test_only_a_fork_may_change_what_the_best_step_is_chosen_by(root, job, before, change, may_resume):
    job = replace(job, settings=project_at(root, before).settings.model_dump())
    project = project_at(root, before | change)
    assert len(accept_changes(project, job, is_fork=True, has_checkpoint=True)[1]) == len(change)
    if may_resume:
        assert len(accept_changes(project, job, is_fork=False, has_checkpoint=True)[1]) == len(change)
    else:
        with pytest.raises(WorkbenchError, match=next(iter(change))) as raised:
            accept_changes(project, job, is_fork=False, has_checkpoint=True)
        assert "forks the run" in raised.value.fix


@pytest.mark.parametrize("edit", [{}, EXACT])
def test_a_run_that_recorded_no_eval_section_resumes_and_may_gain_metrics(root, job, edit):
    recorded = {key: value for key, value in job.settings.items() if key != "eval"}
    job = replace(job, settings=recorded, file_settings=recorded)
    project, remarks = resumed_project(root, job, project_at(root, edit).settings, [], None)
    project, changes = accept_changes(project, job, is_fork=False, has_checkpoint=True)
    assert [finding.where for finding in [*remarks, *changes]] == list(edit)
    assert project.settings.eval.score_names == list(edit.values())
