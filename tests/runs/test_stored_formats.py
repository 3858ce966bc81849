"""What users stored must keep opening.

The `format-1*` folders are real projects less their weights. Never regenerate them.
"""

import shutil
from pathlib import Path

from tests.projects import project_at
from tests.tui.driving import drive
from workbench.commands.starting import Start
from workbench.config import starter
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model
from workbench.runs import step_files
from workbench.runs.checkpoints import best
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.runs.requests import rate_changes
from workbench.runs.tensor_history import TensorHistory

STORED = Path(__file__).with_name("format-1")
GRPO = Run(Path(__file__).with_name("format-1-grpo") / "runs/stored")
"""It has the files and keys that format 1 gained later. It was asked to save and to change its rate."""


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


def test_post_training_steps_requests_and_checkpoints_are_read_exactly():
    reader = RunReader(GRPO)
    assert (reader.status, reader.step, best(GRPO)) == ("finished", 2, 2)
    assert reader.metrics[1] == {
        "step": 2, "loss": -0.05726045370101929, "lr": 0.0005, "grad_norm": 2.061671733856201, "tokens": 198,
        "seconds": 0.15491156200005207, "skipped": False, "time": 1798224153.6047237,
        "phases": {
            "data": 0.009121, "rollout": 0.074117, "forward": 0.014156, "backward": 0.028107,
            "optimizer": 0.005373, "statistics": 0.023994,
        },
        "reward": 0.375, "kl": 0.05160701274871826, "entropy": 5.551252317428589, "clipped": 0, "ratio": 1,
        "length": 3.75, "finished": 0.125, "no_signal": 0,
        "eval_loss": -0.5093433856964111, "eval_reward": 0.5, "eval_kl": -0.18686771392822266,
        "eval_length": 4, "eval_finished": 0,
    }  # fmt: skip
    assert [(done["step"], done["action"]) for done in reader.requests] == [(1, "set-lr"), (1, "save")]
    assert [(change["step"], change["value"]) for change in rate_changes(GRPO)] == [(1, 0.0005)]
    assert reader.saves == [{"step": 1}, {"step": 2}]


def test_rows_samples_and_updates_are_read_exactly():
    reader = RunReader(GRPO)
    (rows,) = step_files.at(reader, "rows", 2)
    assert rows == {
        "step": 2, "index": [0, 5], "file": ["data/prompts.jsonl"] * 2, "line": [1, 7],
        "loss": [-0.12313301648412432, 0.0003780387341976166], "tokens": [21, 21], "reward": [0.5, 0.25],
    }  # fmt: skip
    assert [(record["kind"], record["samples"][1]) for record in step_files.at(reader, "samples", 1)] == [
        ("rollout", {"prompt": "What is 4 plus 3?", "answer": "\ufffd1o\ufffd", "reward": 1}),
        ("fixed", {"prompt": "What is 15 plus 20?", "answer": "d\x1eio"}),
    ]
    tensors = TensorHistory(reader).read()
    assert (tensors.names[0], tensors.steps.tolist()) == ("model.embed_tokens.weight", [1, 2])
    assert tensors["grad_norm"][:, 0].tolist() == [1.3404962497366142, 1.0448016966525424]
    assert tensors["update_ratio"][:, 0].tolist() == [0.019539171203204066, 0.008366939051054019]


def test_the_dashboard_shows_the_stored_rows_samples_and_load():
    async def script(user):
        await user.after("enter", "0.25 0.000378 21 data/prompts.jsonl:7", "token cache is gone")
        await user.after("escape 5", "What is 1 plus 5? dioi")
        await user.after("6", "49.9 ms 46%", "6.9 of 23.5 GiB", "rank 0 78% of a core · 0.33 GiB")

    drive(script, GRPO.attempts()[0], size=(100, 40))
