"""Turn the values of `--vary` into a grid: one validated project for each combination."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from workbench.config.project import Override, Project, load
from workbench.errors import WorkbenchError
from workbench.findings import Place

FLAG = "--vary"
MAX_TRIALS = 256


@dataclass(frozen=True)
class Combination:
    """One point of the grid."""

    values: dict[str, Any]
    """The value of each varied setting, by its dotted key, as the schema reads it."""
    project: Project


def describe_values(values: dict[str, Any]) -> str:
    """Write a combination as it could follow `--set`, as in `train.lr=0.001 lora.rank=8`."""
    return " ".join(f"{key}={value_text(value)}" for key, value in values.items())


def value_text(value: Any) -> str:
    """Write a setting's value as text that YAML reads back."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def split_values(text: str) -> list[str]:
    """Split `V1,V2` at the commas that are outside brackets, braces and quoted values."""
    values = [""]
    depth, quote, is_escaped = 0, "", False
    for character in text:
        if quote:
            if character == quote and not is_escaped:
                quote = ""
            is_escaped = quote == '"' and character == "\\" and not is_escaped
        elif character in "'\"" and values[-1].rstrip()[-1:] in ("", "[", "{", ",", ":", "'"):
            quote = character  # only where a value starts, since an apostrophe inside a word is text
        elif character in "[{":
            depth += 1
        elif character in "]}":
            depth = max(depth - 1, 0)
        elif character == "," and not depth:
            values.append("")
            continue
        values[-1] += character
    return [value.strip() for value in values]


def _axes(varied: Sequence[str], fixed: Sequence[Override]) -> dict[str, list[Override]]:
    """Map each varied key to an override for each of its values."""
    axes: dict[str, list[Override]] = {}
    for assignment in varied:
        key, _, text = assignment.partition("=")
        key, texts = key.strip(), split_values(text)
        if not key or not all(texts):
            fix = f"Write {FLAG} KEY=V1,V2, as in {FLAG} train.lr=1e-5,1e-4."
            raise WorkbenchError("lacks a key or a value", where=f"{FLAG} {assignment}", fix=fix)
        where = Place(key, FLAG)
        if key in axes:
            raise WorkbenchError("is varied twice", where=where, fix=f"Give all its values to one {FLAG}.")
        axes[key] = [Override.parse(key, value, FLAG) for value in texts]
        for override in fixed:
            if override.key == axes[key][0].key:
                raise WorkbenchError(f"is also set by {override.flag}", where=where, fix="Leave out one.")
    return axes


def make_grid(varied: Sequence[str], fixed: Sequence[Override], stage: str | None) -> list[Combination]:
    """Load the nearest project once for each combination. The last `--vary` changes fastest."""
    axes = _axes(varied, fixed)
    count = math.prod(len(values) for values in axes.values())
    if count > MAX_TRIALS:
        message = f"gives {count:,} combinations, past the limit of {MAX_TRIALS}"
        raise WorkbenchError(message, where=FLAG, fix="Give fewer values.")

    grid: list[Combination] = []
    for chosen in product(*axes.values()):
        project = load([*fixed, *chosen], stage=stage)
        if project.settings.stages:
            fix = f"Name one with --stage: {', '.join(project.settings.stages)}."
            raise WorkbenchError("a sweep trains one stage at a time", where=project.where("stages"), fix=fix)
        values = {key: project.value(key) for key in axes}
        if any(project.settings == other.project.settings for other in grid):
            message = f"gives {describe_values(values)} twice"
            raise WorkbenchError(message, where=FLAG, fix="Give each value once.")
        grid.append(Combination(values, project))
    if count < 2:
        fix = f"Give several values, as in {FLAG} train.lr=1e-5,1e-4. For one run, use `wb train`."
        raise WorkbenchError("gives only one combination", where=FLAG, fix=fix)
    return grid
