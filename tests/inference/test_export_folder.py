"""What an export leaves on disk when it is cut short, and what it tells whoever serves it."""

import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from transformers import AutoConfig, AutoTokenizer

from tests.inference.support import CHATS, write_rows
from tests.projects import create, project_at, write_project
from workbench.data.dataset import Example
from workbench.inference.export_record import common_system_prompt, export_record
from workbench.inference.serving import transformers_command
from workbench.inference.stored_model import StoredModel
from workbench.runs.job import Job

WRITES_AND_WAITS = """
import pathlib, sys
from workbench.inference.destination import staged
with staged(pathlib.Path(sys.argv[1])) as staging:
    (staging.folder / "weights").write_text("half")
    (staging.scratch / "more").write_text("half")
    print(flush=True)
    input()
"""


def test_sigkill_to_its_whole_process_group_leaves_nothing(tmp_path):
    parent = tmp_path / "a b; $(c)"
    parent.mkdir()
    command = [sys.executable, "-c", WRITES_AND_WAITS, parent / "new/out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:
        process.stdout.readline()
        assert len(list(parent.glob(".*/*/*"))) == 2
        os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while list(parent.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not list(parent.iterdir())


def test_a_write_that_the_disk_refuses_leaves_nothing(run, trained, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # less than the weights
    try:
        _, said = run(tmp_path, "export", trained / "base", "new/out", expect=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "new/out: cannot write the export" in said
    assert not list(tmp_path.iterdir())


def test_it_ends_with_the_command_that_serves_it(run, trained, tmp_path):
    variables = "data.chat_template_kwargs={enable_thinking: false}"
    said, _ = run(tmp_path, "export", "--no-check", "--set", variables, "--", trained / "runs/sft", "-[b] 'c")
    assert shlex.split(said.splitlines()[-1]) == [
        *("transformers", "serve", "./-[b] 'c"),
        *("--chat-template-kwargs", '{"enable_thinking": false}'),
    ]
    assert run(tmp_path, "export", trained / "runs/reward", "reward", "--no-check", "--json")["serve"] is None


def example_with(system):
    messages = [{"role": "system", "content": system}] if system is not None else []
    return Example(np.zeros(1), np.zeros(1), "a", 1, messages=[*messages, {"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("prompts", "common"), [(["a", "a"], "a"), (["a", "b"], None), (["a", None], None), ([None, "a"], None)]
)
def test_a_system_prompt_is_common_only_if_every_row_has_it(prompts, common):
    assert common_system_prompt(map(example_with, prompts)) == common


def test_the_system_prompt_is_recorded_for_as_long_as_the_rows_are_there(tmp_path):
    write_project(tmp_path, CHATS)
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"system": "Be [b]brief."} for row in CHATS])
    project = project_at(tmp_path, {"data.train": rows.name})
    job = Job.read(create(project, "a"))

    def recorded():
        return export_record(StoredModel("a", project, job.model, job=job))

    assert recorded().system_prompt == "Be [b]brief."
    assert transformers_command("out", recorded()) == "transformers serve out"
    shutil.rmtree(project.cache / "tokens")
    assert recorded().system_prompt == "Be [b]brief."
    shutil.rmtree(project.cache / "tokens")
    write_rows(rows, [row | {"system": "Another."} for row in CHATS])
    assert recorded().system_prompt is None


def test_a_model_that_an_earlier_wb_saved_is_exported_in_the_spelling_of_its_base(run, trained, tmp_path):
    root = shutil.copytree(trained, tmp_path / "project")
    saved, base = root / "runs/sft/model", root / "base"
    config = json.loads((base / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (base / "config.json").write_text(json.dumps(config))
    os.utime(base / "config.json", (0, 0))
    job = root / "runs/sft/attempts/1/job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"model": str(base)}))
    AutoConfig.from_pretrained(saved).save_pretrained(saved)
    AutoTokenizer.from_pretrained(saved).save_pretrained(saved)

    run(root, "export", "sft", "out", "--no-check")
    exported = json.loads((root / "out/config.json").read_text())
    assert exported == config | {"dtype": "bfloat16", "eos_token_id": exported["eos_token_id"]}
    tokenizer = AutoTokenizer.from_pretrained(root / "out")
    assert tokenizer.convert_ids_to_tokens(exported["eos_token_id"]) == ["</s>", "<|eot_id|>"]
    assert tokenizer.eos_token == "<|eot_id|>"
    assert (root / "out/tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
