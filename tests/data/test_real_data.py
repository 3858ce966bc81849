"""Public data files with published tokenizers."""

import json

import pytest

from tests.cli import shared_data
from tests.data.model_folders import reference_tokenizer
from tests.data.projects import examined, prepared, project_of, refusal, trained
from workbench.data import stats
from workbench.data.tokenizer import load_tokenizer

pytestmark = pytest.mark.real

SMOL, GPT2 = MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
ROWS = {
    "alpaca.json": 999, "alpaca-short.json": 1100, "alpaca-zh.json": 1000, "sharegpt.json": 500,
    "messages.jsonl": 125, "tools.jsonl": 96, "tools-sharegpt.json": 291, "preference.jsonl": 100,
    "preference-alpaca.json": 1100, "preference-messages.jsonl": 16, "preference-sharegpt.json": 149,
    "gsm8k.jsonl": 1319, "gsm8k.parquet": 1319, "rl-prompts.jsonl": 100, "mgsm-th.tsv": 250,
    "sst2.tsv": 11985, "qa.csv": 211, "text.txt": 1,
}  # fmt: skip
COLUMNS = {
    "mgsm-th.tsv": {"prompt": 1, "response": 2},
    "sst2.tsv": {"prompt": "sentence", "response": "label"},
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ROWS)
def test_every_file_loads_whole(tmp_path, name, model):
    settings = {"train": str(shared_data(name)), "model": model, "columns": COLUMNS.get(name, {})}
    if name.startswith("tools") and model == SMOL:
        assert "would drop the tool calls" in refusal(examined, tmp_path, **settings)
        settings["chat_template"] = "plain"
    totals = stats.totals(examined(tmp_path, **settings))
    assert totals["rows"] == ROWS[name]
    assert name == "text.txt" or totals["examples"] + totals["dropped"] == ROWS[name]


@pytest.mark.parametrize("model", MODELS)
def test_ids_are_the_templates_and_the_loss_mask_covers_the_completions(tmp_path, model):
    path = shared_data("messages.jsonl")
    tokenizer = load_tokenizer(project_of(tmp_path), model)
    dataset = prepared(tmp_path, train=str(path), model=model, block_size=8192)
    for example, line in zip(dataset.train, path.read_text().splitlines(), strict=True):
        messages = json.loads(line)["messages"]
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        assert example.input_ids.tolist() == ids[: dataset.block_size]
        answers = [turn["content"] + tokenizer.eos_token for turn in messages if turn["role"] == "assistant"]
        assert example.cut or trained(example, tokenizer) == answers


@pytest.mark.parametrize("model", MODELS)
def test_text_has_the_tokens_of_the_whole_file(tmp_path, model):
    path, tokenizer = shared_data("text.txt"), reference_tokenizer(model)
    dataset = prepared(tmp_path, train=str(path), model=model, objective="pretrain")
    stream = [token for example in dataset.train for token in example.input_ids.tolist()]
    assert stream == [*tokenizer.encode(path.read_text()), tokenizer.eos_token_id]


def test_an_unknown_model_is_bad_input(tmp_path):
    error = refusal(prepared, tmp_path, [{"text": "a"}], model="distilbert/no-such-model")
    assert "cannot load" in error and "distilbert/no-such-model" in error
