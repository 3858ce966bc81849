import json
import os
import shutil

import pytest
from filelock import FileLock

from tests.cli import call
from tests.data.model_folders import unmarked_template
from tests.inference.fine_tune import fine_tune as fine_tune
from tests.inference.support import CHATS, PAIRS, load, write_llama, write_rows
from tests.projects import create, project_at, write_project
from tests.worker.faults import Faults
from tests.worker.many import train_all

COMMON = {
    "model": "base",
    "data.chat_template": "llama3.jinja",
    "data.eval_fraction": 0.25,
    "train.steps": 2,
    "train.lr": 0.01,
    "train.warmup": 0,
    "train.schedule": "constant",
    "train.stats_every": 0,
    "samples.every": 0,
}
ON_PAIRS = {"data.train": "pairs.jsonl"}
RUNS = {
    "sft": {"dtype": "bf16", "train.save_every": 1, "deepspeed.zero_stage": 3},
    "stop-at-1-sft": {"deepspeed.zero_stage": 0},
    "lora": {"lora.rank": 2, "dtype": "bf16"},
    "text": {"objective": "pretrain", "data.train": "text.txt", "data.block_size": 16},
    "reward": ON_PAIRS | {"objective": "reward"},
    "lora-reward": ON_PAIRS | {"objective": "reward", "lora.rank": 2},
    "dpo": ON_PAIRS | {"objective": "dpo", "model": "adapter", "lora.rank": 2},
    "ppo": {
        "objective": "ppo",
        "ppo": {"rewards": [{"pattern": "a"}], "max_new_tokens": 4, "ema_decay": 0.5},
    },
}


def write_inputs(root):
    write_project(root, CHATS)
    write_llama(root / "base")
    write_rows(root / "pairs.jsonl", PAIRS)
    (root / "text.txt").write_text("the user and the model say hi there\n" * 12)
    (root / "llama3.jinja").write_text(unmarked_template("llama3"))


def _train(root):
    import peft

    write_inputs(root)
    adapter = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    peft.get_peft_model(load(str(root / "base")), adapter).save_pretrained(root / "adapter")
    attempts = [create(project_at(root, COMMON | own), name) for name, own in RUNS.items()]
    readers = train_all(attempts, root, faults={"stop-at-1-sft": Faults(stop_at=1)})
    assert not [reader.outcome.error for reader in readers.values() if reader.outcome.error]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A copy of a project with a run of each kind, trained once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "trained"
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            _train(root)
    return shutil.copytree(root, own / "trained-copy")


@pytest.fixture
def run(monkeypatch, capsys):
    """Calls wb in this process. Returns its JSON if it was asked for any, else stdout and stderr."""

    def run(folder, *arguments, expect=0):
        capsys.readouterr()
        code, out, err = call(monkeypatch, capsys, folder, *arguments)
        assert code == expect, out + err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else (out, err)

    return run
