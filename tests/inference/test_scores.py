"""`wb eval` with metrics, and with several models."""

import json
import multiprocessing
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.cli import wb_json
from tests.data.model_folders import unmarked_template
from tests.inference.support import (
    CHATS,
    completion_log_probs,
    generated,
    load,
    read_lines,
    turns,
    write_llama,
    write_rows,
)
from tests.projects import create, project_at
from tests.worker.many import train_all
from workbench.inference import replica

LIMIT = ["--max-new-tokens", 5, "--dtype", "fp32"]
PROMPTS = [" ".join(["say", *["the"] * (number % 5), str(number)]) for number in range(12)]


@pytest.fixture(scope="module")
def half_right(trained, tmp_path_factory):
    """A file in which every second reference is what the run `sft` writes, with what it writes for each."""
    folder = trained / "runs/sft/model"
    model, tokenizer = load(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    written = [generated(model, tokenizer, turns(prompt), 5) for prompt in PROMPTS]
    rows = [
        {"prompt": prompt, "completion": text if index % 2 and text.strip() else "hi there"}
        for index, (prompt, (text, _)) in enumerate(zip(PROMPTS, written, strict=True))
    ]
    return write_rows(tmp_path_factory.mktemp("scores") / "rows.jsonl", rows), written


def assert_scored_as_generate(result, file, half_right):
    data, written = half_right
    lines, rows = read_lines(file), read_lines(data)
    right = [text.strip() == row["completion"].strip() for (text, _), row in zip(written, rows, strict=True)]
    assert 0 < sum(right) < len(right)
    assert [(line["completion"], line["cut"]) for line in lines] == written
    assert [(line["line"], line["prompt"]) for line in lines] == list(enumerate(PROMPTS, 1))
    assert [line["scores"] for line in lines] == [{"exact": score} for score in right]
    assert result["metrics"] == {"exact": pytest.approx(sum(right) / len(right))}
    assert result["cut"] == sum(cut for _, cut in written)
    assert result["loss"] == pytest.approx(sum(x["loss"] * x["tokens"] for x in lines) / result["tokens"])


@pytest.mark.parametrize("flags", [[], ["--batch-size", 1], ["--batch-size", 5, "--set=train.packing=false"]])
def test_scores_are_those_of_generate_row_by_row(run, trained, tmp_path, half_right, flags):
    file = tmp_path / "out.jsonl"
    arguments = ["--data", half_right[0], "--metric", "exact", "--predictions", file, *LIMIT, *flags]
    assert_scored_as_generate(run(trained, "eval", "sft", *arguments, "--json"), file, half_right)


@pytest.mark.slow
def test_two_processes_give_the_same_rows(trained, tmp_path, half_right):
    file = tmp_path / "out.jsonl"
    arguments = ["--data", half_right[0], "--metric", "exact", "--predictions", file, *LIMIT]
    result = wb_json("eval", "sft", *arguments, "--batch-size", 4, "--set=launch.nproc=2", cwd=trained)
    assert_scored_as_generate(result, file, half_right)


@pytest.mark.slow
def test_an_error_in_a_process_is_reported_and_leaves_none_behind(run, tmp_path):
    config = write_llama(tmp_path / "odd", intermediate_size=25) / "config.json"
    config.write_text(config.read_text().replace(": 25,", ": 26,"))
    arguments = ["odd", "--data", write_rows(tmp_path / "a.jsonl", CHATS), "--nproc", 2]
    assert "do not have the shapes" in run(tmp_path, "eval", *arguments, expect=2)[1]
    assert not multiprocessing.active_children()


def test_a_batch_that_runs_out_of_memory_is_halved(run, trained, tmp_path, half_right, monkeypatch):
    sample, sizes = replica.sample_in_passes, []

    def in_little_memory(model, completions, *arguments, batch_size, **options):
        sizes.append(batch_size)
        if batch_size > 4:
            completions[0].tokens.append(7)  # as if it had failed half-way
            raise torch.OutOfMemoryError("CUDA out of memory")
        yield from sample(model, completions, *arguments, batch_size=batch_size, **options)

    monkeypatch.setattr(replica, "sample_in_passes", in_little_memory)
    file = tmp_path / "out.jsonl"
    arguments = ["--data", half_right[0], "--metric", "exact", "--predictions", file, *LIMIT]
    assert_scored_as_generate(run(trained, "eval", "sft", *arguments, "--json"), file, half_right)
    assert sizes[0] == len(PROMPTS)


def test_a_base_is_compared_on_the_runs_rows_and_in_the_runs_template(run, trained, tmp_path):
    # Outside the project nothing but the run knows the template, which the base does not have.
    file = tmp_path / "out.jsonl"
    models = [trained / "base", trained / "runs/sft", trained / "runs/lora"]
    result = run(tmp_path, "eval", *models, "--metric=pattern:e", "--predictions", file, *LIMIT, "--json")
    count = result["models"][0]["examples"]
    lines = read_lines(file)
    of_base, of_sft, of_lora = (lines[start : start + count] for start in range(0, len(lines), count))
    assert [x["line"] for x in of_base] == [x["line"] for x in of_sft] == [x["line"] for x in of_lora]
    base, tokenizer = load(trained / "base"), AutoTokenizer.from_pretrained(trained / "runs/sft/model")
    base.generation_config.eos_token_id = load(trained / "runs/sft/model").generation_config.eos_token_id
    for line in of_base:
        assert (line["completion"], line["cut"]) == generated(base, tokenizer, turns(line["prompt"]), 5)
        log_probs = completion_log_probs(base, tokenizer, line["prompt"], line["reference"])
        assert line["loss"] == pytest.approx(-log_probs.mean().item(), rel=1e-5)

    first, second, third = result["models"]
    assert [(x["model"], x["against"], x["metric"]) for x in result["comparisons"]] == [
        (model["model"], first["model"], metric)
        for model in (second, third)
        for metric in ("pattern", "loss")
    ]
    by_loss = result["comparisons"][1]
    assert by_loss["difference"] == pytest.approx(second["loss"] - first["loss"])
    assert by_loss["better"] == sum(a["loss"] < b["loss"] for a, b in zip(of_sft, of_base, strict=True))


def test_a_model_with_another_tokenizer_keeps_its_template_and_shares_the_rows(run, trained, tmp_path):
    rows = [*CHATS[:3], {"prompt": "the " * 30, "completion": "hi"}]  # too long in bytes, and not in words
    arguments = ["--data", write_rows(tmp_path / "a.jsonl", rows), "--set=data.block_size=100", *LIMIT]
    out, err = run(trained, "eval", "tiny", "sft", *arguments, "--metric", "exact")
    assert "its own chat template" in err and "1 of 4 examples are left out" in err
    assert out.startswith("3 examples") and "not comparable" in out


def test_pairs_are_compared_by_one_judge(run, trained):
    result = run(trained, "eval", "base", "dpo", "reward", "--json")
    assert [model["judged_by"] for model in result["models"]] == ["log_probability"] * 2 + ["score"]
    base, *later = (model["accuracy"] for model in result["models"])
    assert [(x["metric"], x["difference"]) for x in result["comparisons"]] == [
        ("accuracy", pytest.approx(accuracy - base)) for accuracy in later
    ]


def test_a_run_that_samples_is_scored_on_its_held_out_prompts(run, trained):
    result = run(trained, "eval", "ppo", "--set=eval.metrics=[exact]", *LIMIT, "--json")
    assert (result["examples"], list(result["metrics"]), "loss" in result) == (4, ["exact"], False)


@pytest.mark.slow
def test_each_run_is_prompted_in_its_own_way_and_one_that_saw_the_rows_is_named(run, trained, tmp_path):
    root = shutil.copytree(trained, tmp_path / "copy")
    (root / "chatml.jinja").write_text(unmarked_template("chatml"))
    settings = {"model": "base", "data.chat_template": "chatml.jinja", "seed": 5, "train.steps": 1}
    train_all([create(project_at(root, settings), "other")], root)
    file = tmp_path / "out.jsonl"
    _, err = run(root, "eval", "sft", "other", "--predictions", file, *LIMIT)
    assert "runs/other/model: was trained on" in err and "runs/sft/model: was trained on" not in err
    lines = read_lines(file)
    assert [line["line"] for line in lines[:4]] == [line["line"] for line in lines[4:]]
    model, tokenizer = (
        load(root / "runs/other/model"),
        AutoTokenizer.from_pretrained(root / "runs/other/model"),
    )
    for line in lines[4:]:
        # ChatML ends a turn with a line break after its stop token, which is outside the loss mask.
        log_probs = completion_log_probs(model, tokenizer, line["prompt"], line["reference"])[:-1]
        assert line["loss"] == pytest.approx(-log_probs.mean().item(), rel=1e-5)


def test_wrong_cases_and_classes_are_shown_as_text(run, trained, tmp_path):
    rows = [{"prompt": f"[bold]say {n}\x1b[2J", "completion": ["[red]", "no"][n % 2]} for n in range(6)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    out, _ = run(trained, "eval", "sft", "--data", data, "--metric=exact", "--wrong", 2, *LIMIT)
    assert "6 of 6 rows wrong by exact" in out and "precision" in out and "[red]" in out
    assert out.count("[bold]say") == 2 and "\x1b" not in out
    assert "hit the limit of 5 tokens" in out


def test_a_function_is_found_from_the_current_folder_and_gets_the_prompts_turns(run, trained, tmp_path):
    (tmp_path / "mine.py").write_text("def size(messages):\n    return len(messages[-1]['content'])\n")
    data = write_rows(tmp_path / "a.jsonl", CHATS[:2])
    arguments = [trained / "runs/sft", "--data", data, "--metric=mine.py:size", *LIMIT, "--json"]
    assert run(tmp_path, "eval", *arguments)["metrics"] == {"size": len("say 0")}


def test_a_function_in_trls_form_gets_columns_and_tokens_and_may_pass_over_a_row(run, trained, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(completions, completion_ids, level):\n"
        "    assert len(completions) == 3 and all(completion_ids)\n"
        "    return level\n"
    )
    rows = [row | {"level": level} for row, level in zip(CHATS, [None, 0, 1], strict=False)]
    arguments = ["--data", write_rows(tmp_path / "a.jsonl", rows), "--metric=mine.py:f", *LIMIT]
    out, _ = run(tmp_path, "eval", trained / "runs/sft", trained / "runs/sft", *arguments)
    assert "0.500" in out and "1 of 3 rows wrong by f" in out


def test_a_reference_that_no_completion_can_match_is_named(run, trained, tmp_path):
    rows = [{"prompt": "say 1", "completion": "1"}, {"prompt": "say 2", "completion": "two"}]
    _, err = run(
        trained, "eval", "sft", "--data", write_rows(tmp_path / "a.jsonl", rows), "--metric=number", *LIMIT
    )
    assert "a.jsonl:2: the reference has no number" in err


@pytest.mark.parametrize("rows", [CHATS, [{"file": "a.py", "line": 3, "prompt": "a", "completion": "b"}]])
def test_predictions_never_replace_another_kind_of_file(run, trained, tmp_path, rows):
    data = write_rows(tmp_path / "a.jsonl", rows)
    assert "other than predictions" in run(trained, "eval", "sft", "--predictions", data, expect=2)[1]
    assert list(map(json.loads, data.read_text().splitlines())) == rows


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sft", "--metric", "exakt"], "exact"),
        (["sft", "--metric", "gone.py:score"], "there is no file gone.py"),
        (["text", "--metric", "exact"], "plain text"),
        (["reward", "--metric", "exact"], "writes none"),
        (["sft", "--max-new-tokens", 0], "--max-new-tokens"),
        (["sft", "--predictions", "gone/a.jsonl"], "folder does not exist"),
        (["tiny", "text"], "share a tokenizer"),
    ],
)
def test_bad_input_is_named(run, trained, arguments, words):
    assert words in run(trained, "eval", *arguments, expect=2)[1]
