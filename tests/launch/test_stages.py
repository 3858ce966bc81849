"""What a pipeline skips, resumes and refuses, and how it goes on. None of it needs a worker."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli import call
from tests.launch.live import until
from tests.launch.test_resume_rules import add_checkpoint, begin, edit
from tests.launch.test_slurm import AWKWARD, srun_arguments
from tests.projects import SETTINGS, project_at
from workbench.commands import staging
from workbench.config.document import dump
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.launch.pipeline import runner
from workbench.launch.pipeline.stage import errors_of_stage
from workbench.launch.pipeline.state import Pipeline
from workbench.models.locate import locate_model
from workbench.runs import lines
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.runs.outcome import Outcome

STAGES = """\
stages:
  one:
    data: {slice: [0, 0.5]}
  two:
    model: run:one
    data: {slice: [0.5, 1]}
    train:
      lr: 0.001
"""


@pytest.fixture
def wb(root, monkeypatch, capsys):
    """`wb`, with this process standing in for each supervisor and pipeline runner."""
    (root / "wb.yaml").write_text(STAGES + (root / "wb.yaml").read_text())
    monkeypatch.setattr(staging, "start_supervisor", lambda *_: None)
    monkeypatch.setattr(staging, "start_runner", lambda *_: None)
    monkeypatch.setattr(runner, "start_supervisor", lambda *_: None)
    monkeypatch.setattr(runner, "stop_on_signals", lambda _: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("workbench.launch.pipeline.state.ENDING_SECONDS", 0)
    return lambda *arguments: call(monkeypatch, capsys, root, *arguments)


def end(root, name, status="finished", pipeline="a"):
    run = Run(root / "runs" / name)
    attempt = run.attempts()[-1]
    attempt.records.write_text(
        json.dumps(
            {
                "kind": "step",
                "step": 1,
                "loss": 1.0,
                "lr": 0.1,
                "grad_norm": 1.0,
                "tokens": 9,
                "seconds": 1.0,
                "skipped": False,
                "time": run.created() + 0.001,
            }
        )
        + "\n"
    )
    if not run.checkpoints():
        add_checkpoint(run, 1)
    if status == "finished":
        shutil.copytree(locate_model(project_at(root)), run.model)
    Outcome(status).write(attempt.outcome)
    if pipeline:
        Outcome(status).write(Pipeline(root, pipeline).folder.outcome)


def started(wb, *arguments):
    code, out, err = wb("train", "--detach", "--json", *arguments)
    assert code == 0, err
    return json.loads(out) | {"stderr": err}


def refused(wb, *arguments):
    code, _, err = wb("train", "--detach", *arguments)
    assert code == 2, err
    return err


@pytest.fixture
def halfway(root, wb):
    """Stage one has finished, and stage two was stopped."""
    for stage, status in (("one", "finished"), ("two", "stopped")):
        assert started(wb, "--name", "a")["name"] == f"a-{stage}"
        end(root, f"a-{stage}", status)


def test_the_command_line_beats_the_stage_which_beats_the_file(wb):
    def lr(*arguments):
        return float(wb("config", "get", "train.lr", *arguments)[1])

    assert [lr(), lr("--stage", "one"), lr("--stage", "two")] == [0.003, 0.003, 0.001]
    assert lr("--stage", "two", "--set", "train.lr=0.5") == 0.5
    assert lr("--stage", "two", "--set", "stages.two.train.lr=0.25") == 0.25
    assert wb("config", "get", "train.batch_size", "--stage", "two")[1] == "4\n"
    assert wb("config", "set", "train.lr", "0.1")[0] == 0
    assert [lr("--stage", "one"), lr("--stage", "two")] == [0.1, 0.001]
    assert json.loads(wb("data", "stats", "--json", "--stage", "two")[1])["train_examples"] == 11


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("lr: 0.001", "lrr: 0.001", "wb.yaml:8: train.lrr: unknown key"),
        ("[0.5, 1]", "[1, 0.5]", "wb.yaml:6: data.slice"),
        ("[0.5, 1]", "[0.5, 1], train: gone.jsonl", "stage two: wb.yaml:6: data.train: there is no file"),
        ("run:one", "run:two", "wb.yaml:5: model: stage two does not come before"),
        ("run:one", "run:onr", "Did you mean run:one?"),
        ("  one:\n", "  one:\n    objective: reward\n", "does not make a model that writes text"),
        (
            "model: run:one",
            "objective: ppo\n    ppo: {reward_model: run:one}",
            "does not make a reward model",
        ),
        ("  two:", "  t/o:", "wb.yaml:4: stages.t/o: cannot name a stage"),
        ("model: run:one", "stages: {}", "no stages of its own"),
        (
            "model: run:one",
            "deepspeed: {zero_stage: 0, offload: all}",
            "stage two: wb.yaml:5: deepspeed.offload",
        ),
    ],
)
def test_an_error_in_a_later_stage_starts_nothing(root, wb, old, new, expected):
    edit(root, old, new)
    assert expected in refused(wb)
    assert not (root / "runs").exists()


def test_config_set_checks_every_stage(root, wb):
    before = (root / "wb.yaml").read_text()
    assert wb("config", "set", "stages.two.train.lr", "-1")[0] == 2
    assert wb("config", "set", "stages.one.model", "run:two")[0] == 2
    assert (root / "wb.yaml").read_text() == before


@pytest.mark.parametrize(
    "again", ["--name a", "--resume a", "--resume a-two", "--resume latest", "--name a --stage two"]
)
def test_again_it_skips_the_finished_stage_and_resumes_the_broken_one(root, wb, halfway, again):
    report = started(wb, *again.split())
    first, second = (Run(root / "runs" / name).attempts() for name in ("a-one", "a-two"))
    assert (report["name"], len(first), len(second), Job.read(second[-1]).start_step) == ("a-two", 1, 2, 1)
    assert Job.read(second[-1]).model == str(root / "runs/a-one/model")


def test_with_no_name_it_is_the_same_pipeline_and_cannot_run_twice(root, wb):
    assert started(wb)["name"] == "pipeline-one"
    assert "this pipeline is running" in refused(wb)
    end(root, "pipeline-one", pipeline="pipeline")
    assert started(wb)["name"] == "pipeline-two"
    end(root, "pipeline-two", pipeline="pipeline")
    report = started(wb)
    assert (report["name"], report["status"], "Nothing is left" in report["stderr"]) == (
        "pipeline-two",
        "finished",
        True,
    )


def test_a_finished_stage_that_has_changed_is_not_passed_over(root, wb, halfway):
    assert "a-one has finished, but since then\n  --set: seed was 0" in refused(
        wb, "--name=a", "--set=seed=1"
    )
    data = root / "data/train.jsonl"
    data.write_text(data.read_text().replace("q3", "q4", 1))
    assert "stage one: a-one has finished, but since then\n  data.train" in refused(wb, "--name=a")


def test_a_typo_that_a_stage_was_trained_with_does_not_stop_it_from_going_on(root, wb, halfway):
    typo, trained = (
        "--set=stages.two.deepspeed.overrides.steps_per_prnt=5",
        root / "runs/a-two/deepspeed.json",
    )
    assert "steps_per_print" in refused(wb, "--name=a", typo)
    trained.write_text(json.dumps(json.loads(trained.read_text()) | {"steps_per_prnt": 5}))
    assert started(wb, "--name=a", typo)["name"] == "a-two"


def test_a_stage_is_not_resumed_on_top_of_another_first_stage(root, wb, halfway):
    shutil.rmtree(root / "runs/a-one")
    assert "stage one, whose model this stage uses, has been or will be trained again" in refused(
        wb, "--name=a"
    )
    assert "has not finished" in refused(wb, "--name=b", "--stage=two")
    started(wb, "--name=a", "--stage=one")
    end(root, "a-one")
    assert "stage one, whose model this stage uses" in refused(wb, "--name=a")


def test_a_fork_keeps_the_finished_stages_that_have_not_changed(root, wb, halfway):
    edit(root, "0.001", "0.002")
    assert "a-two is under way" in refused(wb, "--name=a")
    settings = started(wb, "--resume=a", "--name=b")["settings"]
    assert (settings["model"], settings["train"]["lr"]) == ("run:a-one", 0.002)
    end(root, "b-two", "stopped", pipeline="b")
    assert started(wb, "--name=b")["name"] == "b-two"
    assert started(wb, "--resume=a", "--name=c", "--set=seed=1")["name"] == "c-one"


def test_a_stages_run_forks_on_its_own_with_the_stages_settings(root, wb, halfway):
    edit(root, "lr: 0.001", "lr: 0.002")
    attempt = begin(root, resume="a-two", name="b")
    Outcome("stopped").write(attempt.outcome)
    job = Job.read(begin(root, resume="b"))
    assert (job.settings["train"]["lr"], job.settings["model"], job.start_step) == (0.002, "run:a-one", 1)


def test_resume_keeps_the_command_line_and_survives_a_typo(root, wb):
    started(wb, "--name=a", "--steps=7")
    end(root, "a-one")
    assert "train.steps was 7" in refused(wb, "--name=a")
    (root / "wb.yaml").write_text("trian: [")
    report = started(wb, "--resume=a")
    assert (report["name"], report["steps"], "its copy" in report["stderr"]) == ("a-two", 7, True)


def test_a_model_on_the_command_line_is_seen_to_cut_the_chain(wb):
    assert "starts from tiny, not from stage one" in started(wb, "--model=tiny")["stderr"]


def test_a_slurm_job_runs_the_stages_as_they_were_submitted(root, wb, tmp_path):
    code, script, _ = wb(
        "train", "--slurm", "--print", "--steps=3", f"--set=samples.prompts={json.dumps([AWKWARD])}"
    )
    assert (code, (root / "runs").exists()) == (0, False)
    edit(root, "lr: 0.003", "lr: 0.5")
    arguments = srun_arguments(script, tmp_path)
    settings = started(wb, *arguments[arguments.index("--pipeline") :])["settings"]
    assert (settings["train"]["lr"], settings["train"]["steps"], settings["samples"]["prompts"]) == (
        0.003,
        3,
        [AWKWARD],
    )


def run_pipeline(root, node=0):
    folder = Pipeline(root, "a").folder
    runner.PipelineRunner(folder, node).run()
    return Outcome.read(folder.outcome)


@pytest.mark.parametrize(("status", "ending"), [("failed", "failed"), ("finished", "stopped")])
def test_no_stage_follows_a_failure_or_a_stop_in_the_last_step(root, wb, status, ending):
    started(wb, "--name=a")
    Run(root / "runs/a-one").attempts()[0].request("stop").touch()
    end(root, "a-one", status, pipeline=None)
    assert (run_pipeline(root).status, (root / "runs/a-two").exists()) == (ending, False)


def test_a_stop_of_the_pipeline_reaches_the_live_stage(root, wb):
    started(wb, "--name=a")
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(run_pipeline, root)
        Pipeline(root, "a").folder.request("stop").touch()
        try:
            until(Run(root / "runs/a-one").attempts()[0].request("stop").exists, seconds=20)
        finally:
            end(root, "a-one", "stopped", pipeline=None)
    assert outcome.result().status == "stopped"


def test_a_stage_that_cannot_start_leaves_the_reason(root, wb):
    started(wb, "--name=a")
    end(root, "a-one", pipeline=None)
    (root / "data/train.jsonl").unlink()
    outcome = run_pipeline(root)
    assert (outcome.status, "stage two: data.train: there is no file" in outcome.error) == ("failed", True)


def test_rows_added_between_stages_do_not_make_slices_overlap(root, wb):
    started(wb, "--name=a")
    end(root, "a-one", pipeline=None)
    with (root / "data/train.jsonl").open("a") as data:
        data.write('{"prompt": "a", "completion": "b"}')
    folder = Pipeline(root, "a").folder
    runner.PipelineRunner(folder, 0).launch_stage("two")
    assert "would overlap" in Outcome.read(folder.outcome).error
    assert not (root / "runs/a-two").exists()


def test_a_misspelt_stage_on_the_command_line_adds_none(wb):
    assert "Did you mean two?" in refused(wb, "--set=stages.twoo.train.lr=1")
    assert "Did you mean two?" in refused(wb, "--stage=twoo")


def test_another_node_joins_each_stage_as_it_was_launched(root, wb, monkeypatch):
    started(wb, "--name=a", "--nnodes=2", "--node-rank=0")
    end(root, "a-one", pipeline=None)
    edit(root, "0.001", "0.5")
    runner.PipelineRunner(Pipeline(root, "a").folder, 0).launch_stage("two")
    joined = []
    monkeypatch.setattr(runner, "start_supervisor", lambda *given: (joined.append(given), end(root, "a-two")))
    run_pipeline(root, node=1)
    ((attempt, node),) = joined
    job = Job.read(attempt)
    assert (attempt.run.name, node, job.nodes, job.settings["train"]["lr"]) == ("a-two", 1, 2, 0.001)


def test_changed_data_stops_a_stage_that_is_under_way(root, wb):
    started(wb, "--name=a")
    end(root, "a-one", "stopped")
    data = root / "data/train.jsonl"
    data.write_text(data.read_text().replace("q3", "q4", 1))
    assert "stage one: a-one is under way, but since then\n  data.train" in refused(wb, "--name=a")


def test_a_finished_stage_whose_model_was_deleted_is_not_called_unfinished(root, wb):
    started(wb, "--name=a")
    end(root, "a-one")
    shutil.rmtree(root / "runs/a-one/model")
    assert f"{root / 'runs/a-one/model'} is missing" in refused(wb, "--name=a")


def test_a_stage_whose_checkpoints_were_deleted_does_not_start_over(root, wb, halfway):
    lines.append(Run(root / "runs/a-two").attempts()[-1].records, {"kind": "checkpoint", "step": 1})
    shutil.rmtree(root / "runs/a-two/checkpoints")
    assert "stage two: a-two: its checkpoints have been deleted" in refused(wb, "--name=a")


def test_a_reward_model_that_is_still_to_be_trained_has_a_stand_in(root, wb):
    pairs = [{"prompt": f"q{index}", "chosen": "yes", "rejected": "no"} for index in range(24)]
    (root / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    stages = {
        "scorer": {"objective": "reward"},
        "policy": {"objective": "grpo", "grpo": {"reward_model": "run:scorer"}},
    }
    (root / "wb.yaml").write_text(dump(SETTINGS | {"data": {"train": "pairs.jsonl"}, "stages": stages}))
    assert "Stage policy will follow as a-policy" in started(wb, "--name=a")["stderr"]


def test_each_stage_is_rendered_and_built_once_when_it_is_checked_and_when_it_starts(root, wb, counts):
    started(wb, "--name=a")
    assert counts.take() == {"render": ["one", "two"], "Job": 2}
    end(root, "a-one", "stopped")
    started(wb, "--name=a")
    assert counts.take() == {"render": ["one", "two"], "Job": 2}
    end(root, "a-one", pipeline=None)
    runner.PipelineRunner(Pipeline(root, "a").folder, 0).launch_stage("two")
    assert counts.take() == {"render": ["two"], "Job": 1}
    end(root, "a-two", "stopped")
    started(wb, "--name=a")  # the finished stage is only compared, which needs no Job
    assert counts.take() == {"render": ["one", "two"], "Job": 1}


def test_an_error_of_a_stage_keeps_its_code_and_place():
    place = Place("train.lr", "wb.yaml", 3)
    with pytest.raises(WorkbenchError) as raised, errors_of_stage("first"):
        raise WorkbenchError("is wrong", where=place, code="some-code")
    assert str(raised.value) == "stage first: wb.yaml:3: train.lr: is wrong"
    assert [(finding.place, finding.code) for finding in raised.value.findings] == [(place, "some-code")]
