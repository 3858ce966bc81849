"""Writes a project for wb, and the job that trains TRL on the same tokens in the same order."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from workbench.config.document import Document
from workbench.config.project import build
from workbench.data.dataset import IGNORED, Example
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model

RATE = 2e-5
UNCHECKPOINTED = {"gradient_checkpointing": False}


def _parts(example: Example) -> dict[str, list[int]]:
    prompt = example.input_ids[: (example.labels != IGNORED).argmax()]
    sides = {"chosen": example, "rejected": example.rejected} if example.rejected else {"completion": example}
    answers = {name: side.labels[side.labels != IGNORED].tolist() for name, side in sides.items()}
    return {"prompt": prompt.tolist()} | answers


def _as_tokens(example: Example) -> dict[str, list[int]]:
    if example.rejected:
        return {f"{name}_ids": ids for name, ids in _parts(example).items()}
    return {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}


def write_settings(
    folder: Path, settings: dict[str, Any], data: Path, steps: int, batch_size: int, lr: float = RATE
) -> str:
    """Write wb.yaml, with the constant learning rate that trl_arm.py has too. Return its text."""
    train = {"steps": steps, "batch_size": batch_size, "lr": lr, "schedule": "constant", "warmup": 0}
    text = json.dumps(settings | {"data": {"train": str(data.resolve()), "eval_fraction": 0}, "train": train})
    (folder / "wb.yaml").write_text(text)
    return text


def write_job(
    folder: Path, settings: dict[str, Any], data: Path, steps: int, batch_size: int, lr: float = RATE
) -> tuple[dict[str, Any], list[Example]]:
    """Write wb.yaml. Return TRL's job, and the examples of all steps."""
    project = build(
        folder, Document(write_settings(folder, settings, data, steps, batch_size, lr), "wb.yaml")
    )
    dataset = prepare(project, model := locate_model(project))
    examples = [dataset.train[index] for step in range(steps) for index in dataset.batch(step + 1)]
    decode = Tokenizer.from_file(str(dataset.tokenizer_file)).decode
    texts = [{name: decode(ids) for name, ids in _parts(example).items()} for example in dataset.train]
    job = {
        "model": model,
        "texts": texts,
        "rows": [*map(_as_tokens, examples)],
        "lr": lr,
        "batch": batch_size,
    }
    return settings | job, examples
