import argparse
import math
import os
import shutil
from collections import namedtuple
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

from tests.cli import call
from tests.launch.live import until
from tests.worker.oracle import assert_rows, expected_row, tables
from workbench import Recorder
from workbench.errors import WorkbenchError
from workbench.nn import shards
from workbench.runs import lines, requests
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader

OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.1),
    "fused": partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.1, fused=True, betas=(0.8, 0.9)),
    "adam": partial(torch.optim.Adam, lr=1e-2, weight_decay=0.1),
    "amsgrad": partial(torch.optim.Adam, lr=1e-2, amsgrad=True),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
}


def network():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 33), torch.nn.Tanh(), torch.nn.Linear(33, 3))
    model[0].bias.requires_grad_(False)
    return model


def loss_of(model, step):
    inputs = torch.randn(8, 7, generator=torch.Generator().manual_seed(step))
    return model(inputs.to(model[0].weight.dtype)).float().square().mean() * 50


def checked_step(model, optimizer, step, whole=lambda tensor: tensor):
    """The loss, the norm before clipping, and each tensor's expected row."""
    optimizer.zero_grad()
    (loss := loss_of(model, step)).backward()
    named = dict(model.named_parameters())
    before = {name: whole(p.detach()).clone() for name, p in named.items()}
    gradients = {name: whole(p.grad).clone() for name, p in named.items() if p.grad is not None}
    norm = whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    optimizer.step()
    rows = {
        name: expected_row(before[name], whole(p.detach()), gradients.get(name)) for name, p in named.items()
    }
    return loss, norm, rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_statistics_equal_float64(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setitem(shards.CHUNK, "cpu", 100)
    model = network().to(dtype)
    optimizer, expected = OPTIMIZERS[name](model.parameters()), {}
    with Recorder(tmp_path, model, optimizer, steps=5, stats_every=2) as recorder:
        for step in range(1, 6):
            loss, norm, expected[step] = checked_step(model, optimizer, step)
            assert norm > 1
            recorder.step(loss, grad_norm=norm)
    found = tables(RunReader(Run(tmp_path)).attempt)
    assert list(found) == [1, 2, 4, 5]
    for step, table in found.items():
        assert_rows(table, expected[step], rel=1e-5 if dtype == torch.float32 else 1e-2)
    assert not optimizer._optimizer_step_pre_hooks


def test_an_update_that_is_rounded_away_counts_as_none(tmp_path):
    model = torch.nn.LayerNorm(7, bias=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9, weight_decay=0)
    with Recorder(tmp_path, model, optimizer) as recorder:
        model(torch.arange(7.0)).square().sum().backward()
        optimizer.step()
        recorder.step(0.0)
    assert model.weight.eq(1).all()
    assert tables(RunReader(Run(tmp_path)).attempt)[1]["weight"]["update_ratio"] == 0


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.LBFGS])
def test_a_step_with_a_closure_trains_on_and_reports_no_stale_gradient(tmp_path, kind):
    model = network()
    optimizer = kind(model[2].parameters(), lr=1e-3)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, 1)).backward()
        return loss

    with Recorder(tmp_path, model, optimizer, stats_every=1) as recorder:
        recorder.step(optimizer.step(closure))
        recorder.step(optimizer.step(closure=closure))
    found = tables(RunReader(Run(tmp_path)).attempt)
    assert [table["2.weight"]["grad_norm"] for table in found.values()] == [None, None]


def test_an_evaluation_before_the_first_step_is_kept(tmp_path):
    with Recorder(tmp_path) as recorder:
        recorder.eval(3.0)
        recorder.step(2.0)
    metrics = RunReader(Run(tmp_path)).metrics
    assert [(entry["step"], entry.get("eval_loss")) for entry in metrics] == [(0, 3.0), (1, None)]


def test_the_report_counts_the_steps_between_records(tmp_path, monkeypatch, capsys):
    with Recorder(tmp_path, start_step=100):
        records = RunReader(Run(tmp_path)).attempt.records
        for step in (110, 120, 125):
            lines.append(records, {"kind": "step", "step": step, "loss": 1, "tokens": 40, "seconds": 2})
    assert "20 tokens/s; 1k tokens in 50s" in call(monkeypatch, capsys, tmp_path, "runs", "show", tmp_path)[1]


def stored_settings(folder, settings):
    with Recorder(folder, settings=settings):
        pass
    reader = RunReader(Run(folder))
    assert "hunter2" not in reader.attempt.job.read_text()
    return {name: value for name, value in reader.job.settings.items() if name not in ("model", "objective")}


def test_credentials_are_left_out_and_special_tokens_are_kept(tmp_path):
    secret = (
        "wandb_token github_token openai_key private_key HF_TOKEN hftoken token key slackBotToken api_keys "
        "aws_access_key_id client_secret db_password passwd credentials Authorization apikey secret_eos_key"
    )
    harmless = (
        "eos_token pad_token add_bos_token eos_token_id max_tokens tokenizer loss_per_token text_key "
        "token_budget monkey average_tokens_across_devices"
    )
    kept = dict.fromkeys(harmless.split(), "x")
    assert stored_settings(tmp_path, dict.fromkeys(secret.split(), "hunter2") | kept) == kept


def test_credentials_inside_objects_are_left_out(tmp_path):
    @dataclass
    class Logging:
        project: str = "p"
        wandb_token: str = "hunter2"
        hidden: str = field(default="hunter2", repr=False)
        parent: object = None

    class Client:
        def __repr__(self):
            return "Client(api_key='hunter2')"

    logging = Logging()
    logging.parent = logging
    settings = {
        "loggers": [logging],
        "args": argparse.Namespace(lr=0.1, hub_token="hunter2"),
        "login": namedtuple("Login", "user password")("me", "hunter2"),
        "client": Client(),
        "dtype": torch.bfloat16,
    }
    assert stored_settings(tmp_path, settings) == {
        "loggers": [{"project": "p", "parent": "<Logging>"}],
        "args": {"lr": 0.1},
        "login": {"user": "me"},
        "client": "<Client>",
        "dtype": "torch.bfloat16",
    }


def test_the_commands_open_it_live_and_finished(tmp_path, monkeypatch, capsys):
    wb = partial(call, monkeypatch, capsys, tmp_path)
    secrets = dict.fromkeys(["api_key", "wandb.apiKey", "aws_secret_access_key", "auth-token"], "hunter2")
    settings = {"lr": 0.1, "data": tmp_path, "auth": secrets, "pad_token": "<pad>"}
    with Recorder(tmp_path / "runs/mine", settings=settings) as recorder:
        assert "starting" in wb("runs", "list")[1]
        recorder.step(torch.tensor(2.5), tokens=torch.tensor(40), lr=0.1)
        recorder.step(math.nan)
        recorder.eval(1.25, accuracy=0.5)
        reader = RunReader(Run(tmp_path / "runs/mine"))
        assert (reader.status, reader.pids) == ("running", [os.getpid()])
        assert "running" in wb("runs", "show", "mine")[1]
        for command in (["save", "mine"], ["eval", "mine"], ["set-lr", "mine", "0.1"]):
            code, _, error = wb("runs", *command)
            assert code == 2 and "its Recorder was given no" in error
        with pytest.raises(TypeError, match="note should be a number"):
            recorder.step(1.0, note="text")
    reader.poll()
    first, second = reader.metrics
    assert (reader.status, first["loss"], first["tokens"], first["lr"]) == ("finished", 2.5, 40, 0.1)
    assert math.isnan(second["loss"]) and (second["eval_loss"], second["eval_accuracy"]) == (1.25, 0.5)
    assert reader.job.settings["auth"] == {} and reader.job.settings["pad_token"] == "<pad>"
    for command in (["watch", "mine"], ["runs", "show", "mine", "--csv"], ["runs", "list", "--json"]):
        assert not wb(*command)[0]


def test_it_serves_requests_and_a_stop_leaves_the_block(tmp_path):
    done = []
    hands = {"save": lambda: done.append("saved"), "evaluate": lambda: 0.75, "set_lr": done.append}
    with Recorder(tmp_path, **hands) as recorder:
        reader = RunReader(Run(tmp_path))
        asked = [requests.send(reader.attempt, *request) for request in [["set-lr", 0.5], ["save"], ["eval"]]]
        for step in range(1, 10):
            if step == 3:
                reader.attempt.request("stop").touch()
            recorder.step(1.0)
    reader.poll()
    assert (reader.status, reader.step, done) == ("stopped", 3, [0.5, "saved", "saved"])
    assert [(record["id"], record["step"]) for record in reader.requests] == [
        *((id, 1) for id in asked),
        ("stop", 3),
    ]
    assert reader.metrics[0]["eval_loss"] == 0.75


def test_a_failure_a_resume_and_a_second_start_lose_nothing(tmp_path):
    folder = tmp_path / "mine"
    with pytest.raises(ZeroDivisionError), Recorder(folder) as recorder:
        with pytest.raises(WorkbenchError, match="still going"), Recorder(folder):
            pass
        for divisor in (4, 2, 1, 0):
            recorder.step(1 / divisor)
    reader = RunReader(Run(folder))
    assert reader.status == "failed" and "ZeroDivisionError" in reader.outcome.error
    assert "recorder.step(1 / divisor)" in reader.attempt.log(0).read_text()

    with Recorder(folder, start_step=2) as recorder:
        recorder.step(7)
    with pytest.warns(match="mine-earlier-1"), Recorder(folder) as recorder:
        recorder.step(9)
    curves = [
        [entry["loss"] for entry in RunReader(Run(path)).metrics] for path in sorted(tmp_path.iterdir())
    ]
    assert curves == [[9], [0.25, 0.5, 7]]


def test_training_outlives_the_folder(tmp_path):
    with Recorder(tmp_path / "mine", network()) as recorder, pytest.warns(match="training goes on"):
        until(RunReader(Run(tmp_path / "mine")).attempt.system(0).exists)
        shutil.rmtree(tmp_path / "mine")
        recorder.step(1.0)
    assert not list(tmp_path.iterdir())
