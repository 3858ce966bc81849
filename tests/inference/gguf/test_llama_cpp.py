"""Compares GGUF exports, run by the real llama.cpp, with transformers."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.inference.gguf.small_models import END_OF_TURN, FAMILIES, TAG, TEXTS, write_family
from tests.inference.support import greedy, load, tokens, turns
from workbench.errors import WorkbenchError
from workbench.inference.gguf import architecture, server
from workbench.models import tiny

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not server.is_installed(), reason="llama.cpp's llama-server is not on PATH"),
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
F16_ROUNDING = 0.03
"""The largest difference in a log-probability that is put down to f16. Each planted error gives over 0.5."""


@pytest.fixture
def served(run, tmp_path):
    """Exports a model as GGUF, and starts llama-server on it."""

    def served(model, *flags):
        run(tmp_path, "export", model, "out", "--format=gguf", "--no-check", *flags)
        return server.serving(tmp_path / "out/model.gguf", 512, ["--threads", "1"])

    return served


def reference(model, ids):
    return model(torch.tensor([ids])).logits[0].double().log_softmax(-1)


def largest_difference(llama, model, ids):
    """Over the 200 likeliest tokens, after a short, a middling and a long prompt."""
    expected = reference(model, ids)
    differences = []
    for length in (3, len(ids) // 2, len(ids)):
        found = llama.next_log_probs(ids[:length], top=200)
        assert len(found) == 200
        differences += [abs(value - expected[length - 1, token]) for token, value in found.items()]
    return float(max(differences))


def long_prompt(folder):
    return AutoTokenizer.from_pretrained(folder)("".join(TEXTS)).input_ids[:200]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_same_ids_and_log_probabilities(served, tmp_path, family):
    folder = write_family(tmp_path / family, family)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load(folder)
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    with served(folder) as llama:
        for text in [*TEXTS, f"{TAG}tagged{END_OF_TURN} text"]:
            chat = turns(text)
            assert llama.chat_prompt(chat) == tokens(tokenizer, chat, prompting=True)
            if family != "mistral":  # whose plain text has a test of its own
                assert llama.tokenize(text) == stored.encode(text).ids
        ids = long_prompt(folder)
        difference = largest_difference(llama, model, ids)
        print(f"{family}: {difference:.4f}")
        assert difference < F16_ROUNDING
        # Some of these tokens end inside a character.
        prompt, completion = ids[:5], tokenizer(TEXTS[2], add_special_tokens=False).input_ids[:14]
        expected = reference(model, prompt + completion)[range(4, 18), completion]
        assert llama.log_probs(prompt, completion) == pytest.approx(expected.tolist(), abs=F16_ROUNDING)


@pytest.mark.parametrize("template", ["", "{{ messages[0].content }}"])
def test_mistral_puts_a_space_before_a_prompt_that_begins_with_text(served, tmp_path, template):
    folder = write_family(tmp_path / "model", "mistral", template=template)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with served(folder) as llama:
        for text in TEXTS:
            # The template writes no BOS, so llama.cpp must add none either.
            assert llama.tokenize(text) == tokenizer(text, add_special_tokens=not template).input_ids


@pytest.mark.parametrize("planted", ["interleave_halves", "llama3_rope_divisors"])
def test_the_comparison_shows_a_missing_permutation_or_rope_scaling(served, tmp_path, monkeypatch, planted):
    wrong = {"interleave_halves": lambda rows, head_size: rows, "llama3_rope_divisors": lambda *_: None}
    monkeypatch.setattr(architecture, planted, wrong[planted])
    folder = write_family(tmp_path / "model", "llama3")
    with served(folder) as llama:
        assert largest_difference(llama, load(folder), long_prompt(folder)) > 0.5


def test_it_stops_at_each_of_six_stop_tokens_and_at_no_other(served, tmp_path):
    folder = write_family(tmp_path / "model", "qwen3")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    letters = tokenizer.convert_tokens_to_ids(list("abcde"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": letters[:4]}))
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(END_OF_TURN), *letters[:4]]
    with served(folder) as llama:
        for token in [*stops, letters[4]]:
            body = {"prompt": letters, "n_predict": 3, "logit_bias": [[token, 1000]]}
            assert llama.request("/completion", body)["stop_type"] == ("eos" if token in stops else "limit")


@pytest.mark.parametrize(("quantization", "limit"), [("bf16", 0.4), ("q8_0", 0.6), ("q4_0", 4), ("Q6_K", 2)])
def test_llama_cpp_runs_each_quantization(served, tmp_path, quantization, limit):
    folder = write_family(tmp_path / "model", "llama3")
    with served(folder, "--quantize", quantization) as llama:
        difference = largest_difference(llama, load(folder), long_prompt(folder))
        print(f"{quantization}: {difference:.4f}")
        assert difference < limit
    assert sorted(path.name for path in tmp_path.rglob("*.gguf")) == ["model.gguf"]


def test_tiny_which_has_no_merges_and_writes_bytes_that_are_not_text(served, tmp_path):
    folder = tiny.materialise(tmp_path, seed=0)
    expected = greedy(load(folder), list(b"hi"), 12)
    assert "\ufffd" in bytes(token for token in expected if token < 256).decode(errors="replace")
    with served(folder) as llama:
        assert llama.tokenize(TEXTS[2] + "<|end|>") == [*TEXTS[2].encode(), 256]
        assert llama.complete(list(b"hi"), 12).ids == expected


def test_a_file_that_llama_cpp_cannot_load_is_an_error(tmp_path):
    (tmp_path / "model.gguf").write_text("not a model")
    with (
        pytest.raises(WorkbenchError, match="cannot load model"),
        server.serving(tmp_path / "model.gguf", 64),
    ):
        pass


def test_the_server_does_not_outlive_a_killed_wb(run, tmp_path):
    run(tmp_path, "export", "tiny", "out", "--format=gguf", "--no-check")
    script = (
        "import pathlib, sys; from workbench.inference.gguf.server import serving\n"
        "with serving(pathlib.Path(sys.argv[1]), 64): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "out/model.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as wb:
        wb.stdout.readline()
        (llama,) = [child for child in psutil.Process(wb.pid).children() if child.name() == server.PROGRAM]
        wb.kill()
    with suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if llama.status() == psutil.STATUS_ZOMBIE:  # a container may have nothing that reaps it
                return
            time.sleep(0.1)
        llama.kill()
        pytest.fail("llama-server is still running")


def test_smollm2_answers_as_in_transformers(served):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)
    stored = Tokenizer.from_pretrained(SMOLLM2)
    with served(SMOLLM2) as llama:
        assert len(llama.tokenize("a  1")) == 3
        for text in TEXTS:
            assert llama.tokenize(text) == stored.encode(text).ids
        for question in ("What is the capital of France?", "Say 你好 and 😀 3 times."):
            prompt = tokens(tokenizer, turns(question), prompting=True)
            assert llama.chat_prompt(turns(question)) == prompt
            expected, found = greedy(model, prompt, 16), llama.complete(prompt, 16)
            assert (found.ids, found.has_stopped) == (expected, expected[-1] == tokenizer.eos_token_id)
        difference = largest_difference(llama, model, prompt)
        print(f"SmolLM2: {difference:.4f}")
        assert difference < 0.06  # it has 30 layers
