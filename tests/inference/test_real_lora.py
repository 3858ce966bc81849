import pytest
from transformers import AutoTokenizer

from tests.cli import wb_json
from tests.inference.support import greedy, load, tokens, turns, write_rows

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ["lora.rank=8", "train.lr=3e-3", "train.batch_size=2", "data.eval_fraction=0", "samples.every=0"]


def test_an_exported_lora_run_answers_in_plain_transformers_as_in_chat(run, tmp_path):
    rows = [{"prompt": f"Name a {thing}.", "completion": "Ask the ferryman."} for thing in ("river", "town")]
    run(tmp_path, "init", "--model", MODEL, "--data", write_rows(tmp_path / "a.jsonl", rows), "--dtype=fp32")
    run(tmp_path, "train", "--steps", 6, *(f"--set={setting}" for setting in SETTINGS))
    assert wb_json("export", "latest", "out", cwd=tmp_path)["check"]["max_difference"] < 1e-3
    model, tokenizer = load(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    for prompt in ("What is the capital of France?", "Name a river."):
        written = greedy(model, tokens(tokenizer, turns(prompt), prompting=True), 12)
        said, _ = run(tmp_path, "chat", "latest", "--prompt", prompt, "--max-new-tokens", 12)
        assert said == tokenizer.decode(written, skip_special_tokens=True) + "\n"
    assert tokenizer.decode(written) == "Ask the ferryman.<|im_end|>"
