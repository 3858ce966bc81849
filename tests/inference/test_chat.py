import io
import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaForCausalLM

from tests.data.model_folders import unmarked_template, write_model
from tests.inference.support import greedy, load, tokens, turns, write_llama, write_rows
from workbench.inference.conversation import Reply, ReplyStreamer


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture
def script(monkeypatch):
    """Makes a model say these tokens, or raise an exception among them."""

    def script(said):
        said, real = iter(said), LlamaForCausalLM.forward

        def forward(self, *arguments, attention_mask=None, **options):
            output, token = real(self, *arguments, attention_mask=attention_mask, **options), next(said)
            if not isinstance(token, int):
                raise token
            output.logits[:, -1, token] = 1e4
            return output

        monkeypatch.setattr(LlamaForCausalLM, "forward", forward)

    return script


@pytest.mark.parametrize("name", ["sft", "stop-at-1-sft", "lora"])
def test_the_prompt_is_a_prefix_of_the_training_example(run, trained, tmp_path, pipe, script, name):
    unscripted = LlamaForCausalLM.forward
    tokenizer = AutoTokenizer.from_pretrained(trained / "runs/sft/model")
    script(tokenizer.encode("hi<|eot_id|>12<|eot_id|>", add_special_tokens=False))
    pipe(b"\xef\xbb\xbfsay hi\r\n\r\nand 12\r\n")
    answers = run(trained, "chat", name, "--system", "the model", "--json")["answers"]
    LlamaForCausalLM.forward = unscripted  # the self-check of `wb eval` calls it too
    messages = [{"role": "system", "content": "the model"}, *turns("say hi", "hi"), *turns("and 12", "12")]
    data = write_rows(tmp_path / "row.jsonl", [{"messages": messages}])
    settings = ["--model=base", "--set=data.chat_template=llama3.jinja"]
    (example,) = run(trained, "data", "preview", "--data", data, *settings, "--json")["examples"]
    for answer in answers:
        whole = answer["prompt_ids"] + answer["answer_ids"]
        assert (example["input_ids"][: len(whole)], answer["ended_by"]) == (whole, "stop")
    assert (whole, whole.count(tokenizer.bos_token_id)) == (example["input_ids"], 1)
    assert [x for x in example["labels"] if x >= 0] == answers[0]["answer_ids"] + answers[1]["answer_ids"]
    assert run(trained, "eval", name, "--data", data, "--json")["tokens"] == sum(
        x >= 0 for x in example["labels"]
    )


@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_it_answers_as_plain_transformers_does_with_the_export(run, trained, tmp_path, name):
    run(trained, "export", name, tmp_path / "out")
    ids = tokens(AutoTokenizer.from_pretrained(tmp_path / "out"), turns("say hi"), prompting=True)
    (answer,) = run(trained, "chat", name, "--prompt", "say hi", "--max-new-tokens", 12, "--json")["answers"]
    assert (answer["prompt_ids"], answer["answer_ids"]) == (ids, greedy(load(tmp_path / "out"), ids, 12))


def test_the_models_own_sampling_flags_are_not_inherited(run, trained, tmp_path):
    flags = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0, "suppress_tokens": list(range(200))}
    (shutil.copytree(trained / "base", tmp_path / "flagged") / "generation_config.json").write_text(
        json.dumps(flags)
    )

    def said(model, *options):
        return run(tmp_path, "chat", model, "--prompt=hi", "--max-new-tokens=8", *options, "--json")[
            "answers"
        ][0]

    assert said("flagged") == said(trained / "base")
    sampled, ids = said("flagged", "--temperature=2", "--seed=1"), said("flagged")["prompt_ids"]
    model = load(trained / "base")
    torch.manual_seed(1)
    for token in sampled["answer_ids"]:
        assert token == torch.multinomial((model(torch.tensor([ids])).logits[:, -1] / 2).softmax(-1), 1)
        ids.append(token)


def test_a_pretrained_run_continues_text_after_one_bos(run, trained):
    (answer,) = run(trained, "chat", "text", "--prompt", "the user", "--max-new-tokens", 2, "--json")[
        "answers"
    ]
    assert answer["prompt_ids"] == AutoTokenizer.from_pretrained(trained / "base")("the user").input_ids


def test_output_cannot_steer_the_terminal(run, tmp_path, script):
    script([*"\x1b]0;x\x07[red]é\r\x9b".encode(), 256])
    assert run(tmp_path, "chat", "tiny", "--prompt", "hi")[0] == "\\x1b]0;x\\x07[red]é\\r\\x9b\n"


@pytest.fixture(scope="module", params=[False, True], ids=["bytes", "pieces"])
def tokenizer(request, tmp_path_factory):
    return AutoTokenizer.from_pretrained(write_model(tmp_path_factory.mktemp("model"), pieces=request.param))


@given(st.text("ab .é水🙂\n\ufffd"))
def test_the_streamed_pieces_are_whole_characters_and_add_up_to_the_text(tokenizer, text):
    ids, lead, pieces = tokenizer.encode("the " + text), tokenizer.encode("the"), []
    streamer = ReplyStreamer(Reply(lead), Mock(tokenizer=tokenizer, is_text=True), [], pieces.append)
    for token in ids[len(lead) :]:
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert "".join(pieces) == " " + text


def test_ctrl_c_ends_a_reply_and_the_conversation_goes_on(run, tmp_path, script, monkeypatch):
    script([*b"on", KeyboardInterrupt, *b"two", 256, 256, KeyboardInterrupt])
    monkeypatch.setattr("sys.stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", Mock(side_effect=["a", "b" * 2000, "c", "/new", "d", EOFError]))
    first, second, third = run(tmp_path, "chat", "tiny", "--json")["answers"]
    assert (first["answer"], first["ended_by"], second["answer"]) == ("on", "interrupt", "two")
    assert second["prompt_ids"] == [258, *b"a", 256, 259, *b"on", 256, 258, *b"c", 256, 259]
    assert third["prompt_ids"] == [258, *b"d", 256, 259]
    run(tmp_path, "chat", "tiny", "--prompt", "a", expect=130)


def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_prompt(run, tmp_path, pipe):
    write_llama(tmp_path / "gpt2", unmarked_template("chatml"), model_type="gpt2", max_position_embeddings=64)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "gpt2")
    pipe(b"say 1\nsay 2\nsay 3\n")
    answers = run(tmp_path, "chat", "gpt2", "--system", "hi there", "--json")["answers"]
    assert [len(x["prompt_ids"] + x["answer_ids"]) for x in answers] == [64] * 3
    assert {x["ended_by"] for x in answers} == {"context"}
    last = tokenizer.decode(answers[-1]["prompt_ids"])
    assert ("hi there" in last, "say 2" in last, "say 3" in last) == (True, False, True)
    assert "room for 64" in run(tmp_path, "chat", "gpt2", "--prompt", "x " * 64, expect=2)[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["reward"], "a reward model"),
        (["runs/lora-reward/model"], "a reward model"),
        (["text", "--system", "hi"], "has no roles"),
        (["sft", "--temperature", "nan"], "out of range"),
        (["sft", "--prompt", " "], "is empty"),
        (["sft", "--prompt", "-"], "line 2 of stdin: not UTF-8"),
    ],
)
def test_bad_input_is_named(run, trained, pipe, arguments, words):
    pipe(b"tea\ncaf\xe9\n")
    assert words in run(trained, "chat", *arguments, expect=2)[1]
