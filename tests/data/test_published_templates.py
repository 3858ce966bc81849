"""Published chat templates: what precedes each trained completion against transformers' own prompt."""

from dataclasses import replace
from itertools import groupby

import pytest

from tests.data.projects import assistant, prepared, project_of, refusal, trained, user, write_rows
from tests.data.trl_templates import NAMES, ROWS, two_turns, write_published
from workbench.data.encoding import Encoder
from workbench.data.prepare import prepare
from workbench.data.sources import find_source
from workbench.data.store import Store
from workbench.errors import WorkbenchError
from workbench.nn.prompts import chat_prompt
from workbench.nn.reward_text import as_text

PROMPTS_DIFFER = {"prompt", "earlier_prompt", "rewritten"}
TAKE_ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
TAKE_NO_SYSTEM_PROMPT = ("gemma", "mistral_v3")
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
CHAT = two_turns(assistant("First."), assistant("Second."))
ONE_TURN = {"messages": [user("ASKED"), assistant("First.")]}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a template's model folder and tokenizer."""
    root, made = tmp_path_factory.mktemp("published"), {}

    def model_of(name):
        if name not in made:
            made[name] = write_published(root / name, name)
        return made[name]

    return model_of


def true_prompts(tokenizer, row, name="", **kwargs):
    messages = row["messages"]
    if name in TAKE_ONLY_PARTS:
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    options = {"add_generation_prompt": True, "return_dict": False, **kwargs}
    turns = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    return [tokenizer.apply_chat_template(messages[:index], row.get("tools"), **options) for index in turns]


def contexts(examples):
    """The tokens before each trained completion, shortest first."""
    found = []
    for example in examples:
        start = 0
        for has_loss, run in groupby(example.labels != -100):
            if has_loss:
                found.append(example.input_ids[:start].tolist())
            start += len(list(run))
    return found


def warnings_of(dataset):
    return {finding.code: finding.fix for finding in dataset.findings if finding.level == "warning"}


def stores_of_each_row(root, model, **settings):
    """Each kind of conversation that the template takes, with its store. The tokenizer is loaded once."""
    root.mkdir()
    project = project_of(root, model=model, block_size=16000, **settings)
    encoder = Encoder(project, model)
    for kind, row in ROWS.items():
        write_rows(root / "rows.jsonl", [row])
        (root / kind).mkdir()
        try:
            encoder.encode(find_source(project, "data.train", "rows.jsonl", {}), root / kind, None, None)
        except WorkbenchError:
            continue
        yield kind, Store(kind, root / kind)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_training_and_prompting_never_differ_silently(tmp_path, name):
    model, tokenizer = write_published(tmp_path / "m", name)
    for splits in (False, True):
        stores = dict(stores_of_each_row(tmp_path / str(splits), model, split_turns=splits))
        assert ("two turns" in stores) == (name not in TAKE_NO_SYSTEM_PROMPT)
        for kind, store in stores.items():
            examples = [store[index] for index in range(len(store))]
            codes = {finding.code for finding in store.findings}
            found, expected = contexts(examples), true_prompts(tokenizer, ROWS[kind], name)
            assert (sorted(found) != sorted(expected)) == bool(codes & PROMPTS_DIFFER), kind
            if not codes & {"prompt", "rewritten"}:
                assert found[-1] == expected[-1], kind
            if splits:
                assert not codes & {"earlier_prompt", "earlier_reasoning", "rewritten"}, kind

            completions = [text for example in examples for text in trained(example, tokenizer)]
            learnt = "".join(completions)
            assert len(completions) == 2 and "Second." in learnt, kind
            assert not any(word in learnt for word in ("ASKED", "SYSTEM", "RESULT", "OFFERED")), kind
            assert ("First." in learnt) == ("First." in str(ROWS[kind])) or codes & {
                "moved_text",
                "earlier_reasoning",
            }
            if "Why" in str(ROWS[kind]):
                has_all = "Why one." in learnt and "Why two." in learnt
                assert has_all != bool(codes & {"reasoning", "earlier_reasoning"}), kind
            for example in examples:
                assert example.labels[example.labels != -100][-1] in store.facts["stop_token_ids"], kind


def test_the_published_templates_are_found():
    assert len(NAMES) >= 108


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("gemma4_v10", assistant("Hi."), "Hi.<turn|>"),
        ("olmo3_think", assistant("Hi."), "</think>Hi.</s>"),
        ("olmo3_think", assistant("<think>Why.</think>Hi."), "Why.</think>Hi.</s>"),
        ("nemotron_3_nano", assistant("Hi."), "</think>Hi.<|im_end|>"),
        ("glm4_7", assistant("Hi."), "</think>Hi.<|user|>"),
        ("lfm2_2_5_v3", assistant("Hi.") | {"thinking": "Why."}, "Why.</think>Hi.<|im_end|>"),
        ("deepseekv3", assistant("<think>Why.</think>Hi."), f"Why.\n</think>\n\nHi.{DEEPSEEK_END}"),
        ("idefics3", assistant("Hi."), " Hi.<end_of_utterance>"),
    ],
)
def test_an_answer_goes_on_from_its_true_prompt(tmp_path, published, name, answer, expected):
    model, tokenizer = published(name)
    row = {"messages": [user("ASKED"), answer]}
    dataset = prepared(tmp_path, [row, row], model=model)
    assert contexts(dataset.train) == 2 * true_prompts(tokenizer, row, name)
    assert trained(dataset.train[1], tokenizer) == [expected] and not warnings_of(dataset)
    assert [chat_prompt(tokenizer, [user("ASKED")])] == true_prompts(tokenizer, row, name)


def test_glm_learns_to_stop_with_the_next_roles_token(tmp_path, published):
    model, tokenizer = published("glm4moe")
    calling = ROWS["a tool call"] | {"messages": ROWS["a tool call"]["messages"][:2]}
    dataset = prepared(tmp_path, [CHAT, calling], model=model, block_size=4000)
    assert tokenizer.convert_ids_to_tokens(dataset.stop_token_ids) == ["<|user|>", "<|observation|>"]
    whole = tokenizer.apply_chat_template(CHAT["messages"], return_dict=False)
    assert dataset.train[0].input_ids.tolist() == [*whole, dataset.stop_token_ids[0]]
    assert [text.rpartition("\n")[2] for text in trained(dataset.train[0], tokenizer)] == [
        "First.<|user|>",
        "Second.<|user|>",
    ]
    assert trained(dataset.train[1], tokenizer)[0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize("name", ["glm4_7", "gemma4_v10"])
def test_a_reward_model_reads_what_it_will_score_and_dpo_what_it_is_prompted_with(tmp_path, published, name):
    model, tokenizer = published(name)
    pair = {"prompt": "ASKED", "chosen": "First.", "rejected": "Second."}
    example = prepared(tmp_path, [pair], model=model, objective="dpo").train[0]
    assert contexts([example, example.rejected]) == 2 * true_prompts(tokenizer, ONE_TURN)
    scored = prepared(tmp_path, model=model, objective="reward").train[0].input_ids.tolist()
    assert scored == tokenizer.apply_chat_template(ONE_TURN["messages"], return_dict=False)
    assert tokenizer.decode(scored) == as_text(tokenizer, ONE_TURN["messages"])


def test_earlier_reasoning_is_trained_on_once_turns_are_split(tmp_path, published):
    model, tokenizer = published("qwen3")
    rows = [ROWS["reasoning_content"], CHAT]
    assert "data.split_turns" in warnings_of(prepared(tmp_path, rows, model=model))["earlier_reasoning"]
    dataset = prepared(tmp_path, model=model, split_turns=True)
    assert not warnings_of(dataset) and [example.row for example in dataset.train] == [1, 1, 2]
    assert contexts(dataset.train[:2]) == true_prompts(tokenizer, rows[0])
    assert [trained(example, tokenizer) for example in dataset.train[:2]] == [
        ["<think>\nWhy one.\n</think>\n\nFirst.<|im_end|>"],
        ["<think>\nWhy two.\n</think>\n\nSecond.<|im_end|>"],
    ]


def test_the_examples_of_a_split_row_are_held_out_together(tmp_path, published):
    rows = [two_turns(assistant(f"a{number}"), assistant("b")) for number in range(10)]
    dataset = prepared(tmp_path, rows, model=published("gemma4_v10")[0], split_turns=True, eval_fraction=0.3)
    held_out = [example.row for example in dataset.eval["rows.jsonl"]]
    assert len(held_out) == 6 and len(dataset.train) == 14
    assert not set(held_out) & {example.row for example in dataset.train}


def test_reasoning_that_the_prompt_rules_out_is_reported_with_its_cure(tmp_path, published):
    model, tokenizer = published("gemma4_v10")
    row = {"messages": [user("ASKED"), assistant("Hi.") | {"reasoning_content": "Why."}]}
    assert "enable_thinking" in warnings_of(prepared(tmp_path, [row], model=model))["prompt"]
    dataset = prepared(tmp_path, model=model, chat_template_kwargs={"enable_thinking": True})
    assert contexts(dataset.train) == true_prompts(tokenizer, row, enable_thinking=True)
    assert not warnings_of(dataset) and "Why." in trained(dataset.train[0], tokenizer)[0]
    error = refusal(
        prepared, tmp_path, model=published("glm4_7")[0], chat_template_kwargs={"enable_thinking": False}
    )
    assert "without reasoning" in error and "enable_thinking: true" in error


def test_text_beside_a_tool_call(tmp_path, published):
    row, settings = ROWS["text and a call"], {"block_size": 4000}
    model, tokenizer = published("gptoss")
    assert "earlier_reasoning" in warnings_of(prepared(tmp_path, [row], model=model, **settings))
    dataset = prepared(tmp_path, model=model, split_turns=True, **settings)
    assert contexts(dataset.train) == true_prompts(tokenizer, row)
    assert "First." in trained(dataset.train[0], tokenizer)[0] and not warnings_of(dataset)

    model, tokenizer = published("gemma4")
    dataset = prepared(tmp_path, model=model, **settings)
    call, answer = trained(dataset.train[0], tokenizer)
    assert call.endswith("<tool_call|><|tool_response>") and answer == "Second.<turn|>"
    assert list(warnings_of(dataset)) == ["moved_text"]

    error = refusal(prepared, tmp_path, model=published("llama3_1")[0], **settings)
    assert "no place for text beside a tool call" in error


def test_a_run_that_began_on_finished_turns_keeps_its_tokens_and_is_told(tmp_path, published):
    model, tokenizer = published("gemma4_v10")
    rows = [ONE_TURN | {"chat_template_kwargs": {"enable_thinking": True}}, ROWS["text and a call"]]
    project = project_of(tmp_path, rows, model=model, skip_bad_rows=True, block_size=4000)
    assert len(prepare(project, model).train) == 2
    dataset = prepare(replace(project, as_prompted=False), model)
    (example,) = dataset.train
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(
        ONE_TURN["messages"], return_dict=False
    )
    assert dataset.manifest["as_prompted"] is False and "began with" in warnings_of(dataset)["prompt"]
