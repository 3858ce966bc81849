"""What users stored must keep opening. `format-1` is a real project less its weights; never regenerate it."""

import shutil
from pathlib import Path

from tests.projects import project_at
from workbench.commands.starting import Start
from workbench.config import starter
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model
from workbench.runs.checkpoints import best
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader

STORED = Path(__file__).with_name("format-1")


def test_a_run_of_format_1_opens_whole():
    reader = RunReader(Run(STORED / "runs/stored"))
    assert (reader.status, reader.summary()["dtype"], best(reader.run)) == ("finished", "fp16", 2)
    assert [entry["loss"] for entry in reader.metrics] == [5.602079246076233, 5.2639111328125]
    step, tensors = reader.parameters()
    assert (step, len(tensors)) == (2, 21)


def test_it_would_resume_with_the_same_settings_tokens_and_order(tmp_path):
    root = shutil.copytree(STORED, tmp_path / "project")
    (root / "data").mkdir()
    (root / "data/train.jsonl").write_text(starter.conversations())
    reader = RunReader(Run(root / "runs/stored"))
    start = Start.of([], None, str(reader.run.path))
    project = start.project
    assert (start.changes, project.settings.train.lr) == ([], project_at(root).settings.train.lr)
    dataset = prepare(project, locate_model(project))
    assert dataset.manifest["fingerprint"] == reader.job.data["fingerprint"]
    tokens = [sum(len(dataset.train[index].input_ids) for index in dataset.batch(step)) for step in (1, 2)]
    assert tokens == [entry["tokens"] for entry in reader.metrics]
