"""`wb blame`: what it ranks first, what it refuses, and the reruns that prove a ranking."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.inference.support import (
    CHATS,
    PAIRS,
    completion_log_probs,
    load,
    read_lines,
    write_llama,
    write_rows,
)
from tests.projects import create, project_at, write_project
from tests.tui.driving import drive
from tests.worker.many import train_all
from workbench.commands.starting import Start
from workbench.launch import rerun
from workbench.launch.cluster import Cluster
from workbench.runs.layout import Run, find_run
from workbench.runs.reader import RunReader


def blame(run, folder, name, *flags):
    return run(folder, "blame", name, *flags, "--json")


def trained_lines(root, name, last_step=2):
    records = map(json.loads, (root / "runs" / name / "attempts/1/rows.jsonl").read_text().splitlines())
    return {line for record in records if record["step"] <= last_step for line in record["line"]}


@pytest.mark.parametrize(
    ("name", "rows", "key"),
    [("sft", CHATS, "completion"), ("lora", CHATS, "completion"), ("dpo", PAIRS, "chosen")],
)
def test_a_row_is_blamed_first_for_its_own_completion(trained, run, name, rows, key):
    line = max(trained_lines(trained, name))
    row = rows[line - 1]
    found = blame(run, trained, name, "--prompt", row["prompt"], "--response", row[key], "--top", "99")
    assert {each["line"] for each in found["rows"]} == trained_lines(trained, name)
    scores = [each["score"] for each in found["rows"]]
    assert scores == sorted(scores, reverse=True)
    assert rows[found["rows"][0]["line"] - 1][key].split()[0] == row[key].split()[0]
    assert scores[0] > 0


def test_a_pair_counts_against_its_rejected_side(trained, run):
    line = max(trained_lines(trained, "dpo"))
    flags = ["--prompt", PAIRS[line - 1]["prompt"], "--response", PAIRS[line - 1]["rejected"], "--top", "99"]
    assert {each["line"]: each["score"] for each in blame(run, trained, "dpo", *flags)["rows"]}[line] < 0


def test_with_no_prompt_the_scores_are_the_losses_of_the_rows_trained_so_far(trained, run):
    found = blame(run, trained, "sft", "--dtype", "fp32", "--top", "99")
    folder = trained / "runs/sft/model"
    model, tokenizer = load(folder, dtype=torch.float64), AutoTokenizer.from_pretrained(folder)
    for each in found["rows"]:
        row = CHATS[each["line"] - 1]
        loss = -completion_log_probs(model, tokenizer, row["prompt"], row["completion"]).mean()
        assert (each["score"], each["prompt"]) == (pytest.approx(float(loss), abs=1e-4), row["prompt"])
    earlier = blame(run, trained, "sft", "--step", "1", "--top", "99")
    assert {each["line"] for each in earlier["rows"]} == trained_lines(trained, "sft", 1)


def test_a_reward_model_disagrees_by_its_margin(trained, run, tmp_path):
    top = blame(run, trained, "reward", "--top", "1")["rows"][0]
    pair = write_rows(tmp_path / "pair.jsonl", [PAIRS[top["line"] - 1]])
    assert top["score"] == pytest.approx(
        -run(trained, "eval", "reward", "--data", str(pair), "--json")["margin"], abs=1e-5
    )


def test_a_held_out_row_gives_the_prompt_and_the_model_the_response(trained, run):
    held_out = json.loads(Run(trained / "runs/lora").evaluation(2).read_text().splitlines()[0])
    by_row = blame(
        run, trained, "lora", "--row", f"{held_out['file']}:{held_out['line']}", "--response", "hi"
    )
    assert by_row == blame(
        run, trained, "lora", "--prompt", CHATS[held_out["line"] - 1]["prompt"], "--response", "hi"
    )
    out, _ = run(trained, "blame", "text", "--prompt", "the [bold]user\x1b", "--response", " and the")
    assert "the [bold]user\\x1b" in out and "estimate" in out and "text.txt:" in out


def test_a_wrong_case_comes_with_the_command_that_blames_it(trained, run):
    flags = ["--metric", "exact", "--max-new-tokens", "2"]
    *_, command = run(trained, "eval", "sft", "--step", "1", *flags)[0].splitlines()
    words = shlex.split(command)
    assert words[:3] == ["wb", "blame", "sft"]
    assert blame(run, trained, *words[2:], "--response", "hi")["step"] == 1
    assert "wb blame" not in run(trained, "eval", "ppo", *flags)[0]


def test_tokens_that_left_the_cache_are_made_again(trained, run, tmp_path):
    root = shutil.copytree(trained, tmp_path / "copy", ignore=shutil.ignore_patterns(".wb"))
    assert blame(run, root, "sft") == blame(run, trained, "sft")
    shutil.rmtree(root / ".wb")
    write_rows(root / "data/train.jsonl", CHATS[::-1])
    assert "its data has changed" in run(root, "blame", "sft", expect=2)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("base", "wb did not train it"),
        ("ppo", "learns from sampled completions"),
        ("reward --prompt hi --response there", "a reward model"),
        ("sft --response there", "needs a prompt"),
        ("sft --verify", "needs a prompt"),
        ("sft --system hi", "goes with --prompt"),
        ("text --prompt hi --system hi", "has no roles"),
        ("sft --prompt hi --row a:1", "Give one of them"),
        ("sft --row data/train.jsonl:99", "held out no row"),
        ("sft --prompt hi --response there --verify --top 7", "Give at most"),
        ("sft --prompt hi --response " + "hi," * 200, "past the limit of 128"),
    ],
)
def test_what_cannot_be_traced_is_refused(trained, run, arguments, message):
    assert message in run(trained, "blame", *arguments.split(), expect=2)[1]


def test_a_run_whose_learning_rate_was_changed_is_not_repeated(trained):
    reader = RunReader(Run(trained / "runs/sft"))
    rerun.require_repeatable(reader)
    reader.metrics[1]["lr"] /= 2
    with pytest.raises(Exception, match="changed its learning rate"):
        rerun.require_repeatable(reader)


@pytest.mark.slow
def test_a_key_on_a_held_out_row_shows_what_taught_it(trained):
    async def script(user):
        await user.after("9", "step 2")
        await user.after("w", "what taught data/train.jsonl:")
        await user.sees("These did most to teach it", "The ranking is an estimate")
        await user.after("escape", "step 2", but="what taught")

    drive(script, Run(trained / "runs/lora").attempts()[0])


def weights(reader):
    return torch.cat(
        [tensor.flatten() for tensor in load_file(reader.run.model / "model.safetensors").values()]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "rows", "key"), [("sft", CHATS, "completion"), ("dpo", PAIRS, "chosen")]
)
def test_the_text_of_a_masked_row_cannot_reach_the_weights(tmp_path, objective, rows, key):
    write_project(tmp_path)
    attempts = []
    for word in ("a", "b"):
        write_rows(tmp_path / f"{word}.jsonl", [rows[0] | {key: word}, *rows[1:6]])
        changes = {"objective": objective, "data.train": f"{word}.jsonl", "data.eval_fraction": 0}
        # With one example a step, the masked one leaves a step with no loss at all.
        project = project_at(
            tmp_path, changes | {"train.steps": 12, "train.batch_size": 1 + (objective == "dpo")}
        )
        start = Start(project, f"masked-{word}")
        attempts += [replace(start, masked_examples=[0]).attempt(Cluster()), create(project, word)]
    runs = train_all(attempts, tmp_path)
    assert torch.equal(weights(runs["masked-a"]), weights(runs["masked-b"]))
    assert not torch.equal(weights(runs["a"]), weights(runs["b"]))
    assert not runs["masked-a"].skipped


@pytest.mark.slow
def test_verify_finds_that_the_planted_row_taught_the_response(tmp_path, run):
    write_project(tmp_path, [*CHATS[:11], {"prompt": "the user", "completion": "xyz"}])
    write_llama(tmp_path / "base", initializer_range=0.05)
    changes = {
        "model": "base",
        "data.eval_fraction": 0,
        "train.steps": 60,
        "train.lr": 0.01,
        "samples.every": 0,
    }
    train_all([create(project_at(tmp_path, changes), "first")], tmp_path)
    (tmp_path / "wb.yaml").write_text("train: {lr: 1.0}\n")  # the reruns must not read it
    flags = ["--prompt", "the user", "--response", "xyz", "--top", "1", "--verify"]
    found = blame(run, tmp_path, "latest", *flags)
    verified = found["verified"]
    assert found["rows"][0]["line"] == 12
    assert verified["confirmed"] and verified["top"]["change"] < -3 * abs(verified["random"]["change"])

    folder = tmp_path / "runs" / verified["top"]["run"] / "model"
    model, tokenizer = load(folder, dtype=torch.float64), AutoTokenizer.from_pretrained(folder)
    count = len(tokenizer("xyz", add_special_tokens=False).input_ids)
    expected = completion_log_probs(model, tokenizer, "the user", "xyz")[:count].sum()
    assert verified["top"]["log_probability"] == pytest.approx(float(expected), abs=1e-3)

    first, again = RunReader(find_run("latest", tmp_path / "runs")), RunReader(Run(folder.parent))
    rows = map(json.loads, (first.attempt.rows).read_text().splitlines())
    assert rerun.first_difference(first, again) == next(each["step"] for each in rows if 12 in each["line"])
    assert blame(run, tmp_path, "latest", *flags) == found
    assert len(again.run.attempts()) == 1

    # With no prompt, the row's loss now is averaged with those of every epoch but its first.
    records = [record for record in read_lines(first.attempt.rows) if 12 in record["line"]]
    losses = [record["loss"][record["line"].index(12)] for record in records[1:]]
    model = load(first.run.model, dtype=torch.float64)
    losses.append(-float(completion_log_probs(model, tokenizer, "the user", "xyz").mean()))
    scores = {each["line"]: each["score"] for each in blame(run, tmp_path, "latest", "--top", "12")["rows"]}
    assert scores[12] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
