"""`wb export`."""

import os
import signal
import sys
from dataclasses import asdict
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from workbench.commands.common.group import command_app
from workbench.commands.common.options import Json, Set, Step, overrides
from workbench.commands.common.output import out, print_findings, print_json
from workbench.commands.common.progress import working
from workbench.inference.destination import claim
from workbench.inference.stored_model import find_stored_model
from workbench.views.text import compact, literal, number

app = command_app()


@app.command()
def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run, latest, a checkpoint, an adapter or a model.")],
    folder: Annotated[str, Argument(metavar="OUT", help="A folder that is new or empty.")],
    dtype: Annotated[
        str | None, Option("--dtype", metavar="D", help="fp32, bf16 or fp16. Default: that of training.")
    ] = None,
    step: Step = None,
    ema: Annotated[bool, Option("--ema", help="A PPO run's moving average, not its actor.")] = False,
    base: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="For a checkpoint outside a run: what it was trained from."),
    ] = None,
    skips_check: Annotated[
        bool, Option("--no-check", help="Skip comparing logits, which needs the memory of the model in fp32.")
    ] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Turn a run or checkpoint into a Hugging Face folder, then reload it and compare its logits.

    Example: wb export latest my-model --dtype bf16
    """
    source = find_stored_model(run, overrides(assignments, dtype=dtype), step=step, ema=ema, base=base)
    target = claim(folder)
    for ending in (signal.SIGHUP, signal.SIGTERM):  # so that a half-written folder is removed
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # saving imports DeepSpeed, which would look for a GPU
    with working(f"Reading {source.name}") as say:
        from workbench.inference import exporting

        result = exporting.export(source, target, not skips_check, say)
    print_findings(source.findings)
    if as_json:
        print_json(asdict(result))
        return
    size = f"{compact(result.parameters)} parameters in {result.dtype}, {decimal(result.bytes)}"
    out.print(literal(f"{folder}: {size}, from {result.source}"), soft_wrap=True)
    if check := result.check:
        if check.max_difference == 0:
            out.print("Reloaded, its logits equal the source's in fp32.")
            return
        out.print(
            f"Reloaded, its logits are within {number(check.max_difference, 2)} of the source's in fp32."
        )
        if check.tokens:
            out.print(
                f"Relative difference {number(check.relative_difference, 2)}; "
                f"the likeliest token is the same at {check.same_top_token:.0%} of {check.tokens} positions.",
                soft_wrap=True,
            )
