import signal
import subprocess
import time

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.cli import COMMAND
from tests.inference.support import generated, load, read_lines, turns, write_rows
from workbench.inference.predictions_file import PredictionsFile

PROMPTS = [" ".join(["say", *["the"] * (number % 4), str(number)]) for number in range(8)]


@pytest.fixture
def predict(run, trained, tmp_path):
    write_rows(tmp_path / "new.jsonl", [{"prompt": prompt} for prompt in PROMPTS])

    def predict(*flags, model="sft", **options):
        usual = ["--data", "new.jsonl", "--out", "out.jsonl", "--dtype", "fp32", "--max-new-tokens", 4]
        return run(tmp_path, "predict", trained / "runs" / model, *usual, *flags, **options)

    return predict


def test_rows_need_none_of_the_answers_columns_and_get_the_completions_of_generate(
    predict, trained, tmp_path
):
    (tmp_path / "new.csv").write_text("id,text\n" + "".join(f"1,{prompt}\n" for prompt in PROMPTS))
    result = predict("--data", "new.csv", "--set=data.columns={prompt: text, response: label}", "--json")
    folder = trained / "runs/sft/model"
    model, tokenizer = load(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    written = [generated(model, tokenizer, turns(prompt), 4) for prompt in PROMPTS]
    lines = read_lines(tmp_path / "out.jsonl")
    assert [(line["completion"], line["cut"]) for line in lines] == written
    assert [(x["line"], x["prompt"], x["reference"], x["scores"]) for x in lines] == [
        (number, prompt, None, {}) for number, prompt in enumerate(PROMPTS, 2)
    ]
    assert (result["examples"], result["cut"]) == (8, sum(cut for _, cut in written))


def test_an_interrupted_or_torn_file_is_continued_to_the_same_bytes(predict, tmp_path, monkeypatch):
    file = tmp_path / "out.jsonl"
    predict()
    whole = file.read_bytes()
    file.unlink()
    add = PredictionsFile.add

    def add_and_interrupt(self, rows):
        add(self, rows)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PredictionsFile, "add", add_and_interrupt)
        assert "3 of 8 rows kept" in predict("--batch-size", 3, expect=130)[1]
    interrupted = file.read_bytes()
    for content, kept in [(interrupted, 3), (interrupted[:-1], 2), (interrupted[:5], 0), (whole, 8)]:
        file.write_bytes(content)
        assert predict("--json")["kept"] == kept
        assert file.read_bytes() == whole


def test_rows_of_another_model_file_or_limit_are_never_mixed_in(predict, tmp_path):
    file = tmp_path / "out.jsonl"
    predict()
    file.write_bytes(begun := file.read_bytes().splitlines(keepends=True)[0])
    refusals = [
        predict(model="lora", expect=2),
        predict("--step", 1, expect=2),
        predict("--max-new-tokens", 5, expect=2),
    ]
    _, onto_its_data = predict("--out", "new.jsonl", expect=2)
    assert "other than predictions" in onto_its_data and "delete" not in onto_its_data
    assert len(read_lines(tmp_path / "new.jsonl")) == len(PROMPTS)
    write_rows(tmp_path / "new.jsonl", [{"prompt": prompt} for prompt in [*PROMPTS[:-1], "say hi"]])
    refusals.append(predict(expect=2))
    assert all("not written for this model" in err for _, err in refusals)
    assert file.read_bytes() == begun


def test_two_commands_never_write_one_file(predict, tmp_path):
    with PredictionsFile(tmp_path / "out.jsonl", "any"):
        assert "another wb predict" in predict(expect=2)[1]


def test_bad_input_is_named_and_makes_no_file(predict, trained, tmp_path):
    assert "writes none" in predict(model="reward", expect=2)[1]
    assert "no prompts" in predict("--data", trained / "text.txt", expect=2)[1]
    assert "new.jsonl:1: has no reference" in predict("--metric", "exact", expect=2)[1]
    assert "not a regular file" in predict("--out", ".", expect=2)[1]
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
def test_a_killed_command_keeps_its_rows_and_leaves_no_process(run, tmp_path):
    write_rows(tmp_path / "new.jsonl", [{"prompt": f"say {number}"} for number in range(600)])
    arguments = ["predict", "tiny", "--data=new.jsonl", "--dtype=fp32", "--max-new-tokens=16", "--out"]
    file = tmp_path / "out.jsonl"
    command = psutil.Popen(
        [*COMMAND, *arguments, file, "--nproc=2", "--batch-size=1"], cwd=tmp_path, stderr=subprocess.DEVNULL
    )
    while command.poll() is None and not (file.exists() and file.stat().st_size):
        time.sleep(0.01)
    children = command.children()
    command.send_signal(signal.SIGKILL)
    command.wait()
    _, alive = psutil.wait_procs(children, timeout=30)
    assert len(children) >= 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert 0 < run(tmp_path, *arguments, file, "--json")["kept"] < 600
    run(tmp_path, *arguments, "whole.jsonl")
    assert file.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
