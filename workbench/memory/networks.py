"""Find the models that a project would load, and their sizes. Only config files are read or fetched."""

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
from workbench.objectives import REFERENCE, Role

ParameterCounter = Callable[[dict[str, Any], Shape], Shape]
"""Makes an approximate shape exact, given the model's config. The caller supplies it, as it needs torch."""


def workload_of(
    project: Project,
    model: str | None = None,
    block_size: int | None = None,
    count: ParameterCounter | None = None,
) -> Workload:
    """Describe the policy and each other model that the project's objective uses.

    `model` is the policy's folder or Hugging Face name, if the caller has located it already. `block_size` is
    the longest sequence, and defaults to the longest that the settings and the model allow. Without `count`,
    a family that wb has no formula for is sized as a Llama.
    """
    settings = project.settings
    policy = _read_network(project, "model", model or locate_model(project), block_size, count)
    networks = [policy]
    # Each role's model as it is loaded, before it is frozen, for the roles that start from it.
    loaded: dict[Role, Network] = {}
    for role in settings.roles:
        if role is REFERENCE and policy.lora_rank:
            continue  # it is the policy with the adapter switched off, and costs nothing
        if role.setting and settings.of_objective(role.setting):
            key = settings.spec.key(role.setting)
            loaded[role] = _read_network(project, key, locate_model(project, key), block_size, count)
        elif role.starts_from in loaded and _share_vocabulary(loaded[role.starts_from], policy):
            loaded[role] = loaded[role.starts_from]
        else:
            loaded[role] = policy
        networks.append(_in_role(loaded[role], role))
    return Workload(tuple(networks), block_size or _default_block_size(project, policy.shape))


def _share_vocabulary(first: Network, second: Network) -> bool:
    return first.shape.vocabulary == second.shape.vocabulary


def _in_role(network: Network, role: Role) -> Network:
    """Give a model the role's name and head. A frozen model has no adapter, and is not quantized."""
    network = replace(network, name=role.name, head=role.head)
    if role.is_trained:
        return network
    return replace(network, is_trained=False, lora_rank=0, base_4bit=False)


def _default_block_size(project: Project, shape: Shape) -> int:
    return choose_block_size(project.settings.data.block_size, None, shape.positions)[0]


def _read_network(
    project: Project, key: str, model: str, block_size: int | None, count: ParameterCounter | None
) -> Network:
    """Describe the model that the setting `key` names, as if it were trained as the policy."""
    settings = project.settings
    config = model_config(project, model)
    try:
        shape = shape_from(config)
    except ValueError as error:
        fix = "Memory can be estimated for transformers only."
        raise WorkbenchError(str(error), where=project.where(key), fix=fix) from None
    if count and not shape.exact:
        shape = count(config, shape)
    return Network(
        name="model",
        shape=shape,
        head=settings.spec.head,
        is_packed=not why_padded(config, settings.train, block_size or _default_block_size(project, shape)),
        is_trained=True,
        lora_rank=settings.lora.rank,
        lora_targets=_lora_targets(project, model),
        base_4bit=settings.lora.base_4bit,
    )


def _lora_targets(project: Project, model: str) -> tuple[str, ...]:
    """Name the layers that LoRA adapts. A model that is already an adapter keeps its own targets."""
    adapter = adapter_config(model) or {}
    targets = adapter.get("target_modules") or project.settings.lora.targets
    if not isinstance(targets, list):
        return ()  # peft also takes a regular expression, which is planned for as all layers
    return tuple(name.rpartition(".")[2] for name in targets)
