import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.data.model_folders import unmarked_template
from tests.inference.support import (
    CHATS,
    PAIRS,
    completion_log_probs,
    load,
    tokens,
    turns,
    write_llama,
    write_rows,
)
from tests.worker.faults import leaky_packing
from workbench.inference import evaluation
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader


def assert_prefers(result, reward):
    margins = torch.tensor(
        [reward(x["prompt"], x["chosen"]) - reward(x["prompt"], x["rejected"]) for x in PAIRS]
    )
    assert (result["pairs"], result["accuracy"]) == (len(PAIRS), (margins > 0).double().mean().item())
    assert result["margin"] == pytest.approx(margins.mean().item(), abs=1e-4)


@pytest.mark.parametrize("setting", ["train.packing=true", "train.packing=false", "train.micro_batch_size=1"])
def test_the_loss_is_the_mean_over_every_completion_token(run, trained, tmp_path, monkeypatch, setting):
    monkeypatch.setattr(evaluation, "WINDOW", 5)
    folder = trained / "runs/sft/model"
    model, tokenizer = load(folder, dtype=torch.float64), AutoTokenizer.from_pretrained(folder)
    terms = -torch.cat([completion_log_probs(model, tokenizer, *row.values()) for row in CHATS])
    write_rows(tmp_path / "rows.jsonl", CHATS)
    result = run(
        tmp_path, "eval", folder.parent, "--data", "rows.jsonl", "--dtype", "fp32", "--set", setting, "--json"
    )
    assert (result["tokens"], result["rows"], result["dropped"]) == (len(terms), len(CHATS), 0)
    assert result["loss"] == pytest.approx(terms.mean().item(), rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_a_fault_in_packing_is_reported_and_does_not_reach_the_loss(run, trained):
    expected = run(trained, "eval", "sft", "--dtype", "fp32", "--json")["loss"]
    with leaky_packing():
        assert run(trained, "eval", "sft", "--dtype", "fp32", "--json")["loss"] == pytest.approx(
            expected, 1e-5
        )
        assert "self-check" in run(trained, "eval", "sft")[1]


@pytest.mark.parametrize("name", ["sft", "lora", "text", "reward", "lora-reward", "dpo"])
def test_with_no_data_it_repeats_the_runs_own_evaluation(run, trained, name):
    last = RunReader(Run(trained / "runs" / name)).metrics[-1]
    for result in (run(trained, "eval", name, "--json"), run(trained, "eval", name, "--step", 2, "--json")):
        keys = ["accuracy", "margin"] if "pairs" in result else ["loss"]
        assert [result[key] for key in keys] == pytest.approx([last[f"eval_{key}"] for key in keys], abs=1e-4)


def test_a_moved_run_with_no_cache_finds_its_held_out_rows_or_says_that_they_changed(run, trained, tmp_path):
    before = run(trained, "eval", "stop-at-1-sft", "--json")
    assert before["model"] == "runs/stop-at-1-sft/checkpoints/step-1"
    root = shutil.copytree(trained, tmp_path / "moved", ignore=shutil.ignore_patterns(".wb"))
    assert run(root, "eval", "stop-at-1-sft", "--json") == before
    shutil.rmtree(root / ".wb")
    write_rows(root / "data/train.jsonl", CHATS[1:])
    (root / "llama3.jinja").write_text(unmarked_template("chatml"))
    warnings = run(root, "eval", "stop-at-1-sft")[1]
    assert "may have been trained on" in warnings
    assert "may not be the template of training" in warnings


def test_pairs_are_judged_by_score_by_implicit_reward_or_by_probability(run, trained):
    tokenizer = AutoTokenizer.from_pretrained(trained / "runs/dpo/model")
    scorer = load(trained / "runs/reward/model", AutoModelForSequenceClassification)
    tuned, start = (
        peft.PeftModel.from_pretrained(load(trained / "base"), trained / x)
        for x in ("runs/dpo/model", "adapter")
    )
    plain = load(trained / "runs/ppo/model")

    def log_prob(model, *exchange):
        return completion_log_probs(model, tokenizer, *exchange).sum()

    for name, judged_by, reward in [
        ("reward", "score", lambda *x: scorer(torch.tensor([tokens(tokenizer, turns(*x))])).logits.item()),
        ("dpo", "implicit_reward", lambda *x: 0.1 * (log_prob(tuned, *x) - log_prob(start, *x))),
        ("latest", "log_probability", lambda *x: log_prob(plain, *x)),
    ]:
        result = run(trained, "eval", name, "--data", "pairs.jsonl", "--json")
        assert result["judged_by"] == judged_by
        assert_prefers(result, reward)


def test_any_classifier_scores_pairs_by_the_log_odds_of_a_class(run, trained, tmp_path):
    labels = {0: "bad", 1: "good", 2: "odd"}
    auto = AutoModelForSequenceClassification
    folder = write_llama(tmp_path / "bert", auto=auto, model_type="bert", id2label=labels)
    model, tokenizer = load(folder, auto), AutoTokenizer.from_pretrained(folder)

    def reward(*exchange):
        return model(**tokenizer("\n\n".join(exchange), return_tensors="pt")).logits.softmax(-1)[0, 1].logit()

    assert "bad, good, odd" in run(trained, "eval", folder, "--data", "pairs.jsonl", expect=2)[1]
    assert_prefers(run(trained, "eval", folder, "--data", "pairs.jsonl", "--label", "GOOD", "--json"), reward)
    held_out = ["--set=data.train=pairs.jsonl", "--set=objective=reward", "--set=data.eval_fraction=0.25"]
    assert run(trained, "eval", folder, "--label", 1, *held_out, "--json")["pairs"] == 4


def test_rows_that_are_cut_or_left_out_are_counted(run, tmp_path):
    rows = [*CHATS[:1], {"prompt": "a" * 50, "completion": "b"}, {"prompt": "a", "completion": "b" * 50}]
    result = run(
        tmp_path,
        "eval",
        "tiny",
        "--data",
        write_rows(tmp_path / "a.jsonl", rows),
        "--set=data.block_size=32",
        "--json",
    )
    assert [result[key] for key in ("rows", "examples", "truncated", "dropped")] == [3, 2, 1, 1]


def test_an_overflow_is_an_error_and_no_number(run, tmp_path):
    file = write_llama(tmp_path / "big") / "model.safetensors"
    save_file({name: x * 1e6 for name, x in load_file(file).items()}, file)
    for rows, key in ((CHATS, "loss"), (PAIRS, "accuracy")):
        data = write_rows(tmp_path / "a.jsonl", rows)
        assert (
            run(tmp_path, "eval", "big", "--data", data, "--dtype", "fp16", "--json", expect=1)[key] is None
        )


def test_a_folder_that_is_damaged_is_named(run, tmp_path):
    config = write_llama(tmp_path / "odd", intermediate_size=25) / "config.json"
    arguments = ["eval", "odd", "--data", write_rows(tmp_path / "a.jsonl", CHATS)]
    config.write_text(config.read_text().replace(": 25,", ": 26,"))
    assert "do not have the shapes" in run(tmp_path, *arguments, expect=2)[1]
    config.unlink()
    assert "no config.json" in run(tmp_path, *arguments, expect=2)[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ppo"], "only prompts"),
        (["reward", "--data", "text.txt"], "no preference pairs"),
        (["sft", "--data", "nothing.jsonl"], "no file nothing.jsonl"),
        (["sft", "--dtype", "fp8"], "--dtype"),
        (["sft", "--step", 9], "It has steps 1, 2"),
        (["sft", "--label", "good"], "not a classifier"),
        (["sft", "--set", "data.eval_fraction=0"], "no rows are held out"),
        (["run:lroa"], "Did you mean lora?"),
        (["data"], "holds no model"),
        (["base/model.safetensors"], "not a folder"),
    ],
)
def test_bad_input_is_named(run, trained, arguments, words):
    assert words in run(trained, "eval", *arguments, expect=2)[1]
