"""Finds the fp32 master weights and Adam's moments in the state dict of a DeepSpeed optimizer.

DeepSpeed wraps a torch optimizer, whose own state dict numbers the tensors that it updates:

    {"param_groups": [{"params": [0, 1]}, ...], "state": {0: {"step", "exp_avg", "exp_avg_sq"}, ...}}

Under ZeRO those tensors are a rank's flat partitions. At stage 0 they are the parameters or their masters.
`saved` is always the outer state dict, and the wrapper decides its keys:

    wrapper        the masters                        the torch optimizer's state dict
    ZeRO-1, 2      single_partition_of_fp32_groups    base_optimizer_state
    ZeRO-3         fp32_flat_groups                   optimizer_state_dict
    16-bit         fp32_groups                        optimizer_state_dict
    16-bit, fused  fp32_groups_flat                   optimizer_state_dict
    none           the weights themselves             `saved` itself
"""

from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.tensors import eight_bit
from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.sources import MalformedError
from workbench.tensors.zero_partitions import unflatten_group


def _states_by_group(saved: Any) -> list[list[dict[str, Any]]]:
    """Return, for each parameter group, the torch optimizer's state of each tensor that it updates."""
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict", saved)
    if isinstance(inner, list):  # an elastic checkpoint keeps only the state of each group's one partition
        return [[state] for state in inner]
    groups = []
    for group in inner.get("param_groups", []):
        if not all(type(index) is int for index in group["params"]):
            raise MalformedError("a parameter's index is not a number")
        groups.append([inner["state"].get(index, {}) for index in group["params"]])
    return groups


def _moment(own: dict[str, Any], state: str) -> Any:
    """Return a moment from the state of one tensor, or None if it is not there."""
    if eight_bit.STATE_KEY in own:
        return eight_bit.unpacked(own[eight_bit.STATE_KEY], state)
    return own.get(state)


def _has_only_momentum(own: dict[str, Any]) -> bool:
    """Whether this is a state of `train.optimizer: muon`, which keeps no second moment of a matrix."""
    return own.keys() == {"step", "exp_avg"}


def note_missing_moments(saved: Any, state: str, checkpoint: Checkpoint) -> None:
    """Say so if `state` is one that Muon's matrices do not have."""
    states = [own for group in _states_by_group(saved) for own in group]
    if state == "exp_avg_sq" and any(map(_has_only_momentum, states)):
        checkpoint.note("Muon keeps no exp_avg_sq, so its matrices are not shown", code="muon-moments")


def _no_moments(path: Path, state: str) -> WorkbenchError:
    fix = "Only Adam keeps it, from its first step on. Try --state master."
    return WorkbenchError(f"the optimizer has no {state}", where=path, fix=fix)


def steps_taken(saved: Any) -> float | None:
    """Return the `step` in the state of the optimizer's first tensor, or None if it does not count steps."""
    states = [state for group in _states_by_group(saved) for state in group]
    step = states[0].get("step") if states else None
    if isinstance(step, Tensor) and step.count == 1:
        return float(step.values(0, 1)[0])
    return step if isinstance(step, int | float) else None


def partitions(saved: Any, state: str, path: Path) -> list[Any]:
    """Return one ZeRO rank's flat tensors of `state`: one for each group, or under ZeRO-3 each sub-group.

    For `weights` these are the masters. A group of Muon's has None for `exp_avg_sq`. `path` is the rank's
    file, which errors name.
    """
    if state in ("weights", "master"):
        flat = required = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
    else:
        states = [own for group in _states_by_group(saved) for own in group]
        flat = [_moment(own, state) for own in states]
        required = [
            part
            for part, own in zip(flat, states, strict=True)
            if part is not None or "fp32_flat_groups" in saved or not _has_only_momentum(own)
        ]
        if not required or any(part is None for part in required):
            raise _no_moments(path, state)
    if not all(isinstance(part, Tensor) for part in required):
        raise MalformedError("a partition is not a tensor")
    return list(flat)


def _names_from_shapes(groups: list[list[Any]], weights: dict[str, Tensor]) -> list[list[str]] | None:
    """Name the optimizer's numbered tensors after the weights of the same shape, or return None if in doubt.

    A group lists its parameters in the model's order. So if a group has as many tensors of some shape as the
    model has weights of that shape, they correspond in order. A shape that two groups share, or that a frozen
    weight has too, leaves the names in doubt.
    """
    unclaimed: dict[tuple[int, ...], list[str]] = {}
    for name, weight in weights.items():
        unclaimed.setdefault(weight.shape, []).append(name)
    position = {name: index for index, name in enumerate(weights)}

    names_by_group = []
    for group in groups:
        if not all(group):  # a parameter that has had no gradient has no state, and so no shape
            return None
        shapes = {tensor.shape for tensor in group}
        candidates = {shape: iter(unclaimed.pop(shape, [])) for shape in shapes}
        names = [next(candidates[tensor.shape], "") for tensor in group]
        has_too_few = "" in names
        has_too_many = any(list(rest) for rest in candidates.values())
        if has_too_few or has_too_many or names != sorted(names, key=position.__getitem__):
            return None
        names_by_group.append(names)
    return names_by_group


def unsharded_state(
    saved: Any, state: str, weights: dict[str, Tensor], checkpoint: Checkpoint, path: Path
) -> dict[str, Tensor]:
    """Return the masters or moments of an optimizer without ZeRO, under their parameters' names if possible.

    `weights` are the model's parameters, each under its first name. If the names cannot be worked out, the
    tensors are numbered, and `checkpoint` gets a note. `path` is the file, which errors name.
    """
    if state == "master":
        groups = saved.get("fp32_groups") or [[flat] for flat in saved.get("fp32_groups_flat", [])]
    else:
        groups = [[_moment(own, state) for own in group] for group in _states_by_group(saved)]
        if not any(any(group) for group in groups):
            raise _no_moments(path, state)
        note_missing_moments(saved, state, checkpoint)

    if "fp32_groups_flat" in saved:
        # A fused optimizer flattens each group. Only one group that holds every weight can be cut up again.
        group_sizes = [flat.count for (flat,) in groups]
        if group_sizes == [sum(weight.count for weight in weights.values())]:
            shapes = {name: weight.shape for name, weight in weights.items()}
            return dict(unflatten_group(groups[0], shapes))
        names = None
    else:
        names = [group.get("param_names") for group in saved.get("param_groups", [])]
        if not names or not all(names):  # torch saves names only if the optimizer was given them
            shaped = groups
            if state == "exp_avg_sq":  # Muon's matrices have only a first moment to show their shapes
                by_group = _states_by_group(saved)
                shaped = [[_moment(own, state) or own.get("exp_avg") for own in group] for group in by_group]
            names = _names_from_shapes(shaped, weights)

    if names is None:
        message = "ZeRO-0 does not save which parameter each state belongs to: they are numbered"
        checkpoint.note(message, code="numbered-states")
        names = []
        for number, group in enumerate(groups):
            names.append([f"group{number}.{index}" for index in range(len(group))])
    tensors = {}
    for group_names, group in zip(names, groups, strict=True):
        for name, tensor in zip(group_names, group, strict=True):
            if tensor:
                tensors[name] = tensor
    return tensors
