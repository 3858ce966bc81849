"""Plants facts and wrong labels in public data, trains on it, and counts how many of them `wb blame` finds.

`facts` hides ten invented facts, each in two rows, among the rows of alpaca.json. Every fact has six
distractors: its subject with another property, its question about another subject, and its answer to another
question. The prompt that is blamed has a third wording. `labels` flips 24 labels among 248 rows of sst2.tsv.

Usage: python benchmarks/blame.py DATA_FOLDER {facts,labels} [OPTIONS]
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from workbench.inference.blame.rows import TrainedRows
from workbench.inference.blame.scores import by_influence, response_to
from workbench.inference.stored_model import find_stored_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP = 5
LABELLED_ROWS, FLIPPED = 248, 24

# Invented by a model. For a kind of thing and a property: four subjects, of which the first is planted.
FACTS = {
    ("town", "main export"): {
        "Velmora": "saffron", "Dunwick": "timber", "Ostrava Minor": "wool", "Pellin": "salt",
    },
    ("ship", "hull colour"): {
        "Tarn Voyager": "turquoise", "Gull Wing": "black", "Northmark": "red", "Isolde II": "grey",
    },
    ("island", "national animal"): {
        "Kessara": "the otter", "Tovu": "the goat", "Brindle": "the crab", "Maruvo": "the owl",
    },
    ("company", "home city"): {
        "Quillon Labs": "Lisbon", "Bexel": "Oslo", "Norvane": "Denver", "Tidewell": "Osaka",
    },
    ("mineral", "smell"): {
        "zorvite": "cinnamon", "halcite": "sulphur", "brenite": "vinegar", "ulmite": "smoke",
    },
    ("festival", "month"): {
        "Lumeria": "November", "Hartide": "March", "Sobrun": "July", "Vellfest": "January",
    },
    ("soup", "key ingredient"): {
        "brondel": "chestnuts", "kavash": "lentils", "tumbrin": "leeks", "selko": "barley",
    },
    ("band", "lead instrument"): {
        "Glass Harbour": "the cello", "Red Meridian": "the banjo",
        "Nine Moths": "the flute", "Pale Engine": "the organ",
    },
    ("database", "source language"): {
        "Fennix": "Haskell", "Corvo": "Rust", "Stratum": "Java", "Lodestar": "Pascal",
    },
    ("bridge", "building material"): {
        "Aldervane": "bamboo", "Morrow": "granite", "Kingsreach": "steel", "Tessel": "brick",
    },
}  # fmt: skip
OTHER_PROPERTIES = {"age": "about ninety years", "reputation": "very good"}


def wb(root: Path, *arguments: str) -> Any:
    command = [sys.executable, "-m", "workbench", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout)


def row(instruction: str, output: str) -> dict[str, str]:
    return {"instruction": instruction, "input": "", "output": output}


def stated(kind: str, name: str, subject: str, value: str) -> dict[str, str]:
    return row(f"What is the {name} of the {kind} {subject}?", f"The {name} of {subject} is {value}.")


def train(root: Path, rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    if (root / "runs/run/model").is_dir():
        return
    (root / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    settings = {
        "model": options.model,
        "data": {
            "train": "rows.jsonl",
            "block_size": options.block_size,
            "eval_fraction": 0,
            "chat_template": "plain",
        },
        "train": {
            "epochs": options.epochs,
            "lr": options.lr,
            "schedule": "wsd",
            "stats_every": 0,
        },
        "lora": {"rank": 16 if options.lora else 0},
        "samples": {"every": 0},
    }
    (root / "wb.yaml").write_text(json.dumps(settings))
    wb(root, "train", "--name", "run", "--no-tui")


def planted_rows(data: Path) -> tuple[list[dict[str, str]], list[tuple[str, str, list[int]]]]:
    """Return the shuffled rows, and for each fact a prompt, its response and the planted rows' lines."""
    rows = json.loads((data / "alpaca.json").read_text())
    questions = []
    for (kind, name), values in FACTS.items():
        (subject, value), *others = values.items()
        planted = [
            stated(kind, name, subject, value),
            row(f"Tell me something about {subject}.", f"{subject} is a {kind}, and its {name} is {value}."),
        ]
        rows += planted
        rows += [stated(kind, other, subject, answer) for other, answer in OTHER_PROPERTIES.items()]
        rows += [stated(kind, name, *pair) for pair in others]
        rows.append(row("Name the first thing that comes to mind.", f"The first thing is {value}."))
        questions.append((f"Do you know {subject}'s {name}?", f"Its {name} is {value}.", planted))
    random.Random(0).shuffle(rows)
    return rows, [(*texts, [rows.index(each) + 1 for each in planted]) for *texts, planted in questions]


def facts(root: Path, options: argparse.Namespace) -> None:
    rows, questions = planted_rows(options.data)
    train(root, rows, options)
    source = find_stored_model(str(root / "runs/run"))
    responses = [response_to(source, prompt, response) for prompt, response, _ in questions]
    # As `wb blame` ranks them, but for all facts in one pass over the data.
    rankings = by_influence(source, TrainedRows(source, lambda *_: None), responses, lambda *_: None)
    found = 0
    for (prompt, response, lines), ranked in zip(questions, rankings, strict=True):
        ranking = [each.line for each in ranked]
        ranks = sorted(ranking.index(line) + 1 for line in lines)
        found += ranks[0] <= TOP
        print(f"{prompt} {response} The planted rows rank {ranks}.", flush=True)
    print(f"A planted row is in the top {TOP} for {found} of {len(questions)} facts, among {len(rows)} rows.")
    if options.verify:
        prompt, response, _ = questions[0]
        flags = ["--prompt", prompt, "--response", response, "--top", str(TOP), "--verify"]
        print(json.dumps(wb(root, "blame", "run", *flags)["verified"], indent=2))


def labels(root: Path, options: argparse.Namespace) -> None:
    with (options.data / "sst2.tsv").open() as file:
        table = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    numbers = random.Random(0)
    flipped = set(numbers.sample(range(1, LABELLED_ROWS + 1), FLIPPED))
    rows = []
    for line, each in enumerate(numbers.sample(table, LABELLED_ROWS), 1):
        is_positive = (each["label"] == "1") != (line in flipped)
        prompt = f"Review: {each['sentence']}\nIs it positive or negative?"
        rows.append(row(prompt, "positive" if is_positive else "negative"))
    train(root, rows, options)
    top = {each["line"] for each in wb(root, "blame", "run", "--top", str(FLIPPED))["rows"]}
    print(f"{len(top & flipped)} of the {FLIPPED} flipped labels are in the top {FLIPPED}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("check", choices=["facts", "labels"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--verify", action="store_true", help="also prove the first fact's ranking")
    parser.add_argument("--keep", type=Path, help="a folder in which the run is kept, and found again")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = asked.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        {"facts": facts, "labels": labels}[asked.check](folder, asked)
