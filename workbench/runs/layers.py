"""Pool the statistics of tensors by layer, or by kind of tensor across the layers.

A group's statistic is the one that its tensors would have if they were concatenated.
"""

import re

import numpy as np

from workbench.objectives import OBJECTIVES
from workbench.runs.tensor_history import TensorSeries

_IN_A_LAYER = re.compile(r".*?\.(?P<layer>\d+)\.(?P<kind>.*)")
# What PEFT inserts into a parameter's name, and the ending that tells a module's weight from its bias.
_IGNORED_PARTS = re.compile(r"\.(default|modules_to_save|original_module)\b|\.(weight|bias)$")
# When a run trains several models, a tensor's name starts with its model's. The policy's is "actor".
_TRAINED_ROLES = {role.name for spec in OBJECTIVES.values() for role in spec.roles if role.is_trained}
_MODEL_NAMES = {"actor", *_TRAINED_ROLES}


def group_of(name: str, by_kind: bool) -> str:
    """Name a tensor's group: `layer 3`, or with `by_kind` `mlp.up_proj`.

    A tensor outside the layers is grouped by its own module, such as `lm_head`.
    """
    model = name.partition(".")[0]
    module = _IGNORED_PARTS.sub("", name)
    match = _IN_A_LAYER.fullmatch(module)
    if not match:
        group = module.rpartition(".")[2]
    elif by_kind:
        group = re.sub(r"\.\d+(?=\.|$)", "", match["kind"])  # drops further numbers, such as an expert's
    else:
        group = f"layer {match['layer']}"
    return f"{model} {group}" if model in _MODEL_NAMES else group


def pooled(tensors: TensorSeries, statistic: str, by_kind: bool) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, and their `largest`, `grad_norm`, `update_ratio` or `std` at each step.

    The array has a row for each group and a column for each step. It holds NaN where nothing was recorded,
    and infinity where a tensor of the group is not finite.
    """
    groups: dict[str, list[int]] = {}
    for index, name in enumerate(tensors.names):
        groups.setdefault(group_of(name, by_kind), []).append(index)

    # Each of these has a row for each step and a column for each tensor. An unknown value counts for nothing.
    known = tensors.is_known(statistic)
    all_values = np.where(known, tensors[statistic], 0)
    all_sizes = known * tensors.sizes
    all_means = np.where(known, tensors["mean"], 0)
    not_finite = (known & ~np.isfinite(all_values)) | (tensors["nonfinite"] > 0)

    rows = []
    with np.errstate(all="ignore"):
        # |w|² = n (mean² + std²)
        all_squared_norms = all_sizes * np.where(known, all_means**2 + tensors["std"] ** 2, 0)
        for members in groups.values():
            values = all_values[:, members]
            sizes = all_sizes[:, members]
            if statistic == "largest":
                row = values.max(1)
            elif statistic == "grad_norm":
                row = np.sqrt((values**2).sum(1))
            elif statistic == "update_ratio":
                # A tensor's |Δw| is its ratio times its |w|, and the group's ratio is √(Σ|Δw|² / Σ|w|²).
                squared_norms = all_squared_norms[:, members]
                row = np.sqrt((values**2 * squared_norms).sum(1) / squared_norms.sum(1))
            else:
                # The law of total variance: the variance within the tensors plus that between their means.
                means = all_means[:, members]
                group_mean = (sizes * means).sum(1, keepdims=True) / sizes.sum(1, keepdims=True)
                row = np.sqrt((sizes * (values**2 + (means - group_mean) ** 2)).sum(1) / sizes.sum(1))
            row = np.where(sizes.any(1), row, np.nan)
            rows.append(np.where(not_finite[:, members].any(1), np.inf, row))
    return list(groups), np.array(rows)
