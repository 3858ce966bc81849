"""Find the models that a project would load, and their sizes. Only config files are read or fetched."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.block_size import choose_block_size
from workbench.dtypes import canonical
from workbench.errors import WorkbenchError
from workbench.memory.counts import Counts, by_formula
from workbench.memory.workload import FP32_BYTES, NF4_BYTES, Network, Workload
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config
from workbench.models.experts import lora_in_effect, wants_experts
from workbench.models.kinds import class_names, is_classifier
from workbench.models.locate import locate_model
from workbench.models.packing import why_padded
from workbench.models.quantization import BITSANDBYTES, UNPACKED_ON_LOAD, stored_format
from workbench.models.shape import Shape, shape_of
from workbench.objectives import REFERENCE, Role

ParameterCounter = Callable[[Network, Settings], Network]
"""Makes a network's approximate counts exact. The caller supplies it, as it needs torch."""

_LORA_KEYS_IN_FORMULA = {"rank", "alpha", "targets", "base_4bit", "dropout", "rslora"}
"""With any other key of the `lora` section away from its default, the adapter is counted by building it."""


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
    model = model or locate_model(project)
    policy = _read_network(project, "model", model, None, block_size)
    networks = [policy]
    # For each role, the model that it is loaded from, after the setting that names it.
    keys: dict[Role | None, tuple[str, str]] = {}
    vocabularies: dict[Role | None, int] = {}
    for role in settings.roles:
        if role is REFERENCE and policy.lora_rank:
            continue  # it is the policy with the adapter switched off, and costs nothing
        if role.setting and settings.of_objective(role.setting):
            key = settings.spec.key(role.setting)
            keys[role] = key, locate_model(project, key)
        elif vocabularies.get(role.starts_from) == policy.shape.vocabulary:
            keys[role] = keys[role.starts_from]
        else:
            keys[role] = "model", model
        networks.append(_read_network(project, *keys[role], role, block_size))
        vocabularies[role] = networks[-1].shape.vocabulary
    if count:
        networks = [network if network.counts.exact else count(network, settings) for network in networks]
    return Workload(tuple(networks), block_size or _default_block_size(project, policy.shape))


def _default_block_size(project: Project, shape: Shape) -> int:
    return choose_block_size(project.settings.data.block_size, None, shape.positions)[0]


def _read_network(
    project: Project, key: str, model: str, role: Role | None, block_size: int | None
) -> Network:
    """Describe the model that the setting `key` names, in a role or else as the policy."""
    settings = project.settings
    config = model_config(project, model)
    try:
        shape = shape_of(project, model)
    except ValueError as error:
        fix = "Memory can be estimated for transformers only."
        raise WorkbenchError(str(error), where=project.where(key), fix=fix) from None
    head = role.head if role else settings.spec.head
    is_trained = role is None or role.is_trained
    keeps_classes = head == "score" and not is_trained and is_classifier(project, model)
    classes = len(class_names(project, model)) if keeps_classes else int(head == "score")
    # A frozen model has no adapter, and is not quantized.
    rank = settings.lora.rank if is_trained else 0
    is_merged = not rank and bool(adapter_config(model))  # which unpacks its base
    counts = _by_formula(settings, model, shape, classes, is_trained)
    if _stored_bytes(config):  # the files may leave any of the layers unquantised
        counts = replace(counts, exact=False)
    return Network(
        name=role.name if role else "model",
        source=model,
        shape=shape,
        counts=counts,
        head=head,
        is_packed=not why_padded(config, settings.train, block_size or _default_block_size(project, shape)),
        is_trained=is_trained,
        lora_rank=rank,
        base_4bit=is_trained and settings.lora.base_4bit,
        stored_dtype=canonical(str(config.get("dtype") or config.get("torch_dtype") or "")) or None,
        stored_format=stored_format(config),
        stored_bytes=None if is_merged else _stored_bytes(config),
        is_classifier=keeps_classes,
        is_eager=shape.caps_scores or shape.has_sinks or settings.train.attention == "eager",
    )


def _stored_bytes(config: dict[str, Any]) -> float | None:
    """Return the size of one quantised weight with its part of a scale, unless loading unpacks it."""
    method = stored_format(config)
    if method is None or method in UNPACKED_ON_LOAD:
        return None
    stated = config.get("quantization_config") or config["text_config"]["quantization_config"]
    if method != BITSANDBYTES:  # GPTQ, AWQ and others, whose scales are left out
        return stated["bits"] / 8 if stated.get("bits") in range(1, 17) else None
    if stated.get("load_in_8bit"):
        return 1
    # Double quantisation holds each scale in one byte, and 256 of those share a scale in fp32.
    return 0.5 + (1 + FP32_BYTES / 256) / 64 if stated.get("bnb_4bit_use_double_quant") else NF4_BYTES


def _by_formula(settings: Settings, model: str, shape: Shape, classes: int, is_trained: bool) -> Counts:
    """Count without torch. The result is marked as inexact if an option that no formula knows is in use."""
    lora = lora_in_effect(settings)
    # A model that is already an adapter keeps its own targets.
    adapter: dict[str, Any] = adapter_config(model) or {}
    targets = adapter.get("target_modules") or lora.targets
    if not isinstance(targets, list):
        targets = []  # peft also takes a regular expression, which is planned for as all layers
    if adapter:
        targets = [str(name).rpartition(".")[2] for name in targets]
    experts = bool(adapter.get("target_parameters")) or None if adapter else wants_experts(lora)
    in_full = (
        [str(name) for name in adapter.get("modules_to_save") or ()] if adapter else lora.modules_to_save
    )
    counts = by_formula(shape, classes, is_trained, lora.rank, targets, experts, in_full)
    has_options = lora.rank and not lora.model_dump(exclude_defaults=True).keys() <= _LORA_KEYS_IN_FORMULA
    return replace(counts, exact=False) if adapter or has_options or settings.data.add_tokens else counts
