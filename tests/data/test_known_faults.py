"""Faults of tokens and loss masks that users of other trainers have reported."""

import pytest

from tests.data.model_folders import (
    STOPS,
    STYLES,
    reference_tokenizer,
    unmarked_template,
    write_model,
    write_style,
)
from tests.data.projects import (
    assistant,
    examined,
    findings_of,
    prepared,
    project_of,
    refusal,
    system,
    trained,
    user,
)
from workbench.data.tokenizer import load_tokenizer
from workbench.models.locate import locate_model

SAY_HI = [
    {"instruction": "Say hi", "input": "", "output": "hi"},
    {"prompt": "Say hi", "completion": "hi"},
    {"messages": [user("Say hi"), assistant("hi")]},
    {"text": "Say hi"},
]


@pytest.fixture
def torch():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a model this small only waits for more
    yield torch
    torch.set_num_threads(threads)


@pytest.mark.parametrize("row", SAY_HI, ids=lambda row: next(iter(row)))
def test_a_model_that_overfits_one_row_says_hi_and_stops(tmp_path, torch, row):
    from transformers import AutoModelForCausalLM

    dataset = prepared(tmp_path, [row])
    example, (stop,) = dataset.train[0], dataset.stop_token_ids
    assert example.labels[-1] == stop and example.labels.tolist().count(stop) == 1
    model = AutoModelForCausalLM.from_pretrained(locate_model(project_of(tmp_path)))
    ids, labels = torch.tensor(example.input_ids)[None], torch.tensor(example.labels)[None]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    generated = model.generate(ids[:, :-3], max_new_tokens=9, do_sample=False, eos_token_id=stop)
    assert generated[0, ids.shape[1] - 3 :].tolist() == [*b"hi", stop]


def test_eos_is_trained_when_it_is_also_the_padding(tmp_path, styles):
    model, tokenizer = styles["mistral"]
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    rows = [SAY_HI[2], {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}]
    labels = [example.labels.tolist() for example in prepared(tmp_path, rows, model=model).train]
    assert [row.count(tokenizer.eos_token_id) for row in labels] == [1, 2]


@pytest.mark.parametrize(
    ("objective", "row"),
    [
        ("sft", SAY_HI[1]),
        ("pretrain", SAY_HI[3]),
        ("pretrain", {"text": "<s>Say hi</s>"}),
        ("reward", {"prompt": "a", "chosen": "b", "rejected": "c"}),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c"}),
        ("ppo", {"prompt": "a"}),
    ],
)
@pytest.mark.parametrize("template", [None, "plain"])
def test_there_is_one_bos_or_none(tmp_path, styles, objective, row, template):
    for style, count in (("llama3", 1), ("chatml", int("<s>" in str(row)))):
        model, tokenizer = styles[style]
        example = prepared(tmp_path, [row], model=model, objective=objective, chat_template=template).train[0]
        for side in filter(None, (example, example.rejected)):
            assert side.input_ids.tolist().count(tokenizer.bos_token_id) == count
            assert side.input_ids.tolist().count(tokenizer.eos_token_id) <= 1


@pytest.mark.parametrize("template", [None, "plain"])
@pytest.mark.parametrize("style", STYLES)
def test_the_generation_prompt_is_exactly_what_precedes_the_loss(tmp_path, styles, style, template):
    settings = {"model": styles[style][0], "chat_template": template}
    dataset = prepared(tmp_path, [SAY_HI[1]], eval="rows.jsonl", **settings)
    load_tokenizer(project_of(tmp_path, **settings), settings["model"]).save_pretrained(tmp_path / "result")
    saved = reference_tokenizer(tmp_path / "result")
    prompt = saved.apply_chat_template([user("Say hi")], add_generation_prompt=True, return_dict=False)
    for example in (dataset.train[0], dataset.eval["rows.jsonl"][0]):
        assert example.input_ids[: len(prompt)].tolist() == prompt
        assert (example.labels != -100).argmax() == len(prompt)
    assert prepared(tmp_path, objective="grpo", **settings).train[0].input_ids.tolist() == prompt


def test_a_completion_is_found_whatever_it_starts_with(tmp_path):
    model = write_model(
        tmp_path / "m",
        unmarked_template("chatml").replace("assistant\\n", "assistant>").replace('+ "\\n"', '+ ">"'),
        pieces=True,
    )
    tokenizer = reference_tokenizer(model)
    answers = ["12 hi", "\nhi", " hi", "答 hi"]
    for prompt in ("q", "quote <|im_start|>assistant> hi"):
        dataset = prepared(
            tmp_path, [{"prompt": prompt, "completion": answer} for answer in answers], model=model
        )
        for example, answer in zip(dataset.train, answers, strict=True):
            # The decoder drops a leading space, so a token is put in front.
            learnt = [tokenizer.bos_token_id, *example.labels[example.labels != -100]]
            assert tokenizer.decode(learnt) == f"<s>{answer}<|im_end|>"
    assert "4 of 4 rows were found to spell out a special token" in findings_of(dataset)


@pytest.mark.parametrize("style", ["chatml", "llama3", "mistral", "gemma"])
def test_a_template_needs_no_generation_markers(tmp_path, styles, style):
    model, tokenizer = styles[style]
    assert "endgeneration" not in tokenizer.chat_template
    assert trained(prepared(tmp_path, [SAY_HI[1]], model=model).train[0], tokenizer) == ["hi" + STOPS[style]]


def test_a_user_turn_with_no_text_is_warned_of(tmp_path):
    rows = [{"messages": [user(text), assistant("a")]} for text in ("q", " ")]
    assert "1 of 2 rows was found to have a user's turn with no text (line 2)" in findings_of(
        prepared(tmp_path, rows)
    )


def test_rows_that_truncation_leaves_nothing_of(tmp_path):
    long, short = {"prompt": "x" * 200, "completion": "a"}, {"prompt": "x", "completion": "a"}
    error = refusal(prepared, tmp_path, [long] * 8, block_size=64)
    assert "8 of 8" in error and "data.block_size" in error
    assert len(examined(tmp_path, block_size=64).train) == 0
    dataset = prepared(tmp_path, [long] * 3 + [short] * 5, block_size=64)
    assert "3 of 8 rows were dropped" in findings_of(dataset)
    assert [(example.row, (example.labels != -100).sum()) for example in dataset.train] == [
        (n, 2) for n in range(4, 9)
    ]


def test_an_unlimited_tokenizer_is_bound_by_the_positions(tmp_path):
    model = write_style(tmp_path / "m", "chatml", config={"max_position_embeddings": 128})
    assert reference_tokenizer(model).model_max_length > 1e29
    dataset = prepared(tmp_path, [{"prompt": "q", "completion": "z" * 300}], model=model)
    assert dataset.manifest["block_size"] == len(dataset.train[0].input_ids) == 128
    assert "block size 128, the model's number of positions" in findings_of(
        dataset
    ) and "00000" not in findings_of(dataset)


def test_nothing_is_padded_and_the_stop_is_the_tokenizers_own(tmp_path):
    model = write_model(tmp_path / "m")
    tokenizer = reference_tokenizer(model)
    small, large = (
        prepared(tmp_path, [SAY_HI[1]], model=model, block_size=size).train[0] for size in (32, 512)
    )
    assert small.labels.tolist() == large.labels.tolist() and small.labels[-1] == tokenizer.eos_token_id
    assert trained(small, tokenizer) == ["hi</s>"]
    whole = prepared(tmp_path, model=model, train_on_prompt=True).train[0]
    assert whole.labels.tolist() == [-100, *small.input_ids[1:]]


def test_a_think_block_in_the_last_turn_moves_no_mask(tmp_path, styles):
    model, tokenizer = styles["qwen3"]
    chat = [system("rules"), user("q1"), assistant("first"), user("q2"), assistant("second")]
    example = prepared(tmp_path, [{"messages": chat}], model=model).train[0]
    assert trained(example, tokenizer) == ["first<|im_end|>", "<think>\n\n</think>\n\nsecond<|im_end|>"]
