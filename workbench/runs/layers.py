"""Tensors' statistics pooled by layer, or by their kind across layers."""

import re

import numpy as np

from workbench.runs.tensor_history import Tensors

_LAYER = re.compile(r"(.*?)\.(\d+)\.(.*)")
_ROLES = ("actor", "critic")


def group_of(name: str, by_kind: bool) -> str:
    role = f"{name.partition('.')[0]} " if name.partition(".")[0] in _ROLES else ""
    name = re.sub(r"\.(default|modules_to_save|original_module)\b|\.(weight|bias)$", "", name)
    if not (match := _LAYER.fullmatch(name)):
        return role + name.rpartition(".")[2]
    return role + (re.sub(r"\.\d+(?=\.|$)", "", match[3]) if by_kind else f"layer {match[2]}")


def pooled(tensors: Tensors, name: str, by_kind: bool) -> tuple[list[str], np.ndarray]:
    """A row for each group and a column for each step: NaN where unknown, infinite where not finite."""
    groups: dict[str, list[int]] = {}
    for index, tensor in enumerate(tensors.names):
        groups.setdefault(group_of(tensor, by_kind), []).append(index)
    known = tensors.is_known(name)
    values, sizes = np.where(known, tensors[name], 0), known * tensors.sizes
    means = np.where(known, tensors["mean"], 0)
    broken = known & ~np.isfinite(values) | (tensors["nonfinite"] > 0)
    rows = []
    with np.errstate(all="ignore"):
        squares = sizes * np.where(known, means**2 + tensors["std"] ** 2, 0)
        for members in groups.values():
            own, count = values[:, members], sizes[:, members]
            if name == "largest":
                row = own.max(1)
            elif name == "grad_norm":
                row = np.sqrt((own**2).sum(1))
            elif name == "update_ratio":  # the norm of all their changes, over that of all their weights
                row = np.sqrt((own**2 * squares[:, members]).sum(1) / squares[:, members].sum(1))
            else:
                mean = (count * means[:, members]).sum(1, keepdims=True) / count.sum(1, keepdims=True)
                row = np.sqrt((count * (own**2 + (means[:, members] - mean) ** 2)).sum(1) / count.sum(1))
            rows.append(np.where(broken[:, members].any(1), np.inf, np.where(count.any(1), row, np.nan)))
    return list(groups), np.array(rows)
