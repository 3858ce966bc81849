"""transformers drops steps of some tokenizer.json files, such as SmolLM2's Digits. wb has to say so."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.inference.gguf.small_models import TOKENIZERS, write_tokenizer
from tests.projects import project_at, write_project
from workbench.data.prepare import prepare


def warnings_about_ids(root, model, answers):
    write_project(root, [{"prompt": "say", "completion": answer} for answer in answers])
    dataset = prepare(project_at(root, {"model": model, "data.add_tokens": ["<new>"]}), model)
    return [it.message for it in dataset.findings if it.level == "warning" and "tokenizer.json" in it.message]


@pytest.mark.parametrize(
    ("tokenizer_class", "answers", "line"),
    [
        ("GPT2Tokenizer", ["plain <new>", "words", "a  1", "b  2"], 3),
        ("GPT2Tokenizer", ["plain <new>", "words"], None),
        ("PreTrainedTokenizerFast", ["plain <new>", "a  1"], None),
    ],
)
def test_the_first_row_with_other_ids_than_the_files_is_named(tmp_path, tokenizer_class, answers, line):
    folder = tmp_path / "model"
    write_tokenizer(folder, TOKENIZERS["smollm"](), adds_bos=False, template=None)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": tokenizer_class}))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2" if "GPT2" in tokenizer_class else "llama"})
    )
    found = warnings_about_ids(tmp_path, str(folder), answers)
    assert [f":{line}." in message for message in found] == ([True] if line else [])


@pytest.mark.real
def test_smollm2_has_the_ids_of_its_file_or_a_warning(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = Tokenizer.from_pretrained(name).encode("a  1").ids
    differs = AutoTokenizer.from_pretrained(name).encode("a  1") != expected
    assert (len(expected), len(warnings_about_ids(tmp_path, name, ["a  1"]))) == (3, differs)
