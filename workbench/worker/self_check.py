"""Runs the self-check on each of a run's models before its first step, and records the outcome."""

import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from workbench.models.config import model_config
from workbench.models.packing import why_first_release_padded
from workbench.nn.readings import Host
from workbench.nn.self_check import check_model, fastest_path
from workbench.objectives import REFERENCE
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.runs.self_check import (
    POLICY,
    ModelCheck,
    RunCheck,
    check_to_keep,
    first_release_path,
    path_settings,
)
from workbench.worker.model import Model
from workbench.worker.objectives.base import Objective


def _kept_check(model: Model, role: str, kept: RunCheck) -> ModelCheck:
    """Return what was decided for this model when the run began."""
    if role in kept.models:
        return kept.models[role]
    config = model_config(model.context.project, model.name)
    packed = not why_first_release_padded(config, model.context.settings.train, model.longest)
    return ModelCheck(first_release_path(packed))


def _check(model: Model, role: str, start: ModelCheck, is_kept: bool) -> ModelCheck:
    """Check one model from the path of `start` down, and put it on the path that passes."""
    context = model.context

    def share(text: str) -> str:
        context.progress()
        texts: list[Any] = [text] * dist.get_world_size()
        if len(texts) > 1:
            dist.all_gather_object(texts, text)
        return next(filter(None, texts), "")

    # Each new mode and shape would be compiled, which takes longer than the whole check.
    with torch.compiler.set_stance("force_eager") if context.settings.train.compile else nullcontext():
        result = check_model(
            model.network,
            context.settings.model if role == POLICY else f"the {role}",
            replace(start.path, packed=start.path.packed and model.path.packed),
            model.longest,
            samples=role == POLICY and context.settings.spec.samples,
            is_kept=is_kept,
            host=Host(model.engine.device, model.engine.run, model.engine.aside, share),
        )
    model.path = result.path
    return replace(result, warnings=start.warnings + result.warnings)


def takes_quick_kernels(attempt: Attempt, job: Job) -> bool:
    """A new run does. One that is continued keeps the kernels that it began with."""
    kept = check_to_keep(attempt, job.settings) if job.start_step else None
    return kept is None or kept.quick_kernels


def check_run(objective: Objective, attempt: Attempt) -> None:
    """Choose the path of every model, or keep that of a run that is continued. Call it on every rank.

    It comes before a checkpoint is loaded, so on one machine every attempt reaches the same verdict.
    """
    started = time.perf_counter()
    job = objective.context.job
    kept = check_to_keep(attempt, job.settings) if job.start_step else None
    fastest = fastest_path(objective.context.settings)
    checks: dict[str, ModelCheck] = {}
    for role, model in objective.models.items():
        if role != POLICY and model is objective.policy:  # under LoRA, the policy is its own reference
            continue
        start = _kept_check(model, role, kept) if kept else ModelCheck(fastest)
        if role != REFERENCE.name:
            checks[role] = _check(model, role, start, kept is not None)
            continue
        # The reference is given the policy's micro-batches, and has to round as the policy does.
        checks[role] = _check(model, role, replace(start, path=checks[POLICY].path), kept is not None)
        if model.path != objective.policy.path:
            checks[POLICY] = _check(objective.policy, POLICY, replace(checks[POLICY], path=model.path), False)
    outcome = RunCheck(path_settings(job.settings), checks, takes_quick_kernels(attempt, job))
    dist.barrier()  # every rank has read the earlier outcome
    if dist.get_rank() == 0:
        outcome.write(attempt.run)
    for warning in outcome.warnings:
        print(f"warning: {warning}")
    print(f"self-check: passed in {time.perf_counter() - started:.1f} s")
