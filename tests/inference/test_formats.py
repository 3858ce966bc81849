"""`data.format` and `data.system`, from training to the export."""

import json
import shutil

import pytest

from tests.inference.support import CHATS
from tests.projects import create, project_at, write_project
from tests.worker.many import train_all
from workbench.data.store import Store

SETTINGS = {
    "data.train": "reviews.csv",
    "data.system": "Judge.",
    "data.format": {"prompt": "Review: {{ sentence }}", "response": "{{ ['no', 'yes'][label | int] }}"},
    "train.steps": 1,
}


@pytest.mark.slow
def test_a_system_prompt_that_all_rows_have_is_used_by_blame_and_named_by_chat(tmp_path, run):
    write_project(tmp_path, [row | {"system": "Be brief."} for row in CHATS])
    assert not train_all([create(project_at(tmp_path, {"train.steps": 1}), "a")], tmp_path)["a"].outcome.error
    blame = ["blame", "a", "--prompt=q", "--response=hi", "--json"]
    assert run(tmp_path, *blame) == run(tmp_path, *blame, "--system", "Be brief.")
    assert "--system 'Be brief.'" in run(tmp_path, "chat", "a", "--prompt=q", "--max-new-tokens=1")[1]


@pytest.mark.slow
def test_every_command_prompts_as_training_did(tmp_path, run):
    write_project(tmp_path, CHATS)
    (tmp_path / "reviews.csv").write_text("sentence,label\n" + "".join(f"s{n},{n % 2}\n" for n in range(9)))
    attempt = create(project_at(tmp_path, SETTINGS), "a")
    assert not train_all([attempt], tmp_path)["a"].outcome.error

    def blamed(*options):
        return run(tmp_path, "blame", "a", "--prompt=Review: s1", "--response=yes", *options, "--json")[
            "rows"
        ]

    assert blamed() == blamed("--system", "Judge.") != blamed("--system", "")
    shutil.rmtree(tmp_path / ".wb/tokens")
    (tmp_path / "reviews.csv").unlink()

    def predicted(command, table, *options):
        (tmp_path / "new.csv").write_text(table)
        out = tmp_path / f"{command}.jsonl"
        run(
            tmp_path,
            command,
            "a",
            "--data",
            "new.csv",
            "--set=eval.max_new_tokens=2",
            *options,
            out,
            "--json",
        )
        return json.loads(out.read_text())

    judged = predicted("eval", "sentence,label\nfun,1\n", "--metric", "exact", "--predictions")
    unlabelled = predicted("predict", "sentence\nfun\n", "--out")
    assert unlabelled["prompt"] == judged["prompt"] == "Review: fun"
    prompt = [257, *b"Judge.", 256, 258, *b"Review: fun", 256, 259]
    stores = [Store("", facts.parent) for facts in tmp_path.glob(".wb/tokens/*/facts.json")]
    assert sorted(store[0].input_ids.tolist() for store in stores) == [prompt, [*prompt, *b"yes", 256]]
    assert (judged["reference"], unlabelled["reference"]) == ("yes", None)

    def chat_ids(*options):
        reply = run(tmp_path, "chat", "a", "--prompt", "q", "--max-new-tokens", 1, *options, "--json")
        return reply["answers"][0]["prompt_ids"]

    question = [258, *b"q", 256, 259]
    assert chat_ids() == [257, *b"Judge.", 256, *question]
    assert chat_ids("--system", "No.") == [257, *b"No.", 256, *question]
    assert chat_ids("--system", "") == question

    assert run(tmp_path, "export", "a", "out", "--json")["system_prompt"] == "Judge."
    assert "Judge." in (tmp_path / "out/README.md").read_text()
