"""Writes a project with the user's settings and models' config.json, but with made-up tokenizer and data.

Every example fills the block, and as much of it as can be is in the loss mask. That takes the most memory.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings
from workbench.data.block_size import choose_block_size
from workbench.errors import WorkbenchError
from workbench.memory.fit import MAX_EVAL_COMPLETIONS
from workbench.models import tiny
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config
from workbench.models.locate import locate_model
from workbench.models.quantization import BITSANDBYTES, UNPACKED_ON_LOAD, stays_quantized, stored_format
from workbench.models.shape import shape_of
from workbench.objectives import DataKind

_MAX_TOKENS = 1 << 20
"""Beyond this many tokens, rows are used again instead of being written."""
_ANY_SCORER = [{"pattern": "a"}]


def _steps(settings: Settings) -> int:
    """The last step has to be like all later ones. The first makes the optimizer's state.

    ZeRO-3 learns the order of the layers from the first evaluation, unlearns it, and learns it again.
    """
    return 3 if settings.deepspeed.zero_stage == 3 else 2


def _in_equal_shares(count: int, ranks: int) -> int:
    """Round up, so that the simulated rank has as much to do as any other, and can stand for them all."""
    return -(-count // ranks) * ranks


def _row(kind: DataKind, number: int, block_size: int, new_tokens: int) -> dict[str, Any]:
    """Make one example. Each character is a token, and the template adds only the end of an answer."""
    text = f"{number:x} ".ljust(block_size, "a")
    # Examples that are all equally long would need no padding mask.
    answer = text[: max(block_size - 2 - number % 2, 1)]
    if kind == "text":
        return {"text": text[:-1]}
    if kind == "pairs":
        return {"prompt": "?", "chosen": answer, "rejected": answer[:-1] + "!"}
    if kind == "prompts":
        return {"prompt": text[: max(block_size - new_tokens, 1)]}
    label = {"label": number % 2 == 0} if kind == "feedback" else {}
    if new_tokens:  # it is held out to be completed, which takes the most memory after a long prompt
        return {"prompt": answer, "completion": "?"} | label
    return {"prompt": "?", "completion": answer} | label


def _write_rows(path: Path, kind: DataKind, count: int, block_size: int, new_tokens: int = 0) -> str:
    rows = (_row(kind, number, block_size, new_tokens) for number in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _write_model(folder: Path, config: dict[str, Any]) -> str:
    """Write a model with this config.json and `tiny`'s other files, whose weights are never loaded."""
    shutil.copytree(tiny.materialise(folder.parent / "tiny", 0), folder)
    for holder in (config, config.get("text_config") or {}):
        holder.pop("quantization_config", None)
        holder.pop("transformers_weights", None)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((folder / "tokenizer_config.json").read_bytes())
    del tokenizer["model_max_length"]
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return str(folder)


def _model_changes(project: Project, key: str, folder: Path) -> dict[str, Any]:
    """Write the stand-in for the model that `key` names. Return the settings that make a run use it."""
    model = locate_model(project, key)
    config = model_config(project, model)
    method = stored_format(config)
    stated = config.get("quantization_config") or {}
    changes: dict[str, Any] = {}
    if method and method not in UNPACKED_ON_LOAD and stays_quantized(project.settings, key == "model"):
        if key != "model" or method != BITSANDBYTES or stated.get("load_in_8bit"):
            raise WorkbenchError(f"{project.value(key)} computes with weights that are stored in {method}")
        changes["lora.base_4bit"] = True
    targets = (adapter_config(model) or {}).get("target_modules")
    if key == "model" and isinstance(targets, list):  # a new adapter stands in for the saved one
        changes["lora.targets"] = targets
    return changes | {key: _write_model(folder / key, config)}


def _data_changes(project: Project, folder: Path, ranks: int) -> dict[str, Any]:
    settings = project.settings
    spec, batch_size = settings.spec, settings.train.batch_size
    positions = shape_of(project, locate_model(project)).positions
    block_size = choose_block_size(settings.data.block_size, None, positions)[0]
    new_tokens = settings.sampling.max_new_tokens if settings.sampling else 0
    most_rows = max(_MAX_TOKENS // block_size, 2)
    rows = min(_steps(settings) * batch_size, most_rows)
    data = {
        "train": _write_rows(folder / "train.jsonl", spec.data_kind, rows, block_size, new_tokens),
        "eval_fraction": 0,
        "block_size": block_size,
        "chat_template": "raw",
        "add_tokens": settings.data.add_tokens,
    }
    if settings.data.eval or settings.data.eval_fraction:
        held_out = min(batch_size, rows)
        if settings.eval.metrics:  # enough to fill every rank's batch of completions
            held_out = min(max(held_out, MAX_EVAL_COMPLETIONS * ranks), most_rows)
            new_tokens = new_tokens or settings.eval.max_new_tokens
        held_out = _in_equal_shares(held_out, ranks)
        data["eval"] = _write_rows(
            folder / "held-out.jsonl", spec.data_kind, held_out, block_size, new_tokens
        )
    changes: dict[str, Any] = {"data": data}
    if spec.mixed_text_setting and settings.of_objective(spec.mixed_text_setting):
        changes[spec.key(spec.mixed_text_setting)] = _write_rows(
            folder / "text.jsonl", "text", rows, block_size
        )
    return changes


def stand_in_project(project: Project, folder: Path, ranks: int = 1) -> Project:
    """Write the stand-in for `project` into `folder`. It runs none of the user's code, and sends nothing."""
    project = project.changed(
        {"train.batch_size": _in_equal_shares(project.settings.train.batch_size, ranks)}
    )
    settings = project.settings
    folder.mkdir()
    (folder / FILE_NAME).write_text("version: 1\n")
    changes = _data_changes(project, folder, ranks)
    for key in ("model", *settings.named_models):
        changes |= _model_changes(project, key, folder)
    if settings.rollouts and (settings.rollouts.rewards or not settings.rollouts.reward_model):
        changes[settings.spec.key("rewards")] = _ANY_SCORER
    if settings.tool_use:  # their results count towards max_new_tokens, so they need no more memory
        changes[settings.spec.key("tools")] = []
    if settings.deepspeed.template:
        changes["deepspeed.template"] = str(project.path(settings.deepspeed.template))
    changes |= {
        "eval": {
            "metrics": _ANY_SCORER if settings.eval.metrics else [],
            "max_new_tokens": settings.eval.max_new_tokens,
        },
        "train.steps": _steps(settings),
        "train.eval_every": 0,
        "train.compile": False,
        "monitor": {},
        "stages": {},
    }
    return Project(folder, project.changed(changes).settings)
