"""Whether each post-training objective learns on real input: `learning.py DATA WORK [OBJECTIVE...]`.

The folder DATA holds preference-alpaca.json and sst2.tsv. Plain transformers draws and judges continuations.
"""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

MODEL = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENING_WORDS, UNSEEN, NEW_TOKENS = 4, 256, 16
PAIRS = {
    "data": {"eval_fraction": 0.2, "block_size": 128},
    "train": {"lr": 5e-5, "batch_size": 16, "epochs": 1, "eval_every": 0, "warmup": 0.1},
}
PROMPTS = {"train": "openings.jsonl", "chat_template": "raw", "eval_fraction": 0}
ROLLOUTS = {"reward_model": JUDGE, "reward_label": "positive", "max_new_tokens": NEW_TOKENS}
SETTINGS: dict[str, dict[str, Any]] = {
    "reward": PAIRS,
    "dpo": PAIRS,
    "ppo": {
        "data": PROMPTS,
        "train": {"lr": 4e-5, "batch_size": 32, "steps": 30, "schedule": "wsd"},
        "ppo": ROLLOUTS | {"critic_lr": 1e-4, "kl_coef": 0.2},
    },
    "grpo": {
        "data": PROMPTS,
        "train": {"lr": 4e-5, "batch_size": 8, "steps": 30, "schedule": "wsd"},
        "grpo": ROLLOUTS | {"group_size": 4},
    },
}


def openings(data: Path) -> tuple[list[str], list[str]]:
    """Those to train on, and the unseen ones."""
    with (data / "sst2.tsv").open(newline="") as file:
        rows = [
            row["sentence"].split() for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]
    found = sorted({" ".join(words[:OPENING_WORDS]) for words in rows if len(words) >= 2 * OPENING_WORDS})
    random.Random(0).shuffle(found)
    return found[UNSEEN:], found[:UNSEEN]


def train(objective: str, data: Path, work: Path) -> dict[str, Any]:
    settings = {"objective": objective, "model": MODEL, "dtype": "fp32"} | SETTINGS[objective]
    settings["data"] = {"train": str(data / "preference-alpaca.json")} | settings["data"]
    (work / "wb.yaml").write_text(json.dumps(settings))
    again = ["--resume", objective] if (work / "runs" / objective).exists() else ["--name", objective]
    command = [sys.executable, "-m", "workbench", "train", "--json", *again]
    return json.loads(subprocess.run(command, cwd=work, check=True, stdout=subprocess.PIPE).stdout)


def judge(name: str, prompts: list[str]) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    torch.manual_seed(0)
    ids = AutoModelForCausalLM.from_pretrained(name).generate(
        **inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.eos_token_id
    )
    alone = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    whole = [prompt + text for prompt, text in zip(prompts, alone, strict=True)]
    classify = pipeline("text-classification", JUDGE, batch_size=32)
    shares = [sum(x["label"] == "POSITIVE" for x in classify(texts)) / len(texts) for texts in (alone, whole)]
    print(f"{name}: {shares[0]:.1%} positive alone, {shares[1]:.1%} with the opening")
    print(*(f"  {text!r}" for text in whole[:6]), sep="\n", flush=True)


def main(data: Path, work: Path, objectives: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    seen, unseen = openings(data)
    (work / "openings.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in seen))
    if {"ppo", "grpo"} & set(objectives):
        judge(MODEL, unseen)
    for objective in objectives:
        run = train(objective, data, work)
        if "eval_accuracy" in run["metrics"][-1]:
            print(f"{objective}: held-out accuracy {run['metrics'][-1]['eval_accuracy']:.1%}", flush=True)
            continue
        print(f"{objective}: KL {sum(x['kl'] for x in run['metrics'][-5:]) / 5:.2f} over the last five steps")
        judge(f"{run['path']}/model", unseen)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:] or list(SETTINGS))
