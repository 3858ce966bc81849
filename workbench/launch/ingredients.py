"""Whether the models and data suit the objective, and what it needs besides them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.config.objective_settings import RolloutSettings
from workbench.config.project import Project
from workbench.config.schema import Data
from workbench.data.cache import digest_file
from workbench.data.dataset import Dataset, Examples
from workbench.data.encoding import Progress
from workbench.data.prepare import prepare
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.adapters import adapter_config, base_of
from workbench.models.config import model_config, model_folder
from workbench.models.identity import weights_digest
from workbench.models.kinds import class_names, is_classifier, reward_class
from workbench.models.locate import locate_model
from workbench.models.packing import why_padded


def check_model(project: Project, model: str) -> None:
    settings, where = project.settings, project.where("model")
    if is_classifier(project, model):
        if settings.objective != "reward":
            raise WorkbenchError(
                f"{settings.model} scores text and cannot write it",
                where=where,
                fix="Name a language model here; a reward model belongs in ppo.reward_model.",
            )
        if (classes := len(class_names(project, model))) != 1:
            message = f"{settings.model} has {classes} classes, and a reward model has one score"
            raise WorkbenchError(message, where=where, fix="Start from a language model.")
    adapter = adapter_config(model)
    if adapter and settings.lora.rank not in (0, adapter.get("r")):
        raise WorkbenchError(
            f"the adapter {settings.model} is trained further, and its rank is {adapter.get('r')}",
            where=project.where("lora.rank"),
            fix="Use that rank, or 0 to train all weights; or start from a `wb export` of it.",
        )


def remarks(project: Project, model: str, dataset: Dataset) -> list[Finding]:
    settings, findings = project.settings, []
    if reason := why_padded(model_config(project, model), settings.train, dataset.block_size):
        findings.append(Finding("note", "", f"examples are padded, which is slower: {reason}"))
    if settings.spec.has_reference and settings.train.dropout != 0:
        message = (
            f"dropout is off under {settings.objective}, or the model would differ from its own reference"
        )
        findings.append(Finding.at("note", project.where("train.dropout"), message))
    if settings.lora.rank and adapter_config(model):
        message = "its adapter is trained further, with the alpha and targets that it has"
        findings.append(Finding.at("note", project.where("model"), message))
    if settings.rollouts:
        findings += _about_prompts(project, settings.rollouts, dataset)
    return findings


def _about_prompts(project: Project, rollouts: RolloutSettings, dataset: Dataset) -> Iterator[Finding]:
    """Either would pass for a model that answers badly."""
    used = Examples([*dataset.train.parts, *(part for held in dataset.eval.values() for part in held.parts)])
    room = dataset.block_size - np.concatenate([store.index["length"][rows] for store, rows in used.parts])
    if short := int((room < rollouts.max_new_tokens).sum()):
        message = (
            f"the block size of {dataset.block_size:,} leaves {short:,} of {len(used):,} prompts less room "
            f"than this, and as few as {room.min():,} tokens"
        )
        where = project.where(f"{project.settings.objective}.max_new_tokens")
        yield Finding.at("warning", where, message, "Raise data.block_size.")
    checked = used if any(reward.check == "number" for reward in rollouts.rewards) else []
    if rows := [f"{x.file}:{x.line}" for x in checked if not re.search(r"\d", x.reference or "")]:
        message = (
            f"the reference has no number, so no answer can pass, in {len(rows):,} of {len(used):,} rows"
        )
        yield Finding("warning", rows[0], message, "Write it in digits, or use another reward.")


def gather_extras(
    project: Project, model: str, dataset: Dataset, progress: Progress | None
) -> dict[str, Any]:
    """The job's `extras`."""
    settings = project.settings
    extras: dict[str, Any] = {"files": _file_digests(project)}
    if settings.spec.has_reference or settings.lora.rank:
        extras["frozen"] = {"model": _identity(project, model)}
    if not (rollouts := settings.rollouts):
        return extras
    extras["stop_token_ids"] = dataset.stop_token_ids
    if any(reward.check for reward in rollouts.rewards):
        _require_references(dataset)
    if rollouts.reward_model:
        key = f"{settings.objective}.reward_model"
        judge = extras["reward_model"] = locate_model(project, key)
        if not is_classifier(project, judge):
            message = f"{rollouts.reward_model} is not a reward model or a classifier"
            raise WorkbenchError(message, where=project.where(key), fix="Train one with objective: reward.")
        extras["reward_class"] = reward_class(project, judge)
        extras["frozen"][key] = _identity(project, judge)
    if settings.objective == "ppo" and settings.ppo.pretrain_data:
        extras["pretrain"] = prepare(_pretraining(project, dataset), model, progress).manifest
    return extras


def _file_digests(project: Project) -> dict[str, str]:
    """Of the templates and reward functions, which every start reads again."""
    settings = project.settings
    rewards = settings.rollouts.rewards if settings.rollouts else []
    names = [settings.data.chat_template, settings.deepspeed.template]
    names += [reward.function.rpartition(":")[0] for reward in rewards if reward.function]
    return {name: digest_file(project.path(name)) for name in names if name and project.path(name).is_file()}


def _identity(project: Project, model: str) -> dict[str, str | None]:
    """Of weights that no checkpoint holds, so that every start reads them again."""
    base = base_of(model)
    return {
        "weights": weights_digest(base),
        "adapter": weights_digest(model) if adapter_config(model) else None,
        "revision": None if Path(base).is_absolute() else model_folder(project, base).name,
    }


def _pretraining(project: Project, dataset: Dataset) -> Project:
    settings = project.settings
    data = Data(
        train=str(settings.ppo.pretrain_data),
        eval_fraction=0,
        block_size=dataset.block_size,
        encoding=settings.data.encoding,
    )
    train = settings.train.model_copy(update={"steps": dataset.steps})
    return replace(
        project,
        settings=settings.model_copy(update={"objective": "pretrain", "data": data, "train": train}),
        origins={("data", "train"): project.where("ppo.pretrain_data")},
    )


def _require_references(dataset: Dataset) -> None:
    for store in (*dataset.stores, *dataset.eval_stores):
        for example in (store[index] for index in range(len(store))):
            if example.reference is None:
                raise WorkbenchError(
                    "has no reference answer for the exact or number check",
                    where=f"{example.file}:{example.line}",
                    fix="Add one, or name its column in data.columns.reference.",
                )
