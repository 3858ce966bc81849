"""A saved model is its source's folder, with only what training changed."""

import json
from pathlib import PurePath

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.data.model_folders import unmarked_template
from tests.inference.support import write_llama
from workbench.data.tokenizer import read_tokenizer
from workbench.nn import tokens
from workbench.nn.loading import load_base
from workbench.nn.saving import save_model
from workbench.nn.source_files import MAX_FILE_BYTES, still_true

TEXT = "hi there</s><|eot_id|>  12 <new> 模型"
KEPT = ["LICENSE", "tokenizer.model", "preprocessor_config.json", "modeling_own.py", "extra/notes.txt"]
STALE = [
    "README.md", "pytorch_model.bin", "pytorch_model.bin.index.json", "model-00001-of-00002.safetensors",
    "q4.gguf", "onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth", "original/params.json",
    "trainer_state.json", "training_args.bin", "eval_results.json", "runs/a/events.out.tfevents.1",
    "quantize_config.json", "Modelfile", ".git/config", ".gitattributes", "predictions.jsonl",
    "project/wb.yaml", "project/rows.txt",
]  # fmt: skip
SAMPLING = {"temperature": 0.6, "repetition_penalty": 1.1, "max_new_tokens": 77, "top_k": 50, "own": [1]}


def read(path):
    return json.loads(path.read_text())


def edit(path, without=(), **changes):
    content = read(path) if path.exists() else {}
    path.write_text(json.dumps({key: content[key] for key in content.keys() - without} | changes))


@pytest.fixture
def source(tmp_path):
    """A model as transformers 4 wrote it, among the files that a repository has."""
    folder = write_llama(tmp_path / "source")
    edit(
        folder / "config.json",
        without={"rope_parameters", "dtype", "head_dim"},
        rope_theta=100000,
        rope_scaling=None,
        torch_dtype="float32",
        transformers_version="4.42.3",
        own={"kept": True},
    )
    edit(folder / "generation_config.json", **SAMPLING)
    listed = {str(entry.pop("id")): entry for entry in read(folder / "tokenizer.json")["added_tokens"]}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=listed, chat_template="{{ messages }}")
    edit(folder / "special_tokens_map.json", bos_token="<s>", eos_token="</s>", pad_token="</s>")
    for name in KEPT + STALE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_every_file_and_key_is_kept_but_stale_weights_and_the_card(source, tmp_path):
    (tmp_path / "private.txt").write_text("not the model's")
    (source / "NOTICE").symlink_to(tmp_path / "private.txt")
    tokenizer, out = read_tokenizer(str(source)), tmp_path / "out"
    save_model(load_base(str(source), "bf16"), out, None, tokenizer, [tokenizer.eos_token_id])
    assert files(out) == files(source) - {*STALE, "NOTICE"}
    assert read(out / "config.json") == read(source / "config.json") | {"torch_dtype": "bfloat16"}
    assert read(out / "generation_config.json") == read(source / "generation_config.json")
    for name in files(out) - {"config.json", "generation_config.json", "model.safetensors"}:
        assert (out / name).read_bytes() == (source / name).read_bytes(), name


def test_a_damaged_generation_config_does_not_cost_the_trained_model(source, tmp_path):
    (source / "generation_config.json").write_text("{")
    tokenizer = read_tokenizer(str(source))
    save_model(load_base(str(source), "fp32"), tmp_path / "out", None, tokenizer, [tokenizer.eos_token_id])
    assert read(tmp_path / "out/generation_config.json")["eos_token_id"] == tokenizer.eos_token_id


def test_a_large_file_is_taken_for_weights():
    assert still_true({PurePath("a.new"): MAX_FILE_BYTES + 1, PurePath("b.new"): 9}) == [PurePath("b.new")]


def test_a_model_that_lies_in_a_project_does_not_bring_its_data(source, tmp_path):
    for name in ("wb.yaml", "patients.jsonl"):
        (source / name).write_text("{}")
    save_model(load_base(str(source), "fp32"), tmp_path / "out", None, read_tokenizer(str(source)), [])
    assert {"LICENSE", "preprocessor_config.json"} <= files(tmp_path / "out")
    assert not {"wb.yaml", "patients.jsonl", "extra/notes.txt"} & files(tmp_path / "out")


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_learnt_stop_token_reaches_every_place_that_servers_read(source, tmp_path, is_adapter):
    tokenizer, out = read_tokenizer(str(source)), tmp_path / "out"
    tokenizer.chat_template = unmarked_template("llama3")
    old, new = tokenizer.convert_tokens_to_ids(["</s>", "<|eot_id|>"])
    model = load_base(str(source), "fp32")
    if is_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        model.replaced_weights, model.base_digest = {}, None
    save_model(model, out, None, tokenizer, [new])

    generation = read(out / "generation_config.json")
    assert generation.items() >= (SAMPLING | {"eos_token_id": [old, new]}).items()
    assert GenerationConfig.from_pretrained(out).eos_token_id == [old, new]
    if is_adapter:
        assert not (out / "config.json").exists()
    else:
        assert read(out / "config.json") == read(source / "config.json") | {"eos_token_id": [old, new]}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        assert read(out / name)["eos_token"] == "<|eot_id|>"
    served = AutoTokenizer.from_pretrained(out)
    assert (served.eos_token_id, served(TEXT).input_ids) == (new, tokenizer(TEXT).input_ids)
    assert (
        served.chat_template
        == read(out / "tokenizer_config.json")["chat_template"]
        == tokenizer.chat_template
    )
    assert read_tokenizer(str(out)).eos_token_id == old  # so that a later stage ends documents as before


def test_eos_is_the_original_again_once_a_template_writes_it(source, tmp_path):
    folder = source
    for style, stop in [("llama3", "<|eot_id|>"), ("chatml", "<|im_end|>"), (None, "<end_of_turn>")]:
        tokenizer = read_tokenizer(str(folder))
        tokenizer.chat_template = unmarked_template(style) if style else "{{ eos_token }}<end_of_turn>"
        model, folder = load_base(str(folder), "fp32"), tmp_path / str(style)
        save_model(model, folder, None, tokenizer, [tokenizer.convert_tokens_to_ids(stop)])
        assert AutoTokenizer.from_pretrained(folder).eos_token == (stop if style else "</s>")
        assert read_tokenizer(str(folder)).eos_token == "</s>"
    assert len(read(folder / "config.json")["eos_token_id"]) == 4


def test_added_tokens_are_written_into_the_files_of_the_source(source, tmp_path):
    model, tokenizer, out = load_base(str(source), "fp32"), read_tokenizer(str(source)), tmp_path / "out"
    tokenizer.add_tokens(["<new>"], special_tokens=True)
    (index,) = tokens.add_rows(model, str(source), ["<new>"])
    save_model(model, out, None, tokenizer, [])
    assert read(out / "config.json") == read(source / "config.json") | {"vocab_size": index + 1}
    assert read(out / "tokenizer_config.json")["added_tokens_decoder"][str(index)]["content"] == "<new>"
    assert read(out / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert AutoTokenizer.from_pretrained(out)(TEXT).input_ids == tokenizer(TEXT).input_ids
    assert index in tokenizer(TEXT).input_ids
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), model.state_dict())


def test_a_reward_model_changes_only_its_class_labels_and_pad_token(source, tmp_path):
    tokenizer, out = read_tokenizer(str(source)), tmp_path / "out"
    save_model(load_base(str(source), "fp32", "score"), out, None, tokenizer, [])
    before, after = read(source / "config.json"), read(out / "config.json")
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"architectures", "id2label", "label2id", "pad_token_id"}
    assert AutoConfig.from_pretrained(out).num_labels == 1
    assert AutoTokenizer.from_pretrained(out).pad_token_id == after["pad_token_id"] != tokenizer.eos_token_id
    assert not (out / "generation_config.json").exists()


def test_a_tokenizer_that_the_files_of_the_source_cannot_give_is_saved_as_it_is(source, tmp_path):
    tokenizer = read_tokenizer(str(write_llama(tmp_path / "other", pieces=True)))
    save_model(load_base(str(source), "fp32"), tmp_path / "out", None, tokenizer, [], origin=str(source))
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT).input_ids == tokenizer(TEXT).input_ids
