"""`data.chat_template_kwargs`, from training to the saved run."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from tests.data.model_folders import unmarked_template
from tests.inference.support import CHATS, greedy, load, turns, write_llama, write_rows
from tests.projects import create, project_at, write_project
from tests.worker.many import train_all

KWARGS = {"mood": "say hi 12 34"}
SETTINGS = {
    "model": "base",
    "data.chat_template_kwargs": KWARGS,
    "train.steps": 1,
    "train.lr": 0.0,
    "train.stats_every": 0,
    "samples.every": 1,
    "samples.prompts": ["there"],
    "samples.max_new_tokens": 8,
}


@pytest.mark.slow
def test_the_variables_reach_samples_evaluation_and_chat(tmp_path, run):
    write_project(tmp_path, CHATS)
    base = write_llama(
        tmp_path / "base", "{{ mood }}" + unmarked_template("chatml"), tie_word_embeddings=False
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    # Stray bytes would all decode alike, so the model gets to write only letters.
    model = load(base)
    others = [token for token in range(len(tokenizer)) if not tokenizer.decode([token]).isalpha()]
    model.lm_head.weight[others] = 0
    model.save_pretrained(base)
    attempt = create(project_at(tmp_path, SETTINGS), "a")
    assert not train_all([attempt], tmp_path)["a"].outcome.error

    def prompt(**kwargs):
        options = {"add_generation_prompt": True, "return_dict": False}
        return tokenizer.apply_chat_template(turns("there"), **options, **kwargs)

    def answer(**kwargs):
        return tokenizer.decode(greedy(load(base), prompt(**kwargs), 8), skip_special_tokens=True)

    (sample,) = json.loads(attempt.samples.read_text().splitlines()[-1])["samples"]
    assert sample["answer"] == answer(**KWARGS) != answer()

    shutil.rmtree(tmp_path / ".wb/tokens")
    chat = ["chat", "a", "--prompt", "there", "--max-new-tokens", 1, "--json"]
    assert run(tmp_path, *chat)["answers"][0]["prompt_ids"] == prompt(**KWARGS)
    changed = run(tmp_path, *chat, "--set", "data.chat_template_kwargs.mood=model")
    assert changed["answers"][0]["prompt_ids"] == prompt(mood="model")

    def loss(row, *options):
        file = write_rows(tmp_path / "row.jsonl", [row])
        return run(tmp_path, "eval", "a", "--data", file, *options, "--json")["loss"]

    without = ("--set", "data.chat_template_kwargs.mood=''")
    assert (
        loss(CHATS[1])
        == loss(CHATS[1] | {"chat_template_kwargs": KWARGS}, *without)
        != loss(CHATS[1], *without)
    )
