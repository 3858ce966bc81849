"""What a resume accepts, reports and refuses. None of it needs a worker."""

import contextlib
import json
import os
import pickle
import shutil
import zipfile
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from tests.cli import call
from tests.folders import add_steps
from tests.projects import project_at
from workbench.commands.common.options import overrides
from workbench.commands.starting import Start
from workbench.data import tokenizer
from workbench.data.dataset import open_dataset
from workbench.errors import WorkbenchError
from workbench.inference.stored_model import find_stored_model
from workbench.launch.cluster import Cluster
from workbench.models.locate import locate_model
from workbench.runs import lines
from workbench.runs.checkpoints import Manifest, damage
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader


def begin(root, *assignments, name=None, resume=None):
    with contextlib.chdir(root):
        return Start.of(overrides(list(assignments)), name, resume).attempt(Cluster())


def add_checkpoint(run, step):
    folder = run.checkpoint(step)
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "states.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(list(range(500))))
    Manifest(step, 1, step, None, {"states.pt": (folder / "states.pt").stat().st_size}).write(folder)
    return folder / "states.pt"


@pytest.fixture
def stopped(root):
    attempt = begin(root, "train.steps=20", name="a")
    add_steps(attempt, [9.0] * 7)
    for step in (3, 6):
        add_checkpoint(attempt.run, step)
    Outcome("stopped").write(attempt.outcome)
    return attempt.run


def edit(root, old, new):
    (root / "wb.yaml").write_text((root / "wb.yaml").read_text().replace(old, new))


def test_the_curve_is_cut_at_the_checkpoint_for_a_reader_that_was_already_open(root, stopped):
    reader = RunReader(stopped)
    attempt = begin(root, resume="a")
    add_steps(attempt, [1.0, 2.0], first=7)
    reader.poll()
    assert [entry["loss"] for entry in reader.metrics] == [9.0] * 6 + [1.0, 2.0]
    assert (reader.status, reader.job.steps) == ("running", 20)


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "dtype=bf16",
        "train.batch_size=8",
        "deepspeed.zero_stage=3",
        "data.global_sample_mapping=true",
    ],
)
@pytest.mark.parametrize("name", [None, "fork"])
def test_a_change_that_would_break_the_run_is_refused(root, stopped, change, name):
    with pytest.raises(WorkbenchError, match=f"{change.partition('=')[0]} was"):
        begin(root, change, resume="a", name=name)
    assert (len(stopped.attempts()), [path.name for path in (root / "runs").iterdir()]) == (1, ["a"])


def test_a_new_learning_rate_needs_a_fork_also_when_it_comes_from_the_file(root, stopped):
    edit(root, "0.003", "0.001")
    with pytest.raises(WorkbenchError, match=r"edited wb\.yaml: train\.lr was 0\.003") as caught:
        begin(root, resume="a")
    assert "--name" in caught.value.fix
    assert Job.read(begin(root, resume="a", name="b")).settings["train"]["lr"] == 0.001
    assert Job.read(begin(root, "train.lr=0.003", resume="a")).settings["train"]["lr"] == 0.003


def test_harmless_changes_are_reported(root, stopped):
    edit(root, "steps: 10", "steps: 99\n  save_every: 2")
    (root / "data/train.jsonl").rename(root / "renamed.jsonl")
    job = Job.read(begin(root, "data.train=renamed.jsonl", resume="a"))
    assert (job.steps, job.settings["train"]["save_every"]) == (20, 2)
    assert any("train.save_every: was 500, and is now 2" in note for note in job.notes)
    assert any("keeps 20 from its command line" in note for note in job.notes)


def test_changed_data_is_refused(root, stopped):
    data = root / "data/train.jsonl"
    data.write_text(data.read_text().replace("q3", "q4", 1))
    with pytest.raises(WorkbenchError, match="data or its tokenization has changed"):
        begin(root, resume="a")


def test_a_changed_optimizer_is_refused(root, stopped):
    with pytest.raises(WorkbenchError, match="optimizer"):
        begin(root, "deepspeed.overrides.optimizer.params.eps=1e-6", resume="a")


@pytest.mark.parametrize("harm", ["cut", "flip", "delete", "manifest"])
def test_a_damaged_checkpoint_is_passed_over(root, stopped, harm):
    file = stopped.checkpoint(6) / "states.pt"
    content = file.read_bytes()
    {
        "cut": lambda: file.write_bytes(content[:100]),
        "flip": lambda: file.write_bytes(content[:500] + b"\xff" + content[501:]),
        "delete": file.unlink,
        "manifest": lambda: file.with_name("wb.json").write_text("{"),
    }[harm]()
    assert damage(file.parent)
    assert Job.read(begin(root, resume="a")).start_step == 3
    assert (stopped.checkpoint_folder / "latest").read_text() == "step-3"


def test_with_only_damaged_checkpoints_it_does_not_start_over_in_silence(root, stopped):
    for folder in stopped.checkpoints().values():
        (folder / "states.pt").unlink()
    with pytest.raises(WorkbenchError, match="every checkpoint is damaged"):
        begin(root, resume="a")


def finish_without_checkpoints(root, run):
    shutil.copytree(locate_model(project_at(root)), run.model)
    Outcome("finished").write(run.attempts()[-1].outcome)
    shutil.rmtree(run.checkpoint_folder)


def test_a_fork_of_a_finished_run_without_checkpoints_is_pointed_to_its_model(root, stopped):
    finish_without_checkpoints(root, stopped)
    with pytest.raises(WorkbenchError, match="a: its checkpoints have been deleted") as caught:
        begin(root, "train.steps=40", resume="a", name="b")
    assert "--model run:a" in caught.value.fix
    assert not (root / "runs/b").exists()
    assert Job.read(begin(root, "model=run:a", name="b")).model == str(stopped.model)


@pytest.mark.parametrize("name", [None, "fork"])
@pytest.mark.parametrize("evidence", ["a record of the save", "a resume from it"])
def test_a_stopped_run_whose_checkpoints_were_deleted_does_not_start_over(root, stopped, name, evidence):
    if evidence == "a record of the save":
        lines.append(stopped.attempts()[0].records, {"kind": "checkpoint", "step": 6})
    else:
        Outcome("stopped").write(begin(root, resume="a").outcome)
    shutil.rmtree(stopped.checkpoint_folder)
    with pytest.raises(WorkbenchError, match="checkpoints have been deleted") as caught:
        begin(root, resume="a", name=name)
    assert "--model" not in caught.value.fix
    assert RunReader(stopped).step >= 6


@pytest.mark.parametrize(
    "launch", [{"name": "b"}, {"resume": "a"}, {"resume": "a", "name": "b"}], ids=["new", "resume", "fork"]
)
def test_a_launch_renders_once_and_builds_one_job(root, stopped, counts, launch):
    begin(root, "deepspeed.overrides.steps_per_print=5", **launch)
    assert counts.take() == {"render": [None], "Job": 1}


def test_of_two_resumes_at_once_one_wins(root, stopped):
    with contextlib.chdir(root):
        first, second = (Start.of([], None, "a") for _ in range(2))
    first.attempt(Cluster())
    with pytest.raises(WorkbenchError, match="just resumed"):
        second.attempt(Cluster())


def test_a_requeued_slurm_job_does_not_wait_for_its_own_heartbeat(root, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    begin(root, name="a")
    with pytest.raises(WorkbenchError, match="second time"):
        begin(root, resume="a")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert begin(root, resume="a").number == 2


def test_the_report_gives_what_the_run_was_made_from(root, stopped, monkeypatch, capsys):
    capsys.readouterr()
    report = json.loads(call(monkeypatch, capsys, root, "runs", "show", "a", "--json")[1])
    assert report["settings"]["train"]["steps"] == 20
    assert report["data_fingerprint"]
    assert {"torch", "deepspeed", "transformers"} <= set(report["environment"]["versions"])


def test_with_no_checkpoint_anything_may_change(root):
    Outcome("failed", "out of memory").write(begin(root, name="a").outcome)
    job = Job.read(begin(root, "deepspeed.zero_stage=3", "data.block_size=64", resume="a"))
    assert (job.start_step, job.plan["zero_stage"], job.data["block_size"]) == (0, 3, 64)


def test_a_model_may_move_but_not_change(root):
    shutil.copytree(locate_model(project_at(root)), root / "base")
    attempt = begin(root, "model=base", name="a")
    add_checkpoint(attempt.run, 1)
    Outcome("stopped").write(attempt.outcome)
    config = (root / "base").rename(root / "moved") / "config.json"
    assert Job.read(begin(root, "model=moved", resume="a", name="b")).model == str(config.parent)
    config.write_text(config.read_text().replace("{", '{"hidden_act": "relu",', 1))
    with pytest.raises(WorkbenchError, match=r"config\.json"):
        begin(root, "model=moved", resume="a")


@pytest.mark.parametrize(
    ("settings", "changed", "key"),
    [
        ([], "base", None),
        (["lora.rank=2"], "base", "model"),
        (["objective=ppo", "ppo.reward_model=scorer"], "base", "model"),
        (["objective=ppo", "ppo.reward_model=scorer"], "scorer", "ppo.reward_model"),
    ],
)
def test_weights_that_no_checkpoint_holds_may_not_change(root, settings, changed, key):
    for name in ("base", "scorer"):
        shutil.copytree(locate_model(project_at(root)), root / name)
    config = root / "scorer/config.json"
    config.write_text(config.read_text().replace("CausalLM", "SequenceClassification"))
    attempt = begin(root, "model=base", *settings, name="a")
    add_checkpoint(attempt.run, 1)
    Outcome("stopped").write(attempt.outcome)
    assert Job.read(begin(root, resume="a", name="b")).start_step == 1
    shutil.copy(Path(locate_model(project_at(root, {"seed": 1}))) / "model.safetensors", root / changed)
    with pytest.raises(WorkbenchError, match=f"{key}: its weights") if key else contextlib.nullcontext():
        begin(root, resume="a")
    with contextlib.chdir(root):
        (attempt.run.checkpoint(1) / "mp_rank_00_model_states.pt").touch()
        assert ["not those" in x.message for x in find_stored_model("a").findings] == [True] * (
            len(settings) == 1
        )


def test_a_typo_in_the_file_blocks_no_resume_and_fewer_checkpoints_are_kept_at_once(root, stopped):
    (root / "wb.yaml").write_text("trian: [")
    job = Job.read(begin(root, "train.keep_checkpoints=1", resume="a"))
    assert any("only the run's own settings" in note for note in job.notes)
    assert list(stopped.checkpoints()) == [6]


def test_a_slurm_job_that_could_not_resume_is_not_submitted(root, stopped, monkeypatch, capsys):
    with (root / "data/train.jsonl").open("a") as data:
        data.write('{"prompt": "a", "completion": "b"}')
    assert call(monkeypatch, capsys, root, "train", "--resume", "a", "--slurm", "--print")[0] == 2


def test_a_fork_takes_the_requests_saves_and_rows_up_to_its_step(root, stopped):
    (first,) = stopped.attempts()
    set_lrs = [{"step": step, "action": "set-lr", "value": step / 100} for step in (2, 7)]
    lines.append(
        first.records, *({"kind": "request", **x} for x in set_lrs), {"kind": "checkpoint", "step": 6}
    )
    lines.append(first.rows, *({"step": step, "attempt": 1} for step in range(1, 8)))
    shutil.rmtree(stopped.checkpoint(6))
    second = begin(root, resume="a")
    lines.append(second.rows, *({"step": step, "attempt": 2} for step in range(4, 8)))
    lines.append(second.records, {"kind": "checkpoint", "step": 5})
    add_checkpoint(stopped, 5)
    fork = begin(root, resume="a", name="b")
    rows = [tuple(json.loads(line).values()) for line in fork.rows.read_text().splitlines()]
    assert rows == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2)]
    assert (RunReader(fork.run).requests, RunReader(fork.run).saves) == (set_lrs[:1], [{"step": 5}])
    assert RunReader(begin(root, "train.lr=0.003", resume="a", name="c").run).requests == []


@pytest.mark.parametrize("name", [None, "fork"])
def test_another_trainers_run_is_not_resumed(root, stopped, name):
    (attempt,) = stopped.attempts()
    Job({"objective": "external", "max_steps": 3}, {}, "m", {}, 0, []).write(attempt)
    with pytest.raises(WorkbenchError, match="another trainer wrote it"):
        begin(root, resume="a", name=name)


def stopped_with_files(root, *settings):
    shutil.copy(Path(tokenizer.__file__).with_name("plain.jinja"), root / "chat.jinja")
    (root / "ds.json").write_text('{"steps_per_print": 5}')
    (root / "score.py").write_text("def score(completion): return 1")
    files = ["data.chat_template=chat.jinja", "deepspeed.template=ds.json", "grpo.rewards=score.py:score"]
    attempt = begin(root, *files, *settings, name="a")
    add_checkpoint(attempt.run, 1)
    Outcome("stopped").write(attempt.outcome)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("chat.jinja", "Tools", "Kit"), ("ds.json", "5", "6"), ("score.py", "1", "2")]
)
def test_an_edited_template_or_reward_function_is_named(root, name, old, new):
    stopped_with_files(root, "objective=grpo")
    (root / name).write_text((root / name).read_text().replace(old, new))
    notes = [note for note in Job.read(begin(root, resume="a")).notes if "edited" in note]
    assert notes == [f"warning: {name}: edited since the run last read it"]


@pytest.mark.parametrize(
    ("objective", "expected"), [("sft", "tokenization has changed"), ("grpo", "would end at other tokens")]
)
def test_a_template_that_ends_completions_otherwise_is_refused(root, objective, expected):
    stopped_with_files(root, f"objective={objective}")
    template = root / "chat.jinja"
    template.write_text(template.read_text().replace("eos_token", "'<|user|>'"))
    with pytest.raises(WorkbenchError, match=expected):
        begin(root, resume="a")


@pytest.mark.parametrize("template", ["null", "base/chat_template.jinja"])
def test_a_template_that_writes_the_date_gets_the_day_that_the_run_began(root, template):
    shutil.copytree(locate_model(project_at(root)), root / "base")
    file = root / "base/chat_template.jinja"
    file.write_text('{{ strftime_now("%d.%m.%Y") }}' + file.read_text())
    with contextlib.chdir(root):
        start = Start.of(overrides(["model=base", f"data.chat_template={template}"]), "a", None)
    attempt = replace(start, project=replace(start.project, day=date(2001, 2, 3))).attempt(Cluster())
    add_checkpoint(attempt.run, 1)
    Outcome("stopped").write(attempt.outcome)

    def written_date(attempt):
        return bytes(open_dataset(Job.read(attempt).data, root / ".wb").train[0].input_ids[:10].tolist())

    fresh = replace(start, name="b").attempt(Cluster())
    assert written_date(fresh) == f"{start.project.day:%d.%m.%Y}".encode()
    shutil.rmtree(root / ".wb/tokens")
    resumed = begin(root, resume="a")
    assert written_date(resumed) == b"03.02.2001"

    job = without_later_keys(resumed)
    made = datetime(2001, 2, 3, 12).timestamp()
    os.utime(root / ".wb" / job.data["train"][0]["folder"] / "facts.json", (made, made))
    assert written_date(begin(root, resume="a")) == b"03.02.2001"


def without_later_keys(attempt):
    """Stops it, with a job as the first versions of format 1 wrote it."""
    job = Job.read(attempt)
    del job.data["day"], job.data["short_floats"]
    job.write(attempt)
    Outcome("stopped").write(attempt.outcome)
    return job


def test_a_run_that_read_float32_with_all_its_digits_goes_on_so(root):
    responses = pyarrow.array([0.1] * 30, "float32")
    parquet.write_table(pyarrow.table({"prompt": ["q"] * 30, "response": responses}), root / "rows.parquet")
    with contextlib.chdir(root):
        start = Start.of(overrides(["data.train=rows.parquet"]), "a", None)
    attempt = replace(start, project=replace(start.project, short_floats=False)).attempt(Cluster())
    add_checkpoint(attempt.run, 1)
    without_later_keys(attempt)

    def completion(attempt):
        labels = open_dataset(Job.read(attempt).data, root / ".wb").train[0].labels
        return bytes(labels[(labels >= 0) & (labels < 256)].tolist())

    assert completion(replace(start, name="b").attempt(Cluster())) == b"0.1"
    for _ in range(2):
        resumed = begin(root, resume="a")
        assert completion(resumed) == b"0.10000000149011612"
        Outcome("stopped").write(resumed.outcome)


def test_a_run_that_began_on_finished_turns_goes_on_so(root):
    shutil.copytree(locate_model(project_at(root)), root / "base")
    file = root / "base/chat_template.jinja"
    file.write_text(file.read_text() + "{% if add_generation_prompt %}<think>{% endif %}")
    with contextlib.chdir(root):
        start = Start.of(overrides(["model=base"]), "a", None)
    attempt = replace(start, project=replace(start.project, as_prompted=False)).attempt(Cluster())
    add_checkpoint(attempt.run, 1)
    job = without_later_keys(attempt)
    del job.data["as_prompted"]
    job.write(attempt)

    def has_thought(attempt):
        ids = open_dataset(Job.read(attempt).data, root / ".wb").train[0].input_ids
        return b"<think>" in bytes(ids[ids < 256].tolist())

    assert has_thought(replace(start, name="b").attempt(Cluster()))
    for _ in range(2):
        shutil.rmtree(root / ".wb/tokens")
        resumed = begin(root, resume="a")
        assert not has_thought(resumed)
        Outcome("stopped").write(resumed.outcome)
