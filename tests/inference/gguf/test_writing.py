"""What `wb export --format gguf` writes and refuses. test_llama_cpp.py runs such files in llama.cpp."""

import json
import shutil
import sys
from collections import namedtuple

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers, pre_tokenizers
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.inference.gguf.small_models import (
    END_OF_TURN,
    LLAMA3_ROPE,
    TAG,
    TEMPLATE,
    TEXTS,
    TOKENIZERS,
    YARN,
    byte_level,
    rope,
    split,
    write_family,
)
from tests.inference.support import load
from workbench.inference import loading
from workbench.inference.gguf import architecture, vocabulary, writing
from workbench.inference.gguf import pre_tokenizers as known

DOWN = "model.layers.1.mlp.down_proj.weight"


def read(folder):
    """Return a GGUF export's keys and its tensors."""
    reader = gguf.GGUFReader(folder / "model.gguf")
    keys = {name: field.contents() for name, field in reader.fields.items()}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def values(tensor):
    return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())


@pytest.fixture
def export(run, tmp_path):
    def export(model, *flags, project=tmp_path, out="out"):
        run(project, "export", model, tmp_path / out, "--format=gguf", "--no-check", *flags)
        return read(tmp_path / out)

    return export


@pytest.fixture
def refusal(run, tmp_path):
    """Returns the error of an export that must fail and leave nothing."""

    def refusal(model, *flags, expect=2):
        before = set(tmp_path.iterdir())
        _, error = run(tmp_path, "export", model, "out", "--format=gguf", *flags, expect=expect)
        assert set(tmp_path.iterdir()) == before
        return " ".join(error.split())

    return refusal


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "smollm2", intermediate_size=80)


@pytest.mark.parametrize("quantization", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_matrices_are_rounded_once_and_vectors_not_at_all(export, llama, monkeypatch, quantization):
    monkeypatch.setattr(writing, "CHUNK_ELEMENTS", 1)  # a head at a time
    _, tensors = export(llama, "--quantize", quantization.upper())
    source = load_file(llama / "model.safetensors")
    query = source["model.layers.0.self_attn.q_proj.weight"]
    rows = [16 * head + index + half for head in range(4) for index in range(8) for half in (0, 8)]
    wanted = gguf.GGMLQuantizationType[quantization.upper()]
    assert (
        tensors["blk.0.attn_q.weight"].data.tobytes() == gguf.quantize(query[rows].numpy(), wanted).tobytes()
    )
    assert torch.equal(values(tensors["output_norm.weight"]), source["model.norm.weight"])
    assert "output.weight" not in tensors
    if quantization.startswith("q"):  # blocks of 32 do not divide a row of 80
        types = [tensors[name].tensor_type.name for name in ("blk.0.ffn_down.weight", "token_embd.weight")]
        assert types == ["F16", "Q8_0"]


def test_the_result_and_the_tokenizers_keys(run, llama, tmp_path):
    result = run(tmp_path, "export", llama, "my model", "--format=gguf", "--dtype=bfloat16", "--json")
    assert (result["format"], result["dtype"]) == ("gguf", "bf16")
    assert result["parameters"] == load(llama).num_parameters()
    assert result["bytes"] == (tmp_path / "my model/model.gguf").stat().st_size
    assert result["serve"].startswith("llama-server --model 'my model/model.gguf'")
    keys, _ = read(tmp_path / "my model")
    tokens = keys["tokenizer.ggml.tokens"]
    types = dict(zip(tokens, map(gguf.TokenType, keys["tokenizer.ggml.token_type"]), strict=True))
    assert [types[token].name for token in (END_OF_TURN, TAG, tokens[-1])] == [
        "CONTROL",
        "USER_DEFINED",
        "UNUSED",
    ]
    assert tokens[keys["tokenizer.ggml.eot_token_id"]] == END_OF_TURN
    assert (keys["tokenizer.chat_template"], keys["tokenizer.ggml.pre"]) == (TEMPLATE, "smollm")


@pytest.mark.parametrize("name", ["sft", "lora", "dpo"])
def test_a_run_is_read_from_its_masters_without_loading_a_model(
    run, export, trained, tmp_path, monkeypatch, name
):
    run(trained, "export", name, tmp_path / "hf", "--dtype=fp32", "--no-check")
    monkeypatch.setattr(loading, "load", None)
    monkeypatch.setattr(
        vocabulary, "identify", lambda _: "gpt-2"
    )  # these runs' tokenizer is like no real one
    keys, tensors = export(name, "--quantize=f32", project=trained)
    expected = load_file(tmp_path / "hf/model.safetensors")[DOWN]
    torch.testing.assert_close(values(tensors["blk.1.ffn_down.weight"]), expected, rtol=0, atol=1e-7)
    assert not torch.equal(expected, load_file(trained / "base/model.safetensors")[DOWN])
    stops = json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"]
    assert {keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]} == set(stops)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"trainable_token_indices": [3, 4]},
        {"alpha_pattern": {"down_proj": 1}},
        {"target_modules": ["down_proj", "lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_adapter_is_merged_as_peft_merges_it(export, llama, tmp_path, options):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(load(str(llama)), config)
    adapted.save_pretrained(tmp_path / "adapter")
    _, tensors = export(tmp_path / "adapter", "--quantize=f32")
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(values(tensors["blk.1.ffn_down.weight"]), expected[DOWN])
    output = tensors.get("output.weight", tensors["token_embd.weight"])
    torch.testing.assert_close(values(output), expected["lm_head.weight"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_needs_the_loader_is_not_held_in_fp32_for_8_bits(
    export, llama, tmp_path, monkeypatch
):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_dora=True)
    adapted = peft.get_peft_model(load(str(llama)), config)
    adapted.save_pretrained(tmp_path / "adapter")
    models, load_model = [], loading.load
    monkeypatch.setattr(loading, "load", lambda *a, **k: models.append(load_model(*a, **k)) or models[-1])
    _, tensors = export(tmp_path / "adapter", "--quantize=q8_0")
    assert [model.dtype for model in models] == [torch.float16]
    tensor = tensors["blk.1.ffn_up.weight"]
    expected = adapted.merge_and_unload().state_dict()["model.layers.1.mlp.up_proj.weight"]
    assert tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0
    rounded_once = gguf.dequantize(gguf.quantize(expected.numpy(), tensor.tensor_type), tensor.tensor_type)
    assert (values(tensor) - expected).norm() < 1.02 * np.linalg.norm(rounded_once - expected.numpy())


def test_llama_3s_frequencies_are_those_of_transformers():
    parameters = LLAMA3_ROPE | {"rope_theta": 500_000.0, "original_max_position_embeddings": 8192}
    config = LlamaConfig(rope_parameters=parameters, max_position_embeddings=131_072)
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    unscaled = 500_000.0 ** -(np.arange(0, 128, 2) / 128)
    np.testing.assert_allclose(
        unscaled / architecture.llama3_rope_divisors(parameters, 128), expected, rtol=1e-5
    )


def test_a_sliding_window_that_llama_cpp_lacks_shortens_the_context(export, tmp_path):
    keys, _ = export(write_family(tmp_path / "model", "mistral"))
    assert keys["llama.context_length"] == 256


def test_each_pre_tokenizer_is_known_by_its_steps_and_splits_the_test_texts_its_own_way():
    names = {"gpt2": "gpt-2", "smollm": "smollm", "llama3": "llama-bpe", "llama3-merging": "dbrx"}
    names |= {"qwen": "qwen2", "tekken": "tekken"}
    splits = set()
    for ours, expected in names.items():
        tokenizer = TOKENIZERS[ours]()
        assert known.identify(json.loads(tokenizer.to_str())) == expected
        splits.add(tuple(tokenizer.encode("".join(TEXTS)).ids))
    assert len(splits) == len(known.PRE_TOKENIZERS)


UNKNOWN_TOKENIZERS = {
    "another pattern": lambda: byte_level(split(r"\p{N}{1,2}"), use_regex=True),
    "digits in runs": lambda: byte_level(pre_tokenizers.Digits(individual_digits=False), use_regex=True),
    "no split": byte_level,
    "whole words": lambda: byte_level(use_regex=True, ignore_merges=True),
    "lower case": lambda: byte_level(use_regex=True, normalizer=normalizers.Lowercase()),
}


@pytest.mark.parametrize("name", UNKNOWN_TOKENIZERS)
def test_a_tokenizer_is_never_guessed(refusal, tmp_path, name):
    error = refusal(write_family(tmp_path / "model", "smollm2", UNKNOWN_TOKENIZERS[name]()))
    assert "tokenizer.json: wb knows nothing in llama.cpp that matches" in error and "--llama-cpp" in error


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("smollm2", {"model_type": "olmo2"}, "this model is a olmo2"),
        ("smollm2", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen2", {"rope_parameters": LLAMA3_ROPE}, "RoPE scaling of type llama3"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "YaRN with beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_parameters": rope(100, partial_rotary_factor=0.5)}, "partial_rotary_factor"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gemma3", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
    ],
)
def test_a_model_that_llama_cpp_would_change_is_refused(refusal, tmp_path, family, changes, words):
    assert words in refusal(write_family(tmp_path / "model", family, **changes))


@pytest.mark.parametrize(
    ("change", "words", "status"),
    [
        (lambda weights: weights[DOWN][3].fill_(1e5), "would overflow f16", 2),
        (lambda weights: weights[DOWN][3].fill_(torch.nan), "not finite: layers.1.mlp.down_proj", 1),
        (lambda weights: weights.pop(DOWN), "lack layers.1.mlp.down_proj.weight", 2),
        (lambda weights: weights.update({DOWN: torch.ones(2, 2)}), "has the shape (2, 2)", 2),
        (lambda weights: weights.update({"extra.weight": torch.ones(2)}), "no place for extra.weight", 2),
    ],
)
def test_bad_weights_are_named(refusal, llama, tmp_path, change, words, status):
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(llama / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")
    assert words in refusal(folder, expect=status)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--quantize=q4km"], "Did you mean q4_k_m?"),
        (["--quantize=q4_k_m"], "needs llama-quantize, which is not on PATH"),
        (["--quantize=f16", "--dtype=bf16"], "--dtype"),
        (["--llama-cpp=nowhere"], "nowhere has no convert_hf_to_gguf.py"),
        (["--format=hf", "--quantize=q8_0"], "--quantize: is only for GGUF"),
        (["--format=onnx"], "Use hf or gguf"),
    ],
)
def test_bad_flags(refusal, llama, monkeypatch, flags, words):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert words in refusal(llama, *flags)


def test_a_reward_model_a_full_disk_and_a_missing_package(refusal, trained, llama, monkeypatch):
    assert "scores text" in refusal(trained / "runs/reward")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert "not enough disk space" in refusal(llama)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in refusal(llama)


STAND_IN_CONVERTER = """
import argparse, json, pathlib, gguf, numpy
parser = argparse.ArgumentParser()
parser.add_argument("model", type=pathlib.Path)
parser.add_argument("--vocab-only", action="store_true")
parser.add_argument("--outtype")
parser.add_argument("--outfile")
arguments = parser.parse_args()
config = json.loads((arguments.model / "config.json").read_text())
if config["model_type"] != "olmo2":
    raise SystemExit("ERROR:hf-to-gguf:Model is not supported")
writer = gguf.GGUFWriter(arguments.outfile, "olmo2")
writer.add_string("given", f"{arguments.outtype} from {config['dtype']}")
writer.add_eos_token_id(0)
writer.add_tensor("weight", numpy.ones(4, numpy.float32))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
"""


def test_a_checkouts_converter_is_given_an_unrounded_folder_and_its_file_the_stop_tokens(
    export, refusal, llama, tmp_path
):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/convert_hf_to_gguf.py").write_text(STAND_IN_CONVERTER)
    assert "Model is not supported" in refusal(llama, "--llama-cpp=checkout", expect=1)
    folder = write_family(tmp_path / "model", "smollm2", model_type="olmo2")
    keys, tensors = export(folder, "--llama-cpp=checkout", "--quantize=q8_0")
    assert (keys["given"], list(tensors)) == ("q8_0 from float32", ["weight"])
    eos = json.loads((folder / "config.json").read_text())["eos_token_id"]
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]) == (eos, eos + 2)
