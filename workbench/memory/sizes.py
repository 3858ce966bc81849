"""The sizes of the models that a project names. Only their config.json is read or fetched."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.config.project import Project
from workbench.data.block_size import choose_block_size
from workbench.errors import WorkbenchError
from workbench.memory.workload import Network, Workload
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config
from workbench.models.locate import locate_model
from workbench.models.packing import why_padded
from workbench.models.shape import Shape, shape_from

Counter = Callable[[dict[str, Any], Shape], Shape]
"""Makes an approximate shape exact."""


def _network(
    project: Project, key: str, model: str, block_size: int | None, count: Counter | None
) -> Network:
    settings, config = project.settings, model_config(project, model)
    try:
        shape = shape_from(config)
    except ValueError as error:
        fix = "Memory can be estimated for transformers only."
        raise WorkbenchError(str(error), where=project.where(key), fix=fix) from None
    block_size = block_size or choose_block_size(settings.data.block_size, None, shape.positions)[0]
    targets = (adapter_config(model) or {}).get("target_modules") or settings.lora.targets
    return Network(
        name="model",
        shape=count(config, shape) if count and not shape.exact else shape,
        head="score" if settings.objective == "reward" else "lm",
        is_packed=not why_padded(config, settings.train, block_size),
        is_trained=True,
        rank=settings.lora.rank,
        targets=tuple(name.rpartition(".")[2] for name in targets) if isinstance(targets, list) else (),
        in_4_bits=settings.lora.base_4bit,
    )


def workload_of(
    project: Project, model: str | None = None, block_size: int | None = None, count: Counter | None = None
) -> Workload:
    settings, rollouts = project.settings, project.settings.rollouts
    actor = _network(project, "model", model or locate_model(project), block_size, count)
    frozen: dict[str, Any] = {"is_trained": False, "rank": 0, "in_4_bits": False}
    networks, scorer = [actor], actor
    if rollouts and rollouts.reward_model:
        key = f"{settings.objective}.reward_model"
        judge = _network(project, key, locate_model(project, key), block_size, count)
        networks.append(replace(judge, name="reward model", head="score", **frozen))
        scorer = judge if judge.shape.vocabulary == actor.shape.vocabulary else actor
    if settings.objective == "ppo":
        networks.append(replace(scorer, name="critic", head="score"))
    if settings.spec.has_reference and not actor.rank and (not rollouts or rollouts.kl_coef):
        networks.append(replace(actor, name="reference", **frozen))
    block_size = block_size or choose_block_size(settings.data.block_size, None, actor.shape.positions)[0]
    return Workload(tuple(networks), block_size)
