"""A new row in the table of objectives, with a frozen language model that a setting names, needs no edit."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.launch.test_resume_rules import add_checkpoint, begin
from tests.projects import project_at
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.objectives import OBJECTIVES, Refusal, Role
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome

# The schema is fixed at import, so the row borrows an objective's name and a path setting of its section.
TEACHER = Role(
    name="teacher", head="lm", is_trained=False, setting="pretrain_data", starts_from=None, is_needed=bool
)
KEY = "ppo.pretrain_data"


@pytest.fixture
def distilling(root, monkeypatch):
    refusal = Refusal(
        applies=lambda settings: settings.seed == 13, key="seed", why="unlucky", fix="Avoid it."
    )
    row = replace(OBJECTIVES["sft"], section="ppo", roles=(TEACHER,), refusals=(refusal,))
    monkeypatch.setitem(OBJECTIVES, "sft", row)
    return Path(shutil.copytree(locate_model(project_at(root)), root / "teacher"))


def stop(attempt):
    add_checkpoint(attempt.run, 1)
    Outcome("stopped").write(attempt.outcome)


def test_the_role_is_located_and_its_weights_may_not_change(root, distilling):
    attempt = begin(root, f"{KEY}=teacher", name="a")
    job = Job.read(attempt)
    assert (job.model_of(TEACHER), list(job.extras["frozen"])) == (str(distilling), [KEY])
    stop(attempt)
    assert Job.read(begin(root, resume="a", name="b")).start_step == 1
    shutil.copy(Path(locate_model(project_at(root, {"seed": 1}))) / "model.safetensors", distilling)
    with pytest.raises(WorkbenchError, match=f"{KEY}: its weights are not those"):
        begin(root, resume="a")


def test_the_roles_head_and_the_rows_refusals_are_checked(root, distilling):
    with pytest.raises(WorkbenchError, match="seed: unlucky"):
        begin(root, f"{KEY}=teacher", "seed=13")
    config = distilling / "config.json"
    config.write_text(config.read_text().replace("CausalLM", "SequenceClassification"))
    with pytest.raises(WorkbenchError, match=f"{KEY}: teacher scores text") as caught:
        begin(root, f"{KEY}=teacher")
    assert "teacher" in caught.value.fix


def test_run_latest_keeps_its_meaning_on_a_resume(root, distilling):
    source = begin(root, f"{KEY}=teacher", name="source")
    shutil.copytree(distilling, source.run.model)
    Outcome("finished").write(source.outcome)
    stop(begin(root, f"{KEY}=run:latest", name="a"))
    assert Job.read(begin(root, resume="a")).model_of(TEACHER) == str(source.run.model)
