"""Every command, argument and flag of the release still works, and `--json` keeps its keys and their types.

The release itself says what is expected: its help lists the flags, and both versions run each example.
"""

import json
import os
import re
import shlex
import shutil

import pytest

from tests.release.projects import write_project
from tests.release.shapes import assert_keeps_keys

pytestmark = pytest.mark.slow

# These run in a copy of `stopped_project`, whose run is called pinned. One that begins with `rlhf:` runs in
# the project of that name, which has stages and no runs.
EXAMPLES = [
    "--version",
    "help train",
    "init new --recipe dpo --model tiny --dtype fp32 --data pairs.jsonl --from-deepspeed ds.json",
    *(f"init new --recipe {recipe} --model tiny" for recipe in ("sft", "pretrain", "rlhf", "grpo")),
    "config show --set seed=1 --set train.lr=0.5 --json",
    "rlhf: config show --stage ppo --json",
    "config get train --set seed=1 --json",
    "rlhf: config get ppo.rewards --stage ppo --json",
    "config set train.lr 1e-4",
    "config set train.lr=1e-4",
    "config render --dtype bf16 --zero 3 --role train --set seed=1 --json",
    "rlhf: config render --role eval --stage ppo --json",
    "config check ds.json --world-size 2 --json",
    "config check --set data.train=missing.jsonl --json",
    "rlhf: config check --stage ppo --json",
    "config plan --gpus 2 --gpu-memory 24 --host-memory 64 --model tiny --dtype bf16 --set seed=1 --json",
    "rlhf: config plan --json",
    "rlhf: config plan --stage ppo --json",
    "data preview --rows 2 --data chats.jsonl --model tiny --set seed=1 --json",
    "data preview --data text.txt --set objective=pretrain --json",
    "rlhf: data preview --stage reward --json",
    "rlhf: data preview --stage ppo --json",
    "data stats --data chats.jsonl --model tiny --set seed=1 --json",
    "rlhf: data stats --stage reward --json",
    "data order --data chats.jsonl --model tiny --set seed=1 --json",
    "rlhf: data order --stage ppo --json",
    "doctor tiny --data chats.jsonl --batches 1 --modules --set seed=1 --json",
    "rlhf: doctor --model tiny --stage reward --batches 1 --json",
    # Real training, and the JSON that it prints, is in test_resume.py.
    "train --slurm --print --name other --model tiny --data chats.jsonl --dtype bf16 --zero 1 --nproc 1"
    " --steps 2 --set seed=1 --detach --no-tui --nnodes 1 --node-rank 0 --rdzv-endpoint localhost:29500",
    "train --slurm --resume pinned --json",
    "rlhf: train --slurm --stage sft --json",
    "watch",
    "watch pinned latest",
    "runs list --json",
    "runs show --json",
    "runs show pinned --csv",
    "inspect tiny --json",
    "inspect pinned --state exp_avg --step 3 --filter q_proj --filter=v_proj --group --check --json",
    "inspect --sort relative_change --reverse --diff pinned --cast fp16 --json pinned",
    *(f"inspect pinned --state {state} --csv" for state in ("weights", "master", "exp_avg_sq")),
    *(f"inspect tiny --cast {dtype}" for dtype in ("bf16", "float8")),
    "eval pinned --data chats.jsonl --step 3 --dtype float32 --set data.block_size=64 --json",
    "eval tiny --data pairs.jsonl --json",
    "chat pinned --prompt hi --system brief --temperature 0.5 --seed 1 --max-new-tokens 4 --step 3"
    " --dtype fp32 --set seed=1 --json",
    "chat tiny --plain --prompt hi --max-new-tokens 4",
    "export pinned out --dtype bf16 --step 3 --no-check --set seed=1 --json",
    "completion bash",
    "completion zsh",
]
# These cannot succeed here. A usage error exits with 2 as well, so each has a word that only its own cause
# would bring into the message.
REFUSED = {
    "runs stop pinned --now": "stopped",
    "runs save pinned": "stopped",
    "runs eval pinned": "stopped",
    "runs set-lr pinned 1e-5": "stopped",
    "inspect tiny --tui": "terminal",
    "eval pinned --label good": "classifier",
    "export pinned out --ema": "model-ema",
    "export pinned out --model tiny": "checkpoint",
}


def read_help(version, command, cwd):
    """Return the subcommands in a command's help, and its flags, each with whether it takes a value."""
    text = version.wb(*command, "--help", cwd=cwd).stdout
    # A group lists its subcommands after its options, under one heading or several.
    sections = re.findall(r"^(?!Options|Arguments|Example)[A-Z]\w+:\n((?:  .*\n)+)", text, re.M)
    subcommands = re.findall(r"^  ([a-z]\S*)", "".join(sections), re.M)
    flags = {}
    # Click and argparse both write `  -h, --help  Text` and `  --step N  Text`.
    for names, value in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", text, re.M):
        for name in names.split(", "):
            flags[name] = bool(value)
    return subcommands, flags


def list_flags(version, cwd, command=()):
    """Map `wb`, and every command and subcommand under it, to its flags."""
    subcommands, flags = read_help(version, command, cwd)
    found = {command: flags}
    for subcommand in subcommands:
        found |= list_flags(version, cwd, (*command, subcommand))
    return found


@pytest.fixture(scope="module")
def released_flags(release, tmp_path_factory):
    flags = list_flags(release, tmp_path_factory.mktemp("empty"))
    assert len(flags) == 28  # wb, its 12 commands and their 15 subcommands
    assert flags["inspect",]["--step"] and not flags["train",]["--detach"]
    return flags


def words_of(example):
    return shlex.split(example.removeprefix("rlhf:"))


@pytest.fixture
def run_in_both(release, current, stopped_project, tmp_path):
    """A function that runs an example with the release and with the working tree, each in its own project."""
    sbatch = tmp_path / "sbatch"
    sbatch.write_text("#!/bin/bash\ncat > /dev/null; echo 12\n")
    sbatch.chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    def run(version, root, example):
        if example.startswith("rlhf:"):
            write_project(root, "rlhf")
        else:
            shutil.copytree(stopped_project, root)
        # The misspelt key gives `config check` a finding to print.
        deepspeed = {"train_batch_size": 8, "zero_optimization": {"stage": 2}, "gradient_cliping": 1.0}
        (root / "ds.json").write_text(json.dumps(deepspeed))
        return version.wb(*words_of(example), cwd=root, env=env, expect=None)

    return lambda example: (
        run(release, tmp_path / "release", example),
        run(current, tmp_path / "current", example),
    )


def test_help_lists_every_command_and_flag_of_the_release(released_flags, current, tmp_path):
    listed = list_flags(current, tmp_path)
    for command, flags in released_flags.items():
        assert command in listed
        assert flags.items() <= listed[command].items(), command
        assert current.wb(*command, "-h", cwd=tmp_path).stdout.lower().startswith("usage: wb")


def test_the_examples_try_every_command_and_flag_of_the_release(released_flags):
    for command, flags in released_flags.items():
        tried = set()
        for words in map(words_of, [*EXAMPLES, *REFUSED]):
            if tuple(words[: len(command)]) == command:
                tried.update(words)
        assert tried, command
        assert set(flags) - {"-h", "--help"} <= tried, command


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[:60])
def test_an_example_still_works(example, run_in_both):
    expected, actual = run_in_both(example)
    assert expected.returncode in (0, 1), expected.stderr  # 1 is a check's verdict
    assert actual.returncode == expected.returncode, actual.stdout + actual.stderr
    assert bool(actual.stdout) == bool(expected.stdout)
    if "--json" in example:
        assert_keeps_keys(json.loads(actual.stdout), json.loads(expected.stdout))
    elif "--csv" in example:
        columns = set(actual.stdout.splitlines()[0].split(","))
        assert columns >= set(expected.stdout.splitlines()[0].split(","))
    else:
        assert expected.returncode == 0, expected.stderr


@pytest.mark.parametrize("example", REFUSED)
def test_an_example_is_refused_for_its_own_cause(example, run_in_both):
    for result in run_in_both(example):
        assert result.returncode == 2
        assert REFUSED[example] in result.stderr
