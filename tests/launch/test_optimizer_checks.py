"""What `train.optimizer` and `train.betas` cannot do is refused before training, with the fix."""

import json
from types import SimpleNamespace

import pytest

from tests.cli import call
from tests.projects import create, project_at, write_project
from workbench.errors import WorkbenchError
from workbench.launch import optimizer_checks

MUON, EIGHT_BIT = {"train.optimizer": "muon"}, {"train.optimizer": "adamw_8bit"}
THEIRS = "deepspeed.overrides.optimizer"


@pytest.fixture
def config(monkeypatch, capsys, tmp_path):
    write_project(tmp_path)

    def run(*arguments, changes):
        flags = [part for key, value in changes.items() for part in ("--set", f"{key}={json.dumps(value)}")]
        code, out, err = call(monkeypatch, capsys, tmp_path, "config", *arguments, *flags)
        return code, out if "--json" in arguments else " ".join((out + err).split())

    return run


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (MUON | {"deepspeed.zero_stage": 3}, "Set deepspeed.zero_stage to 2"),
        (MUON | {"deepspeed.offload": "optimizer"}, "Set deepspeed.offload to none"),
        (EIGHT_BIT | {"deepspeed.offload": "optimizer"}, "Set deepspeed.offload to none"),
        (EIGHT_BIT | {f"{THEIRS}.type": "Lion"}, "cannot be set, since"),
        (MUON | {f"{THEIRS}.params.betas": [0.5, 0.6]}, "cannot be set, since"),
        ({"train.betas": [0.9, 0.95], f"{THEIRS}.params.betas": [0.5, 0.6]}, "is [0.5, 0.6], but"),
        ({"train.betas": [0.9, 0.95], f"{THEIRS}.type": "Lion"}, "would not be given"),
        *(({f"{THEIRS}.type": name}, "needs a GPU") for name in ("Lion", "lamb")),
        ({f"{THEIRS}.type": "MuAdam"}, "needs the package mup"),
        *(({"train.betas": betas}, "two numbers") for betas in ([], [0.9], [0.9, 1], [0.9, 0.9, 0.9])),
        ({"train.betas": [-0.1, 0.9]}, "train.betas"),
        ({"train.optimizer": "adamw8bit"}, "adamw_8bit"),
    ],
)
def test_what_cannot_work_is_refused(config, tmp_path, changes, said):
    code, text = config("check", changes=changes)
    assert code != 0
    assert said in text
    with pytest.raises(WorkbenchError):
        create(project_at(tmp_path, changes), "refused")
    assert not (tmp_path / "runs/refused").exists()


@pytest.mark.parametrize("changes", [MUON | {"dtype": "fp16"}, EIGHT_BIT | {"deepspeed.zero_stage": 3}])
def test_what_can_work_passes(config, changes):
    assert config("check", changes=changes | {"train.betas": [0.9, 0.95]})[0] == 0


@pytest.mark.parametrize("installed", [[], [SimpleNamespace(version="0.48.2")]])
def test_a_missing_or_old_bitsandbytes_gives_its_install_command(config, monkeypatch, installed):
    monkeypatch.setattr(optimizer_checks, "distributions", lambda name: installed)
    code, text = config("check", changes=EIGHT_BIT)
    assert code != 0
    assert "pip install 'bitsandbytes>=0.50'" in text


def test_deepspeeds_own_muon_gets_a_warning(config):
    code, text = config("check", changes={f"{THEIRS}.type": "Muon"})
    assert code == 0
    assert "set train.optimizer to muon" in text


@pytest.mark.parametrize(("changes", "highest"), [(MUON, 2), (EIGHT_BIT, 3)])
def test_the_plan_offers_only_what_the_optimizer_runs_with(config, changes, highest):
    options = json.loads(config("plan", "--json", changes=changes)[1])["options"]
    assert [(x["zero_stage"], x["offload"]) for x in options] == [(x, "none") for x in range(highest + 1)]
