from functools import partial

import pytest
import torch

from tests.data.model_folders import unmarked_template
from tests.data.projects import assistant, prepared, project_of, system, user
from tests.inference.support import CHATS, greedy, load, tokens, write_llama
from workbench.data.tokenizer import load_tokenizer
from workbench.nn.generation import sample
from workbench.nn.predictions import Predictor

CONVERSATION = [system("the model"), user("say hi"), assistant("hi"), user("say 12"), assistant("12 and 34")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("predictions") / "base", unmarked_template("llama3"))


def open_cases(root, folder, rows, **settings):
    dataset = prepared(root, rows, model=str(folder), **settings)
    project = project_of(root, model=str(folder), **settings)
    model, tokenizer = load(folder), load_tokenizer(project, str(folder))
    predictor = Predictor(model, tokenizer, dataset.stop_token_ids, project.settings.data.add_tokens)
    return predictor, [predictor.case(example) for example in dataset.examples], model, tokenizer


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": CONVERSATION}, {}),
        ({"messages": CONVERSATION}, {"train_on_prompt": True}),
        ({"messages": CONVERSATION}, {"split_turns": True}),
        ({"messages": CONVERSATION}, {"train_on_prompt": True, "block_size": 16}),
        ({"messages": CONVERSATION}, {"objective": "grpo"}),
        ({"prompt": CONVERSATION[:-1], "chosen": "12 and 34", "rejected": "no"}, {"objective": "dpo"}),
    ],
)
def test_every_kind_of_example_gives_the_templates_prompt_and_the_whole_reference(
    tmp_path, folder, row, settings
):
    _, (case,), _, tokenizer = open_cases(tmp_path, folder, [row], **settings)
    assert case.prompt_ids.tolist() == tokens(tokenizer, CONVERSATION[:-1], prompting=True)
    assert (case.messages, case.prompt, case.reference) == (CONVERSATION[:-1], "say 12", "12 and 34")


@pytest.mark.parametrize(("reference", "expected"), [(34, "34"), ("", "12 and 34"), (["a"], "12 and 34")])
def test_a_reference_column_takes_the_place_of_the_completion_and_never_spoils_a_row(
    tmp_path, folder, reference, expected
):
    rows = [{"prompt": "say", "completion": "12 and 34", "reference": reference}]
    _, (case,), *_ = open_cases(tmp_path, folder, rows)
    assert case.reference == expected


def test_an_example_of_an_older_store_is_split_by_its_loss_mask(tmp_path, folder):
    predictor, (case,), *_ = open_cases(tmp_path, folder, [{"messages": CONVERSATION}])
    (example,) = prepared(tmp_path, model=str(folder)).examples
    older = predictor.case(type(example)(example.input_ids, example.labels, example.file, example.line))
    assert (older.prompt_ids.tolist(), older.reference) == (case.prompt_ids.tolist(), case.reference)


def test_a_completion_keeps_added_tokens_and_loses_other_special_ones(tmp_path, folder):
    rows = [{"prompt": "say", "completion": "<yes>"}]
    predictor, (case,), _, tokenizer = open_cases(tmp_path, folder, rows, add_tokens=["<yes>"])
    ids = [tokenizer.bos_token_id, tokenizer.convert_tokens_to_ids("<yes>")]
    assert predictor.text(ids) == case.reference == "<yes>"


def test_completions_are_those_of_generate_whatever_the_batch_size_and_ranks(tmp_path, folder):
    rows = [row | {"prompt": row["completion"]} for row in CHATS[:8]]
    predictor, cases, model, tokenizer = open_cases(tmp_path, folder, rows)
    predictor.stop_token_ids.add(greedy(model, cases[0].prompt_ids.tolist(), 3)[-1])  # so that some stop
    model.generation_config.eos_token_id = list(predictor.stop_token_ids)
    expected = {}
    for index, case in enumerate(cases):
        ids = greedy(model, case.prompt_ids.tolist(), 6)
        cut = ids[-1] not in predictor.stop_token_ids
        text = tokenizer.decode(ids if cut else ids[:-1], skip_special_tokens=True)
        expected[index] = (text, cut, True, ids, None)
    assert {cut for _, cut, *_ in expected.values()} == {False, True}
    # A sampler that knows no stop token gives the same completions.
    for batch_size, ranks, stops in [(1, 1, predictor.stop_token_ids), (8, 1, []), (1, 3, [])]:
        fill = partial(sample, model, stop_token_ids=stops, device=torch.device("cpu"))
        shares = [list(predictor.complete(cases, fill, 6, batch_size, rank, ranks)) for rank in range(ranks)]
        assert len({len(batches) for batches in shares}) == 1
        assert dict(pair for batches in shares for batch in batches for pair in batch.items()) == expected
