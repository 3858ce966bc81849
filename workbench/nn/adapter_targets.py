"""Turns the `lora` settings into peft's configuration for one model: which layers the adapter is put on."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from workbench.config.schema import Lora
from workbench.errors import WorkbenchError, nearest
from workbench.models.experts import EXPERT_TARGETS, PEFT_ADAPTS_EXPERTS, wants_experts
from workbench.models.quantization import USE_ORIGINAL, can_unpack, stored_format
from workbench.nn.loading import towers
from workbench.nn.quantized import is_packed_linear
from workbench.nn.shards import shape_of
from workbench.nn.tokens import vocabulary_layers

_HEAD_NAMES = ("lm_head", "embed_out")
# Mamba's fused kernel reads out_proj's matrix without calling the layer, so peft refuses to adapt it.
_FUSES_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# These subclasses of Linear do not return W x, which is what an adapter adds to.
_NOT_LINEAR = ("Router", "GroupedLinear")


def is_named(name: str, targets: Iterable[str]) -> bool:
    """Whether a module's full name ends with one of `targets`, as peft matches them."""
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _text_modules(model: Any) -> dict[str, Any]:
    unreached = towers(model)
    return {name: module for name, module in model.named_modules() if name not in unreached}


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return, by name, the linear layers of the whole model, without the head."""
    head = model.get_output_embeddings() or getattr(model, "score", None)
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer is not head and (isinstance(layer, torch.nn.Linear | Conv1D) or is_packed_linear(layer))
    }


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Return, by name, the linear layers that take an adapter by default. The head is not among them."""
    unreached = towers(model)
    refused = ["out_proj"] if model.config.model_type in _FUSES_OUT_PROJ else []
    return {
        name: layer
        for name, layer in _linear_layers(model).items()
        if name not in unreached
        and not is_named(name, refused)
        and not type(layer).__name__.endswith(_NOT_LINEAR)
    }


def _fused_experts(model: Any) -> list[str]:
    """Name the parameters that each hold one matrix for every expert of a layer."""
    return [
        f"{name}.{leaf}"
        for name, module in _text_modules(model).items()
        if "Experts" in type(module).__name__
        for leaf, parameter in module.named_parameters(recurse=False)
        if len(shape_of(parameter)) == 3
    ]


def _experts_named(experts: list[str], target: str) -> list[str]:
    """Pick the fused parameters that hold the layer `target`. `up_proj` means all of `gate_up_proj`."""
    path, dot, leaf = target.rpartition(".")
    names = [target, *(f"{path}{dot}{fused}" for fused in EXPERT_TARGETS.get(leaf, ()))]
    return [name for name in experts if is_named(name, names)]


def _no_match(target: str, names: Collection[str], what: str, key: str) -> WorkbenchError:
    leaves = sorted({leaf for name in names if (leaf := name.rpartition(".")[2]) and not leaf.isdigit()})
    match = nearest(target, leaves)
    fix = f"Did you mean {match}?" if match else f"This model has {', '.join(leaves)}."
    return WorkbenchError(f"{target!r} matches no {what}", where=key, fix=fix)


def _for_head_of(model: Any, names: list[str]) -> list[str]:
    """Leave out the next-token head for a reward model or a critic, which share the policy's settings."""
    if model.get_output_embeddings() is not None:
        return names
    return [name for name in names if name not in _HEAD_NAMES]


def _modules_to_save(model: Any, settings: Lora) -> list[str]:
    """Name the modules to train in full. A name that also fits a tower is spelt out, to spare the tower."""
    modules = _text_modules(model)
    chosen = []
    for target in _for_head_of(model, settings.modules_to_save):
        names = [name for name in modules if is_named(name, [target])]
        weights = [weight for name in names for weight in modules[name].parameters()]
        is_packed = any(is_packed_linear(part) for name in names for part in modules[name].modules())
        if is_packed or not all(it.is_floating_point() and it.element_size() > 1 for it in weights):
            message = f"{target!r} is quantised, so it cannot be trained in full"
            fix = "Name it in lora.targets instead."
            raise WorkbenchError(message, where="lora.modules_to_save", fix=fix)
        if not weights:
            with_weights = [name for name, module in modules.items() if list(module.parameters())]
            raise _no_match(target, with_weights, "module with weights", "lora.modules_to_save")
        chosen += names if any(is_named(name, [target]) for name in towers(model)) else [target]
    return chosen


def _layers_and_experts(
    model: Any, targets: list[str], with_experts: bool | None
) -> tuple[list[str], list[str]]:
    """Return the full names of the modules and of the fused parameters to adapt.

    If `with_experts` is None, the experts are adapted only if some target matches nothing but experts.
    """
    layers, experts = list(adaptable_layers(model)), _fused_experts(model)
    named_experts = [name for target in targets for name in _experts_named(experts, target)]
    if targets:
        head = model.get_output_embeddings()
        modules = _text_modules(model).items()
        known = layers + [name for name, it in modules if it is head or isinstance(it, torch.nn.Embedding)]
        for target in targets:  # peft itself complains only if none of them matches
            if any(is_named(name, [target]) for name in known):
                continue
            if not _experts_named(experts, target):
                raise _no_match(target, known + experts, "layer to adapt", "lora.targets")
            with_experts = with_experts is not False
        layers = [name for name in known if is_named(name, targets)]
    if with_experts is False:
        return [name for name in layers if ".experts." not in name], []
    return layers, sorted(set(named_experts or experts)) if with_experts else []


def _is_left_to_peft(model: Any, targets: list[str], layers: list[str], with_experts: bool | None) -> bool:
    """Whether peft can be given the targets as they are written, and find their layers itself."""
    if model.config.model_type in PEFT_ADAPTS_EXPERTS and with_experts is not None:
        return False
    if not targets and any(map(is_packed_linear, model.modules())):  # which `all-linear` would pass over
        return False
    modules = [name for name, _ in model.named_modules()]
    found = [name for name in modules if is_named(name, targets)] if targets else _linear_layers(model)
    return set(found) == set(layers)


def _layers_with_trained_rows(model: Any, layers: list[str], in_full: list[str]) -> list[str]:
    """Name the layers in which peft is to train single tokens' rows. It follows a tie to the head itself."""
    vocabulary = vocabulary_layers(model)
    if adapted := [name for name in vocabulary if name in layers]:
        raise WorkbenchError(
            f"peft cannot train the rows of data.add_tokens in {adapted[0]}, which has an adapter",
            where="lora.targets",
            fix="Take it out, or move it to lora.modules_to_save.",
        )
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and head.weight is embeddings.weight:
        tied = [name for name, layer in vocabulary.items() if layer in (head, embeddings)]
        if sum(is_named(name, in_full) for name in tied) == 1:
            message = (
                "of the tied head and embeddings it has only one, and data.add_tokens needs both trained"
            )
            raise WorkbenchError(message, where="lora.modules_to_save", fix="Name both, or neither.")
        vocabulary = {name: layer for name, layer in vocabulary.items() if layer is not head}
    return [name for name in vocabulary if not is_named(name, in_full)]


def new_config(model: Any, settings: Lora, token_ids: Sequence[int] = ()) -> Any:
    """Return the `LoraConfig` of a new adapter, which also trains the rows of `token_ids`.

    Refuse a name that matches nothing.
    """
    import peft

    method = stored_format(model.config.to_dict())
    if not can_unpack(method) and not adaptable_layers(model):
        message = f"its weights are stored in {method}, in layers that wb cannot put an adapter on"
        raise WorkbenchError(message, where="model", fix=USE_ORIGINAL)
    targets, with_experts = _for_head_of(model, settings.targets), wants_experts(settings)
    layers, experts = _layers_and_experts(model, targets, with_experts)
    if not layers and not experts:
        fix = "Add layers such as q_proj, or set lora.experts to true."
        raise WorkbenchError("they name only experts, which are left out", where="lora.targets", fix=fix)
    is_left_to_peft = not experts and _is_left_to_peft(model, targets, layers, with_experts)
    in_full = _modules_to_save(model, settings)
    with_rows = _layers_with_trained_rows(model, layers, in_full) if token_ids else []
    alpha = settings.alpha or 2 * settings.rank
    # `gate_up_proj` holds two layers, so it gets twice the rank, as in peft's own conversion. Its alpha grows
    # so that the scale stays the same: alpha / rank, or alpha / sqrt(rank) under rsLoRA.
    has_gate_up = any(is_named(name, ["gate_up_proj"]) for name in experts)
    gate_up_patterns = [r"experts\.gate_up_proj"] if has_gate_up else []
    return peft.LoraConfig(
        r=settings.rank,
        lora_alpha=alpha,
        lora_dropout=settings.dropout,
        use_dora=settings.dora,
        use_rslora=settings.rslora,
        target_modules=(targets or "all-linear") if is_left_to_peft else layers,
        target_parameters=experts or None,
        rank_pattern=dict.fromkeys(gate_up_patterns, 2 * settings.rank),
        alpha_pattern=dict.fromkeys(gate_up_patterns, alpha * (2**0.5 if settings.rslora else 2)),
        modules_to_save=in_full or None,
        trainable_token_indices={name: list(token_ids) for name in with_rows} or None,
    )


def adapts_towers(model: Any, config: Any) -> bool:
    """Whether a stored `LoraConfig` puts adapters on layers that text never reaches."""
    return any(is_named(name, config.target_modules) for name in towers(model) & set(_linear_layers(model)))
