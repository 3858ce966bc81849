"""`wb inspect`: statistics of every tensor in a checkpoint, as a table, JSON, CSV or a browser.

Start-up is much of this command's time, even for a gigabyte. So numpy and the readers are imported inside the
functions that use them, and nothing here imports the settings' schema.
"""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from workbench.commands.common.group import QuickCommand, command_app
from workbench.commands.common.options import Csv, Json, Step
from workbench.commands.common.output import err, has_terminal, out, print_findings, print_json
from workbench.errors import WorkbenchError, nearest

if TYPE_CHECKING:
    from workbench.runs.layout import StepChoice
    from workbench.tensors.checkpoint import Checkpoint
    from workbench.tensors.survey import Survey

app = command_app()

_STATES = ("weights", "master", "exp_avg", "exp_avg_sq")
# A narrow table has short headings, which --sort accepts too.
_FIELD_OF_HEADING = {
    "over": "overflow",
    "under": "underflow",
    "change": "relative_change",
    "nan/inf": "nonfinite",
}
# A word that begins with a dash and cannot be a flag: a negative number, or a name with a space in it.
_DASHED_NAME = re.compile(r"-[0-9]*\.?[0-9]+|-[^=]* .*")


class _InspectCommand(QuickCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Take a word such as `-1` for the path, as if it came after `--`."""
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        value_flags = {flag for option in options if not option.is_flag for flag in option.opts}
        for index, (previous, word) in enumerate(zip(["", *args], args, strict=False)):
            if _DASHED_NAME.fullmatch(word) and previous not in value_flags and "--" not in args:
                return super().parse_args(ctx, [*args[:index], *args[index + 1 :], "--", word])
        return super().parse_args(ctx, args)


@app.command(cls=_InspectCommand)
def inspect(
    target: Annotated[
        str, Argument(metavar="PATH|RUN|MODEL", help="A file, a folder, a run, a Hugging Face name, or tiny.")
    ],
    state: Annotated[
        str, Option(metavar="|".join(_STATES), help="What to read of a DeepSpeed checkpoint.")
    ] = "weights",
    step: Step = None,
    patterns: Annotated[
        list[str] | None,
        Option(
            "--filter",
            metavar="PATTERN",
            help="Only tensors whose names contain this; * is a wildcard. Repeatable.",
        ),
    ] = None,
    sort: Annotated[str, Option(metavar="COLUMN", help="Sort by a column, smallest first.")] = "name",
    reverse: Annotated[bool, Option("--reverse", help="Sort largest first.")] = False,
    group: Annotated[bool, Option("--group", help="One row for repeated layers or experts.")] = False,
    diff: Annotated[
        str | None, Option(metavar="PATH|RUN|MODEL", help="Compare with another checkpoint, run or model.")
    ] = None,
    cast_to: Annotated[
        str | None, Option("--cast", metavar="fp16|bf16|float8", help="Count what that dtype would lose.")
    ] = None,
    check: Annotated[bool, Option("--check", help="Verify checksums, and exit with 1 on an error.")] = False,
    tui: Annotated[bool, Option("--tui", help="Browse the tensors on screen.")] = False,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Tabulate the tensors of a checkpoint, model or run, and say if they are sane.

    \b
    Examples:
      wb inspect model.safetensors --check
      wb inspect latest --state exp_avg_sq --group --sort max --reverse
      wb inspect latest --diff HuggingFaceTB/SmolLM2-135M-Instruct
    """
    output = _choose_output(tui=tui, json=as_json, csv=as_csv)
    if state not in _STATES:
        raise WorkbenchError(f"invalid choice {state!r}", where="--state", fix=_suggest(state, _STATES))

    # The reader has threads of its own. Idle BLAS threads, one for each core, would only spin beside them.
    # This has to be set before numpy is imported.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with _without_garbage_collection():
        from workbench.tensors.cast import Cast
        from workbench.tensors.survey import survey
        from workbench.views.tensors.layout import UNLIMITED, WIDE
        from workbench.views.tensors.progress import reading

        sort = _sort_field(sort, has_cast=cast_to is not None, has_diff=diff is not None)
        cast = None if cast_to is None else Cast.to(cast_to)
        if not out.is_terminal and "COLUMNS" not in os.environ:
            out.width = UNLIMITED  # piped output is never cut
        is_wide_table = output == "table" and WIDE <= out.width < UNLIMITED

        checkpoint = _open(target, state, step=step, check=check)
        other = None
        if diff is not None:
            # The optimizer's fp32 master weights can be compared with a plain model's weights. Adam's
            # moments can be compared only with another DeepSpeed checkpoint's.
            other = _open(diff, state, check=check, or_weights=state == "master")
        with reading(err, "Reading") as progress:
            result = survey(
                checkpoint,
                patterns=patterns or (),
                cast=cast,
                other=other,
                histograms=tui or is_wide_table,
                progress=progress,
            )

    _show(result, output, sort=sort, reverse=reverse, group=group)
    if check and result.has_errors:
        raise typer.Exit(1)
    if checkpoint.missing or (other and other.missing):
        raise typer.Exit(2)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector: importing and reading make many objects and hardly any garbage."""
    gc.disable()
    try:
        yield
        gc.freeze()  # later collections, the one at exit too, skip what exists by now
    finally:
        gc.enable()


def _choose_output(**is_given: bool) -> str:
    """Return the name of the one output flag that is given, or "table" if none is."""
    given = [name for name in is_given if is_given[name]]
    if len(given) > 1:
        raise WorkbenchError(f"not allowed with --{given[0]}", where=f"--{given[1]}", fix="Give one of them.")
    if given == ["tui"] and not has_terminal():
        raise WorkbenchError("needs a terminal", where="--tui", fix="Leave it out to print the table.")
    return given[0] if given else "table"


def _suggest(word: str, choices: tuple[str, ...]) -> str:
    match = nearest(word, choices)
    return f"Did you mean {match}?" if match else f"Choose from {', '.join(choices)}."


def _sort_field(column: str, *, has_cast: bool, has_diff: bool) -> str:
    """Return the key of `FIELDS` that the value of --sort names. Refuse a column that is not shown."""
    from workbench.tensors.rows import FIELDS

    field = _FIELD_OF_HEADING.get(column.lower(), column.lower())
    if field not in FIELDS:
        raise WorkbenchError(f"no column {field!r}", where="--sort", fix=_suggest(field, tuple(FIELDS)))
    if field in ("overflow", "underflow") and not has_cast:
        raise WorkbenchError(f"the column {field} is not shown", where="--sort", fix="Add --cast.")
    if field in ("relative_change", "changed") and not has_diff:
        raise WorkbenchError(f"the column {field} is not shown", where="--sort", fix="Add --diff.")
    return field


def _open(
    target: str, state: str, *, check: bool, step: "StepChoice | None" = None, or_weights: bool = False
) -> "Checkpoint":
    """Open the checkpoint that a path, run or model name refers to. With `check`, verify its checksums."""
    from workbench.models.weights import locate_weights
    from workbench.tensors.opening import open_checkpoint
    from workbench.tensors.verdict import missing_shards
    from workbench.views.tensors.progress import reading

    path = locate_weights(target, step=step, needs_optimizer=state != "weights")
    checkpoint = open_checkpoint(path, state, or_weights=or_weights)
    if not os.path.exists(target):
        # For a run, the title shows which of its folders was read. For a model's name, it shows that name
        # and not the path in the cache.
        is_run = path.name == "model" or path.parent.name in ("checkpoints", "weights")
        checkpoint.where = os.path.relpath(path) if is_run else target
    print_findings(missing_shards(checkpoint)[:3])  # at once, since reading the other shards can take long
    if check and checkpoint.checksums:
        from workbench.tensors.torch_file import verify

        with reading(err, "Verifying") as progress:
            verify(checkpoint.checksums, progress)
    return checkpoint


def _show(result: "Survey", output: str, *, sort: str, reverse: bool, group: bool) -> None:
    from workbench.tensors.rows import grouped, ordered
    from workbench.views.tensors.csv import write_csv
    from workbench.views.tensors.table import TensorTable
    from workbench.views.tensors.verdict import verdict

    rows = grouped(result.rows) if group else result.rows
    if sort != "name" or reverse:  # a survey's rows are in the order of their names
        rows = ordered(rows, sort, reverse)
    if output == "tui":
        from workbench.tui.browser.app import Browser

        Browser(result, rows, sort, reverse).run()
    elif output == "json":
        print_json(result.document(rows))
    elif output == "csv":
        write_csv(sys.stdout, result.fields(rows), rows)
        if result.findings:
            err.print(*verdict(result), sep="\n")
    else:
        for page in TensorTable(result, rows, sort).pages(out, out.width):
            out.print(page, crop=False)
