"""Whether KTO and distillation learn on real input: `kto_and_distill.py DATA WORK [CHECK...]`.

The folder DATA holds preference-alpaca.json. A CHECK is kto, distill or on-policy. `wb eval` judges KTO, and
plain transformers measures the distance to the teacher.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
HELD_OUT_PAIRS, TRAINED_PAIRS, HELD_OUT_COMPLETIONS = 220, 440, 64
DISTILLING = {
    "objective": "distill",
    "data": {"train": "chosen.jsonl", "eval_fraction": 0},
    "train": {"lr": 1e-4, "batch_size": 8, "steps": 30, "warmup": 0.1},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "kto": {
        "objective": "kto",
        "data": {"train": "unpaired.jsonl", "eval_fraction": 0},
        "train": {"lr": 5e-5, "batch_size": 16, "warmup": 0.1},
    },
    "distill": DISTILLING | {"distill": {"teacher": TEACHER}},
    "on-policy": DISTILLING | {"distill": {"teacher": TEACHER, "on_policy": True, "max_new_tokens": 16}},
}


def write_files(data: Path, work: Path) -> None:
    """No held-out prompt is in a file that is trained on."""
    pairs = {}
    for row in json.loads((data / "preference-alpaca.json").read_bytes()):
        prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        pairs[prompt] = {"prompt": prompt, "chosen": row["chosen"], "rejected": row["rejected"]}
    shuffled = random.Random(0).sample(list(pairs.values()), len(pairs))
    held_out, trained = shuffled[:HELD_OUT_PAIRS], shuffled[HELD_OUT_PAIRS:][:TRAINED_PAIRS]

    def one_side(rows: list[dict[str, str]], side: str, **more: bool) -> list[dict[str, Any]]:
        return [{"prompt": row["prompt"], "completion": row[side], **more} for row in rows]

    files = {
        "held-out-pairs": held_out,
        "unpaired": one_side(trained, "chosen", label=True) + one_side(trained, "rejected", label=False),
        "chosen": one_side(trained, "chosen"),
        "held-out": one_side(held_out[:HELD_OUT_COMPLETIONS], "chosen"),
    }
    for name, rows in files.items():
        (work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def wb(work: Path, *arguments: str) -> Any:
    command = [sys.executable, "-m", "workbench", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=work, check=True, stdout=subprocess.PIPE).stdout)


def train(name: str, work: Path) -> str:
    """Return the folder of the trained model."""
    shared = {"model": STUDENT, "dtype": "bf16", "samples": {"every": 0}}
    (work / "wb.yaml").write_text(json.dumps(shared | SETTINGS[name]))
    run = wb(work, "train", "--resume" if (work / "runs" / name).exists() else "--name", name)
    return f"{run['path']}/model"


def print_distances(students: list[str], work: Path) -> None:
    """Print each student's KL to the teacher, in both directions, as a mean over the held-out tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    reading = ["--data", "held-out.jsonl", "--set", "objective=sft", "--rows", str(HELD_OUT_COMPLETIONS)]
    examples = wb(work, "data", "preview", *reading)["examples"]

    @torch.no_grad()
    def log_probs(name: str) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        rows = []
        for example in examples:
            states = model.base_model(torch.tensor([example["input_ids"]])).last_hidden_state[0, :-1]
            rows.append(model.lm_head(states[torch.tensor(example["labels"][1:]) != -100]))
        return torch.cat(rows).log_softmax(-1)

    teacher = log_probs(TEACHER)
    for name in students:
        student = log_probs(name)
        forward = (teacher.exp() * (teacher - student)).sum(-1).mean()
        reverse = (student.exp() * (student - teacher)).sum(-1).mean()
        print(f"{name}: KL(teacher || student) {forward:.3f}, KL(student || teacher) {reverse:.3f}")


def main(data: Path, work: Path, checks: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    write_files(data, work)
    students = []
    for name in checks:
        model = train(name, work)
        if name == "kto":
            result = wb(work, "eval", "run:kto", "--data", "held-out-pairs.jsonl")
            print(
                f"kto: {result['accuracy']:.1%} of {result['pairs']} pairs, {result['ties']} tied", flush=True
            )
        else:
            students.append(model)
    if students:
        print_distances([STUDENT, *students], work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:] or list(SETTINGS))
