"""Which step is the best, what the report says of it, and where `--step best` leads."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.cli import call
from tests.folders import add_steps, live_run, resumed
from workbench.errors import WorkbenchError
from workbench.runs import lines
from workbench.runs.best import weights_at
from workbench.runs.checkpoints import prune
from workbench.runs.evaluations import best_step, evaluations_since_best, read_evaluations
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader


def evaluated_run(root, losses, baseline=None):
    """A finished run with an evaluation after each step, and a checkpoint of the last."""
    attempt = live_run(root, steps=len(losses))
    if baseline is not None:
        lines.append(attempt.records, {"kind": "baseline", "step": 0, "eval_loss": baseline})
    add_steps(attempt, [1.0] * len(losses), eval_loss=losses)
    attempt.run.checkpoint(len(losses)).mkdir(parents=True)
    attempt.run.model.mkdir()
    Outcome("finished").write(attempt.outcome)
    return attempt.run


def shown(monkeypatch, capsys, root, *arguments):
    return call(monkeypatch, capsys, root, "runs", *arguments)[1]


def test_the_only_checkpoint_is_not_called_the_best(tmp_path, monkeypatch, capsys):
    run = evaluated_run(tmp_path, [1.65, 1.59, 1.97, 2.11, 2.13], baseline=3.0)
    run.weights(2).mkdir(parents=True)
    report = " ".join(shown(monkeypatch, capsys, tmp_path, "show", "a").split())
    assert "(best)" not in report and "baseline" not in report
    assert "eval loss 3 before step 1 → 2.13 at step 5" in report
    assert "best step 2, with eval loss 1.59 the last step is not the best: it has 2.13" in report
    document = json.loads(shown(monkeypatch, capsys, tmp_path, "show", "a", "--json"))
    assert (document["baseline"], document["best"]) == ({"eval_loss": 3.0}, {"step": 2, "eval_loss": 1.59})
    assert document.pop("metrics")[0]["step"] == 1
    (listed,) = json.loads(shown(monkeypatch, capsys, tmp_path, "list", "--json"))
    assert listed == document
    assert weights_at(run, "best") == weights_at(run, 2) == run.weights(2)
    with pytest.raises(WorkbenchError, match="only the weights of step 2"):
        weights_at(run, "best", needs_optimizer=True)


def test_a_best_step_that_was_not_kept_is_never_replaced_by_another(tmp_path):
    with pytest.raises(WorkbenchError, match="is 2, but its weights were not kept") as caught:
        weights_at(evaluated_run(tmp_path, [1.65, 1.59, 1.97]), "best")
    assert "--step 3, with eval_loss 1.97" in caught.value.fix


def test_a_run_of_the_first_release_has_a_best_step_and_no_baseline():
    run = Run(Path(__file__).with_name("format-1") / "runs/stored")
    assert (RunReader(run).baseline, weights_at(run, "best")) == (None, run.checkpoint(2))


def test_a_baseline_that_no_step_beats_is_named(tmp_path, monkeypatch, capsys):
    run = evaluated_run(tmp_path, [2.5, 2.0], baseline=1.5)
    assert weights_at(run, "best") == run.model
    report = shown(monkeypatch, capsys, tmp_path, "show", "a")
    assert "no step beat the baseline, which has 1.5" in report and "not the best" not in report


@pytest.mark.parametrize(
    ("losses", "baseline", "is_labelled", "remark"),
    [
        ([2.5, 2.0], 3.0, True, "best step 2, with eval loss 2 "),
        ([2.5, 2.0], 1.5, False, "no step beat the baseline"),
        ([2.0], 3.0, False, "no other step was evaluated"),
        ([2.0, 2.0], 3.0, False, "the last step is as good"),
    ],
)
def test_a_checkpoint_is_labelled_best_only_if_it_beat_something(
    tmp_path, monkeypatch, capsys, losses, baseline, is_labelled, remark
):
    evaluated_run(tmp_path, losses, baseline)
    report = " ".join(shown(monkeypatch, capsys, tmp_path, "show", "a").split())
    assert ("(best)" in report, remark in report) == (is_labelled, True)


def test_a_diverged_step_is_not_the_best_whatever_it_scores(tmp_path):
    evaluations = {1: {"eval_loss": math.nan, "eval_exact": 0.5}, 2: {"eval_loss": 9.0, "eval_exact": 0.0}}
    assert best_step(evaluations, "eval_exact") == 2
    with pytest.raises(WorkbenchError, match="has no best step"):
        weights_at(evaluated_run(tmp_path, [math.nan, math.inf], baseline=1.0), "best")


def test_between_equal_scores_the_lower_loss_is_the_best_but_restarts_no_patience():
    losses_and_scores = [(9.0, 0.0), (3.0, 0.0), (1.0, 0.0), (1.0, 0.0), (2.0, 0.0)]
    evaluations = {
        step: {"eval_loss": loss, "eval_exact": score} for step, (loss, score) in enumerate(losses_and_scores)
    }
    assert best_step(evaluations, "eval_exact") == 2
    assert evaluations_since_best(evaluations, "eval_exact", lambda step: True) == 3
    evaluations[5] = {"eval_loss": 5.0, "eval_exact": 0.1}
    assert best_step(evaluations, "eval_exact") == 5
    assert evaluations_since_best(evaluations, "eval_exact", lambda step: True) == 0


def test_the_json_has_the_size_of_the_models_and_checkpoints(tmp_path, monkeypatch, capsys):
    run = evaluated_run(tmp_path, [1.0, 2.0])
    run.weights(1).mkdir(parents=True)
    for folder, size in {run.model: 100, run.weights(1): 20, run.checkpoint(2): 3}.items():
        (folder / "weights").write_bytes(bytes(size))
    (listed,) = json.loads(shown(monkeypatch, capsys, tmp_path, "list", "--json"))
    assert listed["saved_bytes"] == 123


def test_patience_counts_as_a_running_counter_does():
    rng = random.Random(0)
    for _ in range(200):
        evaluations, lowest, count = {0: {"eval_loss": 0.0}}, math.inf, 0
        for step in range(1, 15):
            loss = rng.choice([1.0, 2.0, 3.0, 4.0, 5.0, math.nan])
            evaluations[step] = {"eval_loss": loss}  # an odd step is evaluated on request
            if step % 2 == 0:
                lowest, count = (loss, 0) if loss < lowest else (lowest, count + 1)
            assert evaluations_since_best(evaluations, "eval_loss", lambda step: step % 2 == 0) == count


def test_a_resume_forgets_the_evaluations_that_it_repeats(tmp_path):
    first = live_run(tmp_path)
    run = first.run
    lines.append(first.records, {"kind": "baseline", "step": 0, "eval_loss": 9.0})
    add_steps(first, [1.0] * 4, eval_loss=[3.0, 4.0, 2.0, 1.0])
    for folder in (run.weights(1), run.checkpoint(2), run.weights(3), run.weights(4)):
        folder.mkdir(parents=True)
    prune(run, 0)
    reader = RunReader(run)
    assert (reader.best["step"], list(run.kept_weights())) == (4, [1, 4])
    second = resumed(first, 2)
    prune(run, 0)
    reader.poll()
    assert (reader.best["step"], list(run.kept_weights()), reader.baseline) == (1, [1], {"eval_loss": 9.0})
    assert read_evaluations(run) == reader.evaluations
    replace(Job.read(second), start_step=0).write(second)
    assert read_evaluations(run) == RunReader(run).evaluations == {}
