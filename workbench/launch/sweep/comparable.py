"""Refuse a grid whose trials could not be ranked against one another, or would not differ."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from workbench.config.explain import leaf_keys
from workbench.config.project import Project
from workbench.data.dataset import Dataset
from workbench.errors import WorkbenchError
from workbench.objectives import OBJECTIVES

_MEASURING = ("eval.metrics", "eval.best_by", "eval.max_new_tokens", "train.eval_every", "objective")
"""The settings that decide how any trial is scored."""
_TRAINING_ONLY = {
    "epochs", "group_size", "clip_range", "critic_lr", "gamma", "lam", "whiten", "value_clip", "value_coef",
    "ema_decay", "pretrain_data", "pretrain_coef", "loss", "mask_truncated",
}  # fmt: skip
"""The keys of an objective's section that leave its evaluation alone. Any other is taken to enter it."""
_PENALTIES = {"beta", "label_smoothing", "kl_coef"}
"""The keys of such a section that enter the evaluation's loss, but not its accuracy or reward."""


def differing_keys(projects: Sequence[Project]) -> list[str]:
    """List the settings in which the projects differ."""
    dumps = [project.settings.model_dump() for project in projects]

    def text(values: Any, key: str) -> str:
        for part in key.split("."):
            values = values[part]
        return json.dumps(values, sort_keys=True)

    return [key for key in leaf_keys() if len({text(values, key) for values in dumps}) > 1]


def check_varied_keys(projects: Sequence[Project]) -> None:
    """Refuse to vary a setting that has no effect, or that changes what the score measures."""
    first = projects[0]
    keys = differing_keys(projects)
    for key in keys:
        if key in _MEASURING:
            fix = "Give it one value with --set, or run one sweep for each value."
            raise WorkbenchError("decides how the trials are scored", where=first.where(key), fix=fix)
    for key in keys:
        if cause := _without_effect(key, projects):
            message = f"has no effect {cause}, so its trials would be the same"
            raise WorkbenchError(message, where=first.where(key), fix="Vary another setting.")
        if _enters_score(key, first):
            metric = first.settings.eval.best_by
            raise WorkbenchError(
                f"changes what the evaluation's {metric} measures, so the trials could not be ranked by it",
                where=first.where(key),
                fix="Rank them by a task's score, as in --set eval.metrics=exact --set eval.best_by=exact.",
            )


def _without_effect(key: str, projects: Sequence[Project]) -> str | None:
    section = key.partition(".")[0]
    spec = projects[0].settings.spec
    if section != spec.section and any(section == other.section for other in OBJECTIVES.values()):
        return f"under the objective {spec.name}"
    if key == "train.epochs" and all(project.settings.train.steps for project in projects):
        return "while train.steps is set"
    if key == "data.eval_fraction" and all(project.settings.data.eval for project in projects):
        return "while data.eval is set"
    return None


def _enters_score(key: str, project: Project) -> bool:
    """Return whether the objective's own loss, accuracy or reward is ranked by, and depends on `key`."""
    spec, metric = project.settings.spec, project.settings.eval.best_by
    if metric not in ("loss", "accuracy", "reward"):
        return False
    section, _, name = key.partition(".")
    if key == "model":  # each trial would be measured against another reference
        return spec.has_reference and metric != "reward"
    if section != spec.section or name in _TRAINING_ONLY:
        return False
    return metric == "loss" or name not in _PENALTIES


def held_out_digests(dataset: Dataset) -> tuple[str, str]:
    """Digest the held-out rows with their references, and then their tokens with the loss mask."""
    rows, tokens = sha256(), sha256()
    for examples in dataset.eval.values():
        for example in examples:
            reference = example.last_turn["reference"] if example.last_turn else example.reference
            rows.update(json.dumps([example.file, example.row, reference]).encode())
            for side in (example, example.rejected):
                if side:
                    # Only the tokens with a loss count, so that prompts may be worded in different ways.
                    scored = side.labels[side.labels >= 0]
                    tokens.update(len(scored).to_bytes(8) + scored.astype("<i8").tobytes())
    return rows.hexdigest(), tokens.hexdigest()


def check_held_out(first: Project, other: Project, digests: Sequence[tuple[str, str]]) -> None:
    """Refuse two trials that are not scored on the same thing. `digests` has `held_out_digests` of each."""
    (rows, tokens), (other_rows, other_tokens) = digests
    keys = differing_keys([first, other])
    where = other.where(keys[0]) if keys else ""
    if rows != other_rows:
        fix = "Vary only settings that keep those rows, or run one sweep for each value."
        if not other.settings.data.eval:
            fix = "Give all trials one file to evaluate on, with --set data.eval=FILE."
        message = "changes the held-out rows, so the trials' scores could not be compared"
        raise WorkbenchError(message, where=where, fix=fix)
    settings = first.settings
    if tokens != other_tokens and settings.eval.best_by == "loss" and settings.spec.loss_unit == "token":
        raise WorkbenchError(
            "changes the tokens that the loss is a mean over, so the trials' losses could not be compared",
            where=where,
            fix="Rank them by a task's score, as in --set eval.metrics=exact --set eval.best_by=exact.",
        )
