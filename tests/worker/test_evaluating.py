"""Evaluation during training: the baseline, the scores, the best step, the early end, and kills."""

import json
import re
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.cli import call
from tests.projects import create, project_at, save_gpt2, write_project
from tests.worker import post
from tests.worker.faults import Faults
from tests.worker.many import REALLY_PARTITIONED, train_all
from tests.worker.test_resume import resumed
from workbench.models.locate import locate_model
from workbench.runs import step_files
from workbench.runs.best import best_weights
from workbench.runs.job import Job
from workbench.runs.layout import Run, list_runs
from workbench.runs.outcome import Outcome
from workbench.runs.reader import RunReader
from workbench.scoring.rows import mean_loss, read_rows
from workbench.worker.checkpoints import METADATA_BYTES

pytestmark = pytest.mark.slow

# Training teaches "yes" alone, so the held-out loss is lowest at step 10, which has no checkpoint.
TRAIN = [{"prompt": f"q{index}", "completion": "yes"} for index in range(24)]
HELD_OUT = [
    {"prompt": "e" * (index + 1), "completion": ["yes", "no", "yes", "maybe so"][index % 4]}
    for index in range(7)
]
BASE = {
    "data.eval": "data/eval.jsonl",
    "train.lr": 0.01,
    "train.warmup": 0,
    "train.schedule": "constant",
    "train.steps": 14,
    "train.eval_every": 2,
    "train.save_every": 3,
    "train.keep_checkpoints": 1,
    "train.stats_every": 0,
    "deepspeed.overrides": REALLY_PARTITIONED,
}
MAX_NEW_TOKENS = 6
SCORED = {"eval.metrics": ["exact", "score.py:letters"], "eval.max_new_tokens": MAX_NEW_TOKENS}
SCORE_FILE = """
import itertools

calls = itertools.count()

def fading():
    return -next(calls)

def letters(completion):
    return len(completion)

def flat():
    return 1

def picky(prompt, completion):
    return 1 / (prompt != "eee" or completion != "yes")
"""
UNEVALUATED = {"data.eval": None, "data.eval_fraction": 0}
SHORT = {"train.steps": 3, "train.save_every": 0}
# Each evaluation scores less than the one before, so step 2 is the best.
BY_FADING = SCORED | {"eval.metrics": [*SCORED["eval.metrics"], "score.py:fading"], "eval.best_by": "fading"}
BY_FLAT = {"eval.metrics": ["score.py:flat"], "eval.best_by": "flat", "eval.max_new_tokens": 1}
UNDISTURBED = {
    # Its config asks for dropout, which saving puts back into it, and the run has a rate of its own.
    "dropout": {"model": "gpt2-small", "train.dropout": 0.3, "deepspeed.zero_stage": 0},
    "lora": {"lora.rank": 2, "lora.dropout": 0.2, "deepspeed.zero_stage": 3},
    "zero3": {"launch.nproc": 2, "deepspeed.zero_stage": 3},
    "bf16": {"dtype": "bf16", "train.gradient_checkpointing": True, "train.micro_batch_size": 1},
}
PATIENT = {"eval.patience": 1}
RUNS = {
    "scored": SCORED | {"samples.every": 14, "samples.max_new_tokens": 2},
    "by-score": BY_FADING | {"eval.patience": 2, "dtype": "bf16", "train.save_every": 2},
    "tied": BY_FLAT | PATIENT,
    "patient": PATIENT,
    "paused": PATIENT,
    "harmful": {"train.lr": 3.0, "train.steps": 2, "train.eval_every": 1},
    "no-space": {},
    "no-space-best-is-saved": {"train.save_every": 2},
    "picky": SCORED | {"eval.metrics": ["score.py:picky"], "train.save_every": 0, "launch.nproc": 2},
    **{name: SHORT | BY_FADING | changes for name, changes in UNDISTURBED.items()},
    **{f"unevaluated-{name}": SHORT | UNEVALUATED | changes for name, changes in UNDISTURBED.items()},
}


def stopping_at(attempt, step):
    replace(Job.read(attempt), stop_step=step).write(attempt)
    return attempt


def train(attempts, root, faults=None):
    for ranks in sorted({Job.read(attempt).plan["world_size"] for attempt in attempts}):
        train_all(
            [each for each in attempts if Job.read(each).plan["world_size"] == ranks], root, faults=faults
        )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("evaluating"), TRAIN)
    (root / "data/eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in HELD_OUT))
    (root / "score.py").write_text(SCORE_FILE)
    save_gpt2(root, "gpt2-small", n_embd=33, n_layer=1)
    attempts = {name: create(project_at(root, BASE | changes), name) for name, changes in RUNS.items()}
    stopping_at(attempts["paused"], 11)
    faults = {name: Faults(disk_full=True) for name in RUNS if name.startswith("no-space")}
    train(list(attempts.values()), root, faults | {"patient": Faults(copies_to=root / "kills")})
    return root


def read(root, name):
    return RunReader(Run(root / "runs" / name))


def learnt(reader):
    curve = [(entry["loss"], entry["grad_norm"], entry["lr"]) for entry in reader.metrics]
    tensors = load_file(next(reader.run.model.glob("*.safetensors")))
    return curve, {name: tensor.float().numpy().tobytes() for name, tensor in tensors.items()}


def plain_rows(root, folder):
    """Each held-out row's loss, tokens and greedy completion, from transformers alone."""
    start = locate_model(project_at(root))
    tokenizer = AutoTokenizer.from_pretrained(start)
    if (folder / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    model = model.double().eval()
    stop = AutoModelForCausalLM.from_pretrained(root / "runs/scored/model").generation_config.eos_token_id
    rows = []
    for row in HELD_OUT:
        turns = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": row["completion"]}])
        ids = torch.tensor(whole["input_ids"][: len(prompt) + len(row["completion"]) + 1])
        with torch.no_grad():
            logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, ids[len(prompt) :]).item()
        options = {"do_sample": False, "max_new_tokens": MAX_NEW_TOKENS, "eos_token_id": stop}
        written = model.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :]
        rows.append((loss, len(logits), tokenizer.decode(written, skip_special_tokens=True)))
    return rows


@pytest.mark.parametrize("name", ["scored", "zero3", "lora"])
@pytest.mark.parametrize("which", ["baseline", "best"])
def test_rows_and_scores_are_those_of_transformers(root, name, which):
    reader = read(root, name)
    values = getattr(reader, which)
    folder = best_weights(reader) if which == "best" else root / locate_model(project_at(root))
    losses, tokens, completions = zip(*plain_rows(root, folder), strict=True)
    rows = read_rows(reader.evaluation_files()[values.get("step", 0)])
    assert [(row.line, row.prompt, row.reference) for row in rows] == [
        (line, row["prompt"], row["completion"]) for line, row in enumerate(HELD_OUT, 1)
    ]
    assert [(row.completion, row.tokens) for row in rows] == list(zip(completions, tokens, strict=True))
    assert [row.loss for row in rows] == pytest.approx(losses, rel=1e-4)
    assert values["eval_loss"] == pytest.approx(
        sum(map(float.__mul__, losses, tokens)) / sum(tokens), rel=1e-5
    )
    right = [text.strip() == row["completion"] for text, row in zip(completions, HELD_OUT, strict=True)]
    assert [row.scores["exact"] for row in rows] == right
    assert values["eval_exact"] == sum(right) / 7
    assert values["eval_letters"] == sum(map(len, completions)) / 7


def test_the_best_step_is_kept_as_weights_alone(root):
    reader = read(root, "scored")
    assert [entry["step"] for entry in reader.metrics] == list(range(1, 15))
    assert list(reader.evaluation_files()) == list(range(0, 15, 2))
    assert (reader.best["step"], reader.best["eval_exact"], reader.baseline["eval_cut"]) == (10, 4 / 7, 1)
    assert list(reader.run.kept_weights()) == [10]
    assert {path.name for path in reader.run.weights(10).iterdir()} == {
        path.name for path in reader.run.model.iterdir()
    }


def test_under_lora_the_adapter_alone_is_kept(root):
    folder = read(root, "lora").run.weights(2)
    assert [path.name for path in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert all("lora_" in name for name in load_file(folder / "adapter_model.safetensors"))


def test_a_best_step_with_a_checkpoint_keeps_that_and_has_no_second_copy(root):
    reader = read(root, "by-score")
    assert list(reader.run.checkpoints()) == [2, 6]
    assert not reader.run.weights_folder.exists()


def test_the_disk_check_counts_the_weights_of_a_best_step_that_has_no_checkpoint(root):
    with_weights, without = (
        int(re.search(r"needs (\d+) MB", read(root, name).outcome.error)[1])
        for name in ("no-space", "no-space-best-is-saved")
    )
    size = (read(root, "scored").run.weights(10) / "model.safetensors").stat().st_size
    assert with_weights - without == pytest.approx((size + METADATA_BYTES) / 1e6, abs=1)
    assert with_weights > without


@pytest.mark.parametrize("name", UNDISTURBED)
def test_evaluating_and_keeping_the_best_change_nothing_that_is_learnt(root, name):
    evaluated, unevaluated = read(root, name), read(root, f"unevaluated-{name}")
    assert list(evaluated.run.kept_weights()) == [2]
    assert (unevaluated.baseline, unevaluated.best) == (None, None)
    assert learnt(evaluated) == learnt(unevaluated)


@pytest.fixture
def wb(root, monkeypatch, capsys):
    def succeeding(*arguments):
        status, out, err = call(monkeypatch, capsys, root, *arguments)
        assert not status, err
        return out, " ".join(err.split())

    return succeeding


def test_patience_finishes_a_run_by_its_chosen_score_though_the_loss_falls(root, wb):
    reader = read(root, "by-score")
    assert (reader.status, reader.best["step"], reader.step) == ("finished", 2, 6)
    assert reader.last("eval_loss") < reader.best["eval_loss"]
    assert "6 of 14, finished early" in wb("runs", "show", "by-score")[0]
    # The last checkpoint is found, though it is not that of the planned last step.
    exported = json.loads(wb("export", "by-score", "early", "--dtype", "fp32", "--json")[0])
    assert exported["source"].endswith("checkpoints/step-6")


def test_a_score_that_never_rises_ends_the_run_and_leaves_the_best_to_the_loss(root, wb):
    reader = read(root, "tied")
    assert reader.evaluations[4]["eval_loss"] < reader.evaluations[2]["eval_loss"]
    assert (reader.status, reader.step, reader.best["step"]) == ("finished", 4, 4)
    assert not reader.run.kept_weights()
    assert "finished early with no better flat" in wb("runs", "show", "tied")[0]


def test_a_sample_says_that_it_was_cut_short(root):
    (record,) = step_files.at(read(root, "scored"), "samples", 14)
    assert record["samples"][0] == {"prompt": "e", "answer": "ye", "cut": True, "limit": "tokens"}


def test_a_scorer_that_fails_on_one_rank_loses_no_step(root):
    reader = read(root, "picky")
    assert reader.status == "failed"
    assert "ZeroDivisionError" in reader.outcome.error and "data/eval.jsonl:3" in reader.outcome.error
    assert reader.step > 2 and list(reader.run.checkpoints()) == [reader.step]


def test_every_command_takes_the_best_step(root, wb):
    reader = read(root, "scored")
    evaluated = json.loads(wb("eval", "scored", "--step", "best", "--json")[0])
    assert evaluated["loss"] == pytest.approx(reader.best["eval_loss"], rel=1e-5)
    wb("export", "scored", "best", "--step", "best")
    kept = load_file(reader.run.weights(10) / "model.safetensors")
    torch.testing.assert_close(load_file(root / "best/model.safetensors"), kept, rtol=0, atol=0)
    assert "yes" in wb("chat", "scored", "--step", "best", "--prompt", "e", "--temperature", "0")[0]
    assert "weights/step-10" in wb("inspect", "scored", "--step", "10")[0]
    assert "no step beat the model" in wb("export", "harmful", "harmed", "--step", "best")[1]


@pytest.mark.parametrize("name", ["lora", "zero3", "by-score"])
def test_the_best_step_loads_from_an_adapter_from_two_ranks_and_from_a_checkpoint(root, wb, name):
    reader = read(root, name)
    assert reader.best["step"] < reader.step
    wb("export", f"run:{name}", f"best-of-{name}", "--step", "best", "--dtype", "fp32")
    losses, tokens, _ = zip(*plain_rows(root, root / f"best-of-{name}"), strict=True)
    tolerance = 1e-2 if reader.job.plan["dtype"] == "bf16" else 1e-4
    loss = sum(map(float.__mul__, losses, tokens)) / sum(tokens)
    assert loss == pytest.approx(reader.best["eval_loss"], rel=tolerance)
    assert "step-2" in wb("inspect", name, "--step", "best")[0]


def test_starting_from_a_run_says_that_its_last_step_is_not_its_best(root):
    def notes(name):
        attempt = create(project_at(root, BASE | {"model": f"run:{name}"}), f"after-{name}")
        return [note for note in Job.read(attempt).notes if "its best" in note]

    (note,) = notes("scored")
    assert "last step of run scored, but step 10 is its best" in note
    assert not notes("unevaluated-bf16")


def test_a_fork_inherits_no_best_from_a_score_that_it_measures_otherwise(root):
    same = RunReader(resumed(root, "by-score", name="same-score").run)
    other = RunReader(resumed(root, "by-score", "eval.max_new_tokens=2", name="other-score").run)
    assert same.best == read(root, "by-score").best and best_weights(same)
    assert other.best is None and list(other.run.checkpoints()) == [6]
    assert other.baseline == {name: value for name, value in same.baseline.items() if name != "eval_fading"}


@pytest.fixture(scope="module")
def kills(root):
    """What a kill would have left of the run `patient` before each of its writes, renames and deletions."""
    folders = sorted((root / "kills").iterdir())
    for folder in folders:
        Outcome("lost").write(Run(folder).attempts()[-1].outcome)
    return [RunReader(Run(folder)) for folder in folders]


def test_after_a_kill_at_any_moment_the_best_step_has_its_weights(kills):
    assert {reader.best["step"] for reader in kills if reader.best} == {2, 4, 6, 8, 10}
    for reader in kills:
        assert list(reader.evaluation_files()) == list(reader.evaluations)
        assert len(reader.run.kept_weights()) <= 3
        if reader.best:
            assert best_weights(reader), reader.run.name


@pytest.fixture(scope="module")
def continued(root, kills):
    """Resumes of every distinct state around the best step and the early end, and of one in the baseline."""
    states = {}
    for reader in kills:
        if reader.step in (0, 10, 12):
            on_disk = (*reader.run.checkpoints(), 0, *reader.run.kept_weights(), reader.run.model.exists())
            states[reader.step > 0, *on_disk, *reader.evaluations] = reader.run.path
    names = [shutil.copytree(path, root / "runs" / f"killed-{path.name}").name for path in states.values()]
    # The best is now step 10, but a resume goes back to step 9, when it was step 8.
    after_best = next(reader for reader in kills if reader.step == 11)
    shutil.copytree(after_best.run.path, root / "runs/gone-back")
    attempts = [
        resumed(root, "paused", "eval.patience=0", "train.steps=13", name="fork"),
        resumed(root, "patient", name="second-wind"),
        stopping_at(resumed(root, "gone-back"), 9),
    ]
    assert (read(root, "paused").status, read(root, "paused").step) == ("stopped", 11)
    train([*attempts, *(resumed(root, name) for name in [*names, "paused"])], root)
    return {run.name: RunReader(run) for run in list_runs(root / "runs")}


def test_a_resumed_run_reaches_the_same_best_and_the_same_early_end(continued):
    unbroken = continued["patient"]
    assert (unbroken.status, unbroken.step, unbroken.best["step"]) == ("finished", 12, 10)
    killed = [reader for name, reader in continued.items() if name.startswith("killed-")]
    assert len(killed) >= 8
    for reader in killed:
        assert (reader.status, reader.evaluations) == ("finished", unbroken.evaluations), reader.run.name
        assert learnt(reader) == learnt(unbroken)
        assert list(reader.run.kept_weights()) == [10]
        file = "weights/step-10/model.safetensors"
        assert (reader.run.path / file).read_bytes() == (unbroken.run.path / file).read_bytes()
        assert not list(reader.run.path.rglob("*.tmp"))


def test_a_resume_that_goes_back_still_has_the_best_of_that_time(continued):
    reader = continued["gone-back"]
    assert (reader.status, reader.step, max(reader.evaluations)) == ("stopped", 9, 9)
    assert best_weights(reader)
    assert not reader.run.weights(10).exists() and not reader.run.evaluation(10).exists()


def test_a_stop_step_is_evaluated_and_changes_neither_the_curve_nor_the_end(continued):
    paused, unbroken = continued["paused"], continued["patient"]
    assert list(paused.evaluations) == [0, 2, 4, 6, 8, 10, 11, 12]
    assert (paused.status, paused.requests) == ("finished", [])
    assert learnt(paused) == learnt(unbroken)


def test_a_fork_inherits_the_baseline_the_rows_and_the_best(continued):
    fork, parent = continued["fork"], continued["paused"]
    assert (fork.step, fork.baseline, fork.best) == (13, parent.baseline, parent.best)
    assert list(fork.evaluation_files()) == [0, 2, 4, 6, 8, 10, 11, 12, 13]
    assert best_weights(fork).is_relative_to(fork.run.path)
    assert continued["second-wind"].step == 14  # a fork's patience starts anew


OBJECTIVES = {
    "pretrain": {"objective": "pretrain", "data.train": "text.txt", "data.block_size": 32},
    **{name: post.case(name) for name in ("reward", "dpo", "ppo", "grpo")},
}
VOWELS = {"eval.metrics": ["rewards.py:vowels"], "eval.max_new_tokens": 4, "eval.best_by": "vowels"}
SCORED_OBJECTIVES = {"dpo": {"lora.rank": 2}, "ppo": {}, "grpo": {}}


@pytest.fixture(scope="module")
def objectives(tmp_path_factory):
    root = post.write_post_training_project(tmp_path_factory.mktemp("objectives"))
    cases = {}
    for name, changes in OBJECTIVES.items():
        plain = post.BASE | changes | SCORED_OBJECTIVES.get(name, {})
        cases[name] = plain
        cases[f"evaluated-{name}"] = plain | {"train.eval_every": 1}
        if name in SCORED_OBJECTIVES:
            cases[f"scored-{name}"] = plain | VOWELS | {"train.eval_every": 1}
    return train_all(post.create_all(root, cases), root)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_keeps_its_rows_and_a_best_that_disturbs_nothing(objectives, name):
    reader = objectives[f"evaluated-{name}"]
    assert learnt(reader) == learnt(objectives[name])
    assert list(reader.evaluation_files()) == [0, 1, 2, 3] and best_weights(reader)
    for step, path in reader.evaluation_files().items():
        rows, values = read_rows(path), reader.evaluations[step]
        assert name == "pretrain" or all(row.prompt.startswith("q") for row in rows)
        assert mean_loss(rows) == pytest.approx(values["eval_loss"], rel=1e-6)
        if reader.spec.samples:
            assert sum(row.scores["reward"] for row in rows) / 3 == pytest.approx(values["eval_reward"])
            assert sum(not row.cut for row in rows) / 3 == pytest.approx(values["eval_finished"])


@pytest.mark.parametrize("name", SCORED_OBJECTIVES)
def test_every_objective_that_writes_is_scored(objectives, name):
    reader, unscored = objectives[f"scored-{name}"], objectives[f"evaluated-{name}"]
    assert learnt(reader) == learnt(unscored)
    assert list(reader.evaluation_files()) == [0, 1, 2, 3] and best_weights(reader)
    for step, path in reader.evaluation_files().items():
        rows, values = read_rows(path), reader.evaluations[step]
        scores = [
            sum(map(row.completion.count, "aeiou")) + len(row.completion) / 10 + len(row.prompt) / 100
            for row in rows
        ]
        assert [row.scores["vowels"] for row in rows] == pytest.approx(scores)
        assert values["eval_vowels"] == pytest.approx(sum(scores) / 3)
        assert mean_loss(rows) == pytest.approx(unscored.evaluations[step]["eval_loss"])
