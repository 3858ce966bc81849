"""The masters and moments in a DeepSpeed optimizer's saved state."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.zero_partitions import cut_group


def _states(saved: Any) -> list[list[dict[str, Any]]]:
    """By group, the inner optimizer's state for each tensor that it updates."""
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict", saved)
    if isinstance(inner, list):  # an elastic checkpoint
        return [[state] for state in inner]
    groups = inner.get("param_groups", [])
    return [[inner["state"].get(_index(index), {}) for index in group["params"]] for group in groups]


def _index(index: Any) -> int:
    if type(index) is not int:
        raise ValueError("a parameter's index is not a number")
    return index


def _no_moments(path: Path, state: str) -> WorkbenchError:
    fix = "Only Adam keeps it, from its first step on. Try --state master."
    return WorkbenchError(f"the optimizer has no {state}", where=path, fix=fix)


def steps_taken(saved: Any) -> float | None:
    step = next((state.get("step") for group in _states(saved) for state in group), None)
    if isinstance(step, Tensor) and step.count == 1:
        return float(step.values(0, 1)[0])
    return step if isinstance(step, int | float) else None


def partitions(saved: Any, state: str, path: Path) -> list[Tensor]:
    """One ZeRO rank's flat tensors: one for each group, or under ZeRO-3 for each sub-group."""
    if state in ("weights", "master"):
        found = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
    else:
        found = [each.get(state) for group in _states(saved) for each in group]
        if not found or any(part is None for part in found):
            raise _no_moments(path, state)
    if not all(isinstance(part, Tensor) for part in found):
        raise ValueError("a partition is not a tensor")
    return list(found)


def _names(groups: list[list[Tensor | None]], weights: dict[str, Tensor]) -> list[list[str]] | None:
    """Without ZeRO the optimizer numbers its tensors. Shapes name them, if they leave no doubt."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, weight in weights.items():
        by_shape.setdefault(weight.shape, []).append(name)
    place = {name: position for position, name in enumerate(weights)}
    named = []
    for group in groups:
        # A shape that two groups share, or that a frozen weight has too, fails one of these checks.
        left = {tensor.shape: by_shape.pop(tensor.shape, [])[::-1] for tensor in _one_of_each_shape(group)}
        names = [left[tensor.shape].pop() if tensor and left[tensor.shape] else "" for tensor in group]
        if "" in names or any(left.values()) or names != sorted(names, key=place.__getitem__):
            return None
        named.append(names)
    return named


def _one_of_each_shape(group: list[Tensor | None]) -> list[Tensor]:
    return list({tensor.shape: tensor for tensor in group if tensor}.values())


def unpartitioned(
    saved: Any, state: str, weights: dict[str, Tensor], checkpoint: Checkpoint, path: Path
) -> Iterator[tuple[str, Tensor]]:
    """ZeRO-0. `weights` are the model's parameters, each under its first name."""
    if state == "master":
        groups = saved.get("fp32_groups") or [[flat] for flat in saved.get("fp32_groups_flat", [])]
    else:
        groups = [[each.get(state) for each in group] for group in _states(saved)]
        if not any(map(any, groups)):
            raise _no_moments(path, state)
    if "fp32_groups_flat" in saved:  # a fused optimizer flattens each group
        if [flat.count for (flat,) in groups] == [sum(weight.count for weight in weights.values())]:
            yield from cut_group(groups[0], {name: weight.shape for name, weight in weights.items()})
            return
        names = None
    else:
        given = [group.get("param_names") for group in saved.get("param_groups", [])]
        names = given if given and all(given) else _names(groups, weights)
    if names is None:
        checkpoint.note("ZeRO-0 does not save which parameter each state belongs to: they are numbered")
        names = [
            [f"group{number}.{index}" for index in range(len(group))] for number, group in enumerate(groups)
        ]
    for group_names, group in zip(names, groups, strict=True):
        yield from ((name, tensor) for name, tensor in zip(group_names, group, strict=True) if tensor)
