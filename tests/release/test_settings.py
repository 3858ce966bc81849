"""Every key of the release's wb.yaml keeps its default, and what it allows on a resume and in a fork.

The lists below are checked against the release too, so that they cannot drift from what it did.
"""

import json
import shutil

import pytest

from tests.release.projects import NAME

pytestmark = pytest.mark.slow

PATHS = {
    "model",
    "data.train",
    "data.eval",
    "data.chat_template",
    "deepspeed.template",
    "ppo.reward_model",
    "ppo.pretrain_data",
    "grpo.reward_model",
}

# Each key has a valid value here that differs from the one in `stopped_project`.
MAY_CHANGE_ON_RESUME = {
    "data.train": "moved-chats.jsonl",
    "data.eval": "moved-held-out.jsonl",
    "train.micro_batch_size": 1,
    "train.attention": "eager",
    "train.packing": False,
    "train.compile": True,
    "train.gradient_checkpointing": True,
    "train.eval_every": 3,
    "train.save_every": 1,
    "train.keep_checkpoints": 1,
    "train.stats_every": 1,
    "train.max_skipped_steps": 1,
    "ppo.pretrain_data": "text.txt",
    "samples.prompts": ["hi"],
    "samples.every": 1,
    "samples.max_new_tokens": 1,
    "monitor.tensorboard": True,
    "monitor.wandb": "project",
    "deepspeed.template": "rendered.json",
    "deepspeed.overrides": {"steps_per_print": 7},
    "launch.nproc": 1,
    "launch.stall_seconds": 100,
    "launch.slurm": {"time": "1:00"},
}
MAY_CHANGE_IN_FORK = {
    "train.lr": 0.5,
    "train.schedule": "constant",
    "train.warmup": 1,
    "train.steps": 9,
    "train.epochs": 2,
    "train.dropout": 0.2,
}
ROLLOUTS = {
    "reward_model": "tiny",
    "reward_label": 1,
    "rewards": ["exact"],
    "max_new_tokens": 5,
    "temperature": 0.5,
    "kl_coef": 0.5,
    "clip_range": 0.5,
    "epochs": 2,
}
MAY_NOT_CHANGE = {
    "objective": "pretrain",
    "model": "other",
    "dtype": "bf16",
    "seed": 4,
    "data.slice": [0, 0.5],
    "data.eval_fraction": 0.5,
    "data.columns": {"prompt": "prompt"},
    "data.encoding": "cp1252",
    "data.skip_bad_rows": True,
    "data.chat_template": "plain",
    "data.train_on_prompt": True,
    "data.too_long": "drop",
    "data.block_size": 64,
    "data.global_sample_mapping": True,
    "train.batch_size": 8,
    "train.weight_decay": 0.5,
    "train.max_grad_norm": 0.5,
    "lora.rank": 8,
    "lora.alpha": 1,
    "lora.targets": ["q_proj"],
    "lora.base_4bit": True,
    "dpo.beta": 0.5,
    "dpo.label_smoothing": 0.2,
    **{f"ppo.{key}": value for key, value in ROLLOUTS.items()},
    "ppo.critic_lr": 0.5,
    "ppo.reward_clip": 1,
    "ppo.gamma": 0.5,
    "ppo.lam": 0.5,
    "ppo.whiten": False,
    "ppo.value_clip": 0.5,
    "ppo.value_coef": 0.5,
    "ppo.ema_decay": 0.5,
    "ppo.pretrain_coef": 0.5,
    **{f"grpo.{key}": value for key, value in ROLLOUTS.items()},
    "grpo.group_size": 2,
    "deepspeed.zero_stage": 1,
    "deepspeed.offload": "optimizer",
}
KEYS = [*MAY_CHANGE_ON_RESUME, *MAY_CHANGE_IN_FORK, *MAY_NOT_CHANGE]

# --slurm --print makes every check of a launch, and starts nothing.
RESUME = ["train", "--slurm", "--print", "--resume", NAME]
FORK = [*RESUME, "--name", "fork"]


@pytest.fixture(params=["release", "current"])
def version(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def empty_project(tmp_path):
    (tmp_path / "wb.yaml").write_text("version: 1\n")
    return tmp_path


@pytest.fixture
def project(stopped_project, tmp_path):
    """A copy of the stopped project, with the files that the changed settings name."""
    root = shutil.copytree(stopped_project, tmp_path / "project")
    for name in ("chats.jsonl", "held-out.jsonl"):
        shutil.copy(root / name, root / f"moved-{name}")
    deepspeed = json.loads((root / "runs" / NAME / "deepspeed.json").read_text())
    deepspeed |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    (root / "rendered.json").write_text(json.dumps(deepspeed))
    return root


def flatten(settings):
    """Map each dotted key to its value."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name != "stages":
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def set_flags(changes):
    flags = []
    for key, value in changes.items():
        text = value if isinstance(value, str) else json.dumps(value)
        flags += ["--set", f"{key}={text}"]
    return flags


def assert_refused(version, command, key, value, root):
    """Check that a command is refused because it changes this key, and return the message."""
    refusal = version.wb(*command, *set_flags({key: value}), cwd=root, expect=2).stderr
    # A value that is merely invalid exits with 2 as well, but its message does not give the run's value.
    assert f"{key} was " in refusal, refusal
    return refusal


def test_every_key_keeps_its_default(release, current, empty_project):
    expected = flatten(release.json("config", "show", cwd=empty_project))
    actual = flatten(current.json("config", "show", cwd=empty_project))
    assert sorted(expected) == sorted(["version", "stages", *KEYS])
    # As text, since 0 == 0.0 == False.
    assert {key: repr(actual.get(key, "missing")) for key in expected} == {
        key: repr(value) for key, value in expected.items()
    }


def test_every_key_reads_a_value_as_the_release_did(release, current, empty_project):
    flags = set_flags(MAY_CHANGE_ON_RESUME | MAY_CHANGE_IN_FORK | MAY_NOT_CHANGE)
    expected = flatten(release.json("config", "show", *flags, cwd=empty_project))
    actual = flatten(current.json("config", "show", *flags, cwd=empty_project))
    assert {key: actual.get(key, "missing") for key in expected} == expected


def test_only_paths_start_from_the_current_folder(version, empty_project):
    # The other keys that take any text. ascii is a valid encoding, and here also a file.
    text_keys = {"data.encoding", "monitor.wandb", "ppo.reward_label", "grpo.reward_label"}
    list_keys = {"lora.targets", "samples.prompts"}
    below = empty_project / "below"
    below.mkdir()
    (below / "ascii").touch()
    changes = dict.fromkeys(PATHS | text_keys, "ascii") | {key: ["ascii"] for key in list_keys}
    settings = flatten(version.json("config", "show", *set_flags(changes), cwd=below))
    assert {key: settings[key] for key in changes} == changes | dict.fromkeys(PATHS, "below/ascii")


def test_the_keys_that_may_change_on_resume(version, project):
    monitors = {key: value for key, value in MAY_CHANGE_ON_RESUME.items() if key.startswith("monitor.")}
    others = {key: value for key, value in MAY_CHANGE_ON_RESUME.items() if key not in monitors}
    for command in (RESUME, FORK):
        notes = version.wb(*command, *set_flags(others), cwd=project).stderr
        assert [key for key in others if key not in notes] == []
        # A monitor's package may not be installed, so these are only seen to be no part of a refusal.
        assert "monitor." not in assert_refused(version, [*command, *set_flags(monitors)], "seed", 4, project)


def test_the_keys_that_may_change_only_in_a_fork(version, project):
    version.wb(*FORK, *set_flags(MAY_CHANGE_IN_FORK), cwd=project)
    for key, value in MAY_CHANGE_IN_FORK.items():
        if key != "train.epochs":
            assert_refused(version, RESUME, key, value, project)

    # train.epochs counts only where train.steps is null.
    version.wb(*RESUME, "--set", "train.epochs=2", cwd=project)
    by_epochs = ["--set", "train.steps=null"]
    assert_refused(version, [*RESUME, *by_epochs], "train.epochs", 2, project)
    version.wb(*FORK, *by_epochs, "--set", "train.epochs=2", cwd=project)


@pytest.mark.parametrize("command", [RESUME, FORK], ids=["resume", "fork"])
def test_the_keys_that_may_not_change(version, command, project):
    refusal = version.wb(*command, *set_flags(MAY_NOT_CHANGE), cwd=project, expect=2).stderr
    assert [key for key in MAY_NOT_CHANGE if f": {key} was " not in refusal] == [], refusal
