import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from tests.launch.live import ends
from tests.projects import project_at, write_project
from tests.worker.oracle import assert_rows, expected_row, tables
from workbench import WorkbenchCallback
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.runs import requests
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader

ROWS = [{"input_ids": (ids := [row * n % 200 for n in range(9)]), "labels": ids} for row in range(1, 17)]
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return locate_model(project_at(write_project(tmp_path_factory.mktemp("project"))))


class Meddler(TrainerCallback):
    """Does things as steps begin."""

    def __init__(self, deeds):
        self.deeds = deeds

    def on_step_begin(self, args, state, control, **_):
        self.deeds.get(state.global_step + 1, lambda: None)()


def make_trainer(tiny, root, deeds=None, eval_dataset=ROWS[:2], stats_every=10, **changes):
    settings = {"max_steps": 6, "logging_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    return Trainer(
        AutoModelForCausalLM.from_pretrained(tiny),
        TrainingArguments(root / "out", **QUIET | settings | changes),
        train_dataset=ROWS,
        eval_dataset=eval_dataset,
        callbacks=[WorkbenchCallback(root / "run", stats_every), Meddler(deeds or {})],
    )


def read(root):
    return RunReader(Run(root / "run"))


def logged(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def recorded(reader, name):
    return {entry["step"]: entry[name] for entry in reader.metrics if name in entry}


def assert_statistics_of_a_first_step(tiny, table, rel):
    """Of a step on all of ROWS, with the Trainer's AdamW and clipping."""
    model = AutoModelForCausalLM.from_pretrained(tiny)
    ids = torch.tensor([row["input_ids"] for row in ROWS])
    model(ids, labels=ids).loss.backward()
    named = {name: (p.detach().clone(), p, p.grad.clone()) for name, p in model.named_parameters()}
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
    torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0).step()
    expected = {name: expected_row(*tensors) for name, tensors in named.items()}
    for name, row in expected.items():
        assert table[name].pop("mean") == pytest.approx(row.pop("mean"), abs=1e-5)
    assert_rows(table, expected, rel)


def test_it_records_what_the_trainer_logs_and_leaves_training_as_it_was(tiny, tmp_path):
    live = []
    settings = {
        "eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2, "hub_token": "hunter2",
        "include_num_input_tokens_seen": "non_padding",
    }  # fmt: skip
    trainer = make_trainer(tiny, tmp_path, {4: lambda: live.append(read(tmp_path).summary())}, **settings)
    trainer.train()
    plain = make_trainer(tiny, tmp_path, **settings)
    plain.remove_callback(WorkbenchCallback)
    plain.train()

    reader = read(tmp_path)
    assert (live[0]["status"], live[0]["step"], live[0]["steps"]) == ("running", 3, 6)
    assert reader.status == "finished" and reader.job.settings["learning_rate"] == 1e-2
    for ours, theirs in {"loss": "loss", "lr": "learning_rate", "eval_loss": "eval_loss"}.items():
        assert recorded(reader, ours) == logged(plain, theirs) != {}
    assert recorded(reader, "tokens") == {2: 18, 4: 18, 6: 18}
    assert all(map(torch.equal, trainer.model.parameters(), plain.model.parameters()))
    assert list(tables(reader.attempt)) == [2, 6]
    assert "hunter2" not in reader.attempt.job.read_text()


def test_statistics_equal_plain_torch(tiny, tmp_path):
    make_trainer(tiny, tmp_path, max_steps=1, gradient_accumulation_steps=8, max_grad_norm=0.1).train()
    assert_statistics_of_a_first_step(tiny, tables(read(tmp_path).attempt)[1], rel=1e-3)


def test_a_trainer_left_to_log_rarely_still_draws_a_curve_and_nan_stays_nan(tiny, tmp_path):
    def ruin():
        trainer.model.lm_head.weight.data.fill_(math.nan)

    trainer = make_trainer(tiny, tmp_path, {11: ruin}, logging_steps=500, max_steps=12)
    trainer.train()
    losses = recorded(read(tmp_path), "loss")
    assert list(losses) == [10, 12] and math.isfinite(losses[10]) and math.isnan(losses[12])


def test_save_eval_and_stop_are_served_and_a_resume_continues_the_curve(tiny, tmp_path):
    def send(action):
        return lambda: requests.send(read(tmp_path).attempt, action, 0.1)

    def stop():
        with pytest.raises(WorkbenchError, match="scheduler decides"):
            send("set-lr")()
        read(tmp_path).attempt.request("stop").touch()

    make_trainer(tiny, tmp_path, {2: send("save"), 3: send("eval"), 4: stop}).train()
    reader = read(tmp_path)
    assert (reader.status, list(recorded(reader, "eval_loss"))) == ("stopped", [3])
    assert [(done["action"], done["step"]) for done in reader.requests] == [
        ("save", 2),
        ("eval", 3),
        ("stop", 4),
    ]
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["checkpoint-2", "checkpoint-4"]

    before = recorded(reader, "loss")
    make_trainer(tiny, tmp_path).train(str(tmp_path / "out/checkpoint-2"))
    reader.poll()
    assert reader.status == "finished" and [entry["step"] for entry in reader.metrics] == [1, 2, 3, 4, 5, 6]
    assert recorded(reader, "loss").items() >= before.items()


def test_an_error_that_the_script_catches_still_ends_the_run(tiny, tmp_path):
    def evaluate():
        requests.send(read(tmp_path).attempt, "eval")

    with pytest.raises(WorkbenchError, match="no eval_dataset"):
        make_trainer(tiny, tmp_path, {3: evaluate}, eval_dataset=None).train()
    reader = ends(read(tmp_path), seconds=60)
    assert (reader.status, reader.step) == ("failed", 2)


def test_another_trainer_can_resume_at_once_after_an_error(tiny, tmp_path):
    with pytest.raises(ZeroDivisionError):
        make_trainer(tiny, tmp_path, {3: lambda: 1 / 0}, save_strategy="steps", save_steps=2).train()
    make_trainer(tiny, tmp_path, max_steps=3).train(True)
    reader = read(tmp_path)
    assert (reader.status, list(recorded(reader, "loss")), reader.pids) == ("finished", [1, 2, 3], [])


@pytest.mark.slow
def test_trl_rewards_are_recorded(tiny, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

    shared = QUIET | {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    pairs = Dataset.from_list([{"prompt": f"q{n}", "chosen": " yes", "rejected": " no"} for n in range(4)])

    def parts(name):
        return {
            "model": AutoModelForCausalLM.from_pretrained(tiny),
            "processing_class": AutoTokenizer.from_pretrained(tiny),
            "callbacks": [WorkbenchCallback(tmp_path / name / "run")],
        }

    def checksum(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    dpo = DPOTrainer(args=DPOConfig(tmp_path / "out", **shared), train_dataset=pairs, **parts("dpo"))
    arguments = GRPOConfig(tmp_path / "out", num_generations=2, max_completion_length=4, **shared)
    prompts = pairs.select_columns("prompt")
    grpo = GRPOTrainer(args=arguments, reward_funcs=checksum, train_dataset=prompts, **parts("grpo"))
    for name, trainer, ours, theirs in [
        ("dpo", dpo, "margin", "rewards/margins"),
        ("grpo", grpo, "reward", "reward"),
    ]:
        trainer.train()
        reader = read(tmp_path / name)
        assert recorded(reader, ours) == logged(trainer, theirs) and reader.step == 2
        assert sum(recorded(reader, "tokens").values()) == logged(trainer, "num_tokens")[2]
