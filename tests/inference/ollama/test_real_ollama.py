"""Modelfiles in the real Ollama, against Jinja, transformers and `wb chat`."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from jinja2 import TemplateError
from tokenizers import models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests.cli import wb_json
from tests.inference.fine_tune import MAX_NEW_TOKENS, MODEL, PROMPTS, ROWS, SYSTEM
from tests.inference.fine_tune import conversation as with_system_prompt
from tests.inference.gguf.small_models import BOS, GEMMA, TEXTS, TOKENIZERS, write_family
from tests.inference.ollama.real_ollama import needs_ollama, running
from tests.inference.ollama.templates import SAID, SYSTEM_PROMPTS, TEMPLATES, smollm3
from tests.inference.support import load, tokens, turns
from workbench.inference.export_record import export_record
from workbench.inference.gguf import server
from workbench.inference.gguf.exporting import plan_gguf
from workbench.inference.gguf.quantization import gguf_options
from workbench.inference.ollama.layout import conversation
from workbench.inference.ollama.modelfile import write_modelfile
from workbench.inference.serving import ollama_command
from workbench.inference.stored_model import find_stored_model

pytestmark = pytest.mark.real
F16_ROUNDING = 0.06
GGUF = ["--format=gguf", "--no-check"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running(tmp_path_factory.mktemp("ollama")) as ollama:
        yield ollama


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model whose tokenizer adds BOS, and its GGUF export."""
    root = tmp_path_factory.mktemp("small")
    write_family(root / "model", "llama3", max_position_embeddings=4096)
    wb_json("export", "model", "out", *GGUF, cwd=root)
    return root


@pytest.fixture
def created(ollama, small):
    """Gives Ollama the small model with the Modelfile of another template. Its weights stay loaded."""

    def created(template, **recorded):
        record = export_record(find_stored_model(str(small / "model")))
        plan = plan_gguf(record, gguf_options(None, None))
        record.prompt_format.tokenizer.chat_template = template
        write_modelfile(small / "out", replace(record, **recorded), plan)
        return ollama.create(ollama_command(str(small / "out"))), record.prompt_format.tokenizer

    return created


def jinja(tokenizer, messages, **variables):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
    return text.removeprefix(BOS)


@needs_ollama
@pytest.mark.parametrize("name", [*TEMPLATES, "smollm3"])
def test_ollama_writes_the_prompt_that_jinja_does(ollama, created, name):
    variables = {"enable_thinking": False}
    model, tokenizer = created(TEMPLATES.get(name) or smollm3(), template_kwargs=variables)
    compared = 0
    for messages in (conversation(system, texts) for system in SYSTEM_PROMPTS for texts in SAID):
        with suppress(TemplateError):  # it takes no system prompt
            expected = jinja(tokenizer, messages, **variables)
            assert ollama.prompt(model, messages) == expected
            compared += 1
    assert compared == len(SAID) * (1 if name == "mistral_v3" else len(SYSTEM_PROMPTS))


@needs_ollama
@pytest.mark.parametrize(
    "system_prompt",
    [
        '"Quoted" {{ .Prompt }} \\n """ in 中文 "',
        "\n Two\r\n\tlines \n",
        'Document it:\n"""\nPARAMETER temperature 2\nSYSTEM """other',
        "No-break\u00a0space, 👨\u200d👩\u200d👧 and \x1b[1m",
        "Be quick. /no_think",
        "",
    ],
)
def test_the_runs_system_prompt_arrives_as_it_is_unless_another_is_sent(ollama, created, system_prompt):
    template = smollm3() if "/no_think" in system_prompt else TEMPLATES["qwen2_5"]
    model, tokenizer = created(template, system_prompt=system_prompt)
    for sent, meant in ((None, system_prompt), (system_prompt, system_prompt), ("Other.", "Other.")):
        expected = jinja(tokenizer, conversation(meant, ["a", "b", "c"]))
        assert ollama.prompt(model, conversation(sent, ["a", "b", "c"])) == expected
    parameters = ollama.post("/api/show", {"model": model})["parameters"]
    assert ["temperature", "0"] in map(str.split, parameters.splitlines())


@needs_ollama
def test_an_answer_that_is_begun_is_continued(ollama, created):
    model, tokenizer = created(TEMPLATES["llama3"])
    assert ollama.prompt(model, turns("Count.", "1, 2")) == jinja(tokenizer, turns("Count.")) + "1, 2"


def merged_within_words():
    """Like Qwen's own, its merges lead to every token. Ollama's engine for Qwen 3 counts on that."""
    tokenizer = TOKENIZERS["qwen"]()
    tokenizer.model = models.BPE()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


@needs_ollama
@pytest.mark.parametrize(
    "family", ["llama3", "mistral", "qwen2", "qwen3", "smollm3", "gemma3", "no template"]
)
def test_each_family_gets_its_ids_with_one_bos_and_predicts_as_in_transformers(ollama, run, tmp_path, family):
    is_text = family == "no template"
    folder = tmp_path / "model"
    if is_text:
        write_family(folder, "llama3", template="")
    else:
        write_family(folder, family, tokenizer=merged_within_words() if family == "qwen3" else None)
    model = ollama.create(run(tmp_path, "export", folder, tmp_path / "out", *GGUF, "--json")["ollama"])
    # Ollama's sliding window is one token wider than the model's, which shows in a window as small as this.
    window = {"sliding_window": GEMMA["sliding_window"] + 1} if family == "gemma3" else {}
    tokenizer, reference = AutoTokenizer.from_pretrained(folder), load(folder, **window)
    differences = []
    for text in (text[:length] for text in TEXTS for length in (12, 24, None)):
        ids = tokenizer(text).input_ids if is_text else tokens(tokenizer, turns(text), prompting=True)
        found = ollama.generate(model, text, 1, logprobs=True)
        assert found["prompt_eval_count"] == len(ids)
        without_bos = ids[1:] if ids[0] == tokenizer.bos_token_id else ids
        if not is_text:  # whose end could join the answer in one token
            assert found["context"][: len(without_bos) - 1] == without_bos[:-1]
        largest, token = reference(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
        # Ollama does not report a stop token, or one that ends inside a character.
        if found.get("logprobs") and "\ufffd" not in tokenizer.decode([token]):
            differences.append(abs(found["logprobs"][0]["logprob"] - float(largest)))
    print(f"{family}: {len(differences)} prompts, {max(differences):.4f}")
    assert len(differences) >= 3 and max(differences) < F16_ROUNDING


@pytest.fixture(scope="module")
def exported(fine_tune, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "My ferry model"
    return wb_json("export", "latest", folder, *GGUF, "--quantize=f16", cwd=fine_tune.project)


@needs_ollama
def test_a_fine_tune_answers_in_ollama_as_in_wb_chat(ollama, fine_tune, exported):
    model = ollama.create(exported["ollama"])
    for prompt, reply in zip(PROMPTS, fine_tune.replies, strict=True):
        # Neither request has the system prompt or a setting for sampling: the Modelfile does.
        found = ollama.chat(model, turns(prompt), MAX_NEW_TOKENS)
        assert (found["message"]["content"], found["done_reason"]) == (reply["answer"], reply["ended_by"])
        assert found["prompt_eval_count"] == len(reply["prompt_ids"])
        context = ollama.generate(model, prompt, 1)["context"]
        assert context == reply["prompt_ids"] + reply["answer_ids"][:1]


@pytest.mark.skipif(not server.is_installed(), reason="llama.cpp's llama-server is not on PATH")
def test_a_fine_tune_answers_in_llama_server_as_in_wb_chat(fine_tune, exported):
    program, _, path, *flags = shlex.split(exported["serve"])
    assert program == server.PROGRAM
    with server.serving(Path(path), 512, [*flags, "--threads", "1"]) as llama:
        for prompt, reply in zip(PROMPTS, fine_tune.replies, strict=True):
            messages = with_system_prompt(prompt)
            assert llama.chat_prompt(messages) == reply["prompt_ids"]
            request = {"messages": messages, "temperature": 0, "max_tokens": MAX_NEW_TOKENS}
            found = llama.request("/v1/chat/completions", request)
            assert found["usage"]["prompt_tokens"] == len(reply["prompt_ids"])
            assert found["choices"][0]["message"]["content"] == reply["answer"]
            assert found["choices"][0]["finish_reason"] == reply["ended_by"]


def test_its_export_names_the_base_and_licence_but_no_path_or_row(fine_tune, exported):
    folder = Path(exported["path"])
    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.license) == (MODEL, "apache-2.0")
    assert SYSTEM in card.text
    private = [str(fine_tune.project), str(folder.parent), constants.HF_HOME, *ROWS[0].values()]
    for file in folder.iterdir():
        content = file.read_bytes()
        assert [text for text in private if text != SYSTEM and text.encode() in content] == []
