"""The flags that `wb eval` and `wb predict` share, and the changes to the settings that they stand for."""

import os
from typing import Annotated

from typer import Option

from workbench.commands.common.options import overrides
from workbench.config.project import Override

Metric = Annotated[
    list[str] | None,
    Option(
        "--metric",
        metavar="M",
        help="Score the completions: exact, number, math, json, pattern:REGEX or file.py:name. Repeatable.",
    ),
]
MaxNewTokens = Annotated[
    int | None,
    Option("--max-new-tokens", metavar="N", help="A completion's limit. Default: eval.max_new_tokens."),
]
BatchSize = Annotated[
    int | None,
    Option("--batch-size", metavar="N", min=1, help="The most prompts at once on one device."),
]
Nproc = Annotated[int | None, Option("--nproc", metavar="N", help="Ranks. Default: one for each GPU.")]


def changes_of(
    assignments: list[str] | None,
    data: str | None,
    dtype: str | None,
    nproc: int | None,
    max_new_tokens: int | None,
) -> list[Override]:
    """Turn the flags into changes to a model's settings. `--data` becomes data.eval."""
    # A run's own number of ranks was chosen for training, and perhaps for another machine.
    changes = [Override(("launch", "nproc"), "auto", "--nproc")]
    changes += overrides(assignments, dtype=dtype, nproc=nproc)
    if max_new_tokens is not None:
        changes.append(Override(("eval", "max_new_tokens"), max_new_tokens, "--max-new-tokens"))
    if data is not None:
        # A run's own project may be elsewhere, so a path from the current folder is made absolute.
        file = os.path.abspath(data) if os.path.exists(data) else data
        changes.append(Override(("data", "eval"), file, "--data"))
    return changes
