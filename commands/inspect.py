"""`wb inspect`."""

import gc
import os
import sys
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from workbench.commands.app import command_app
from workbench.commands.output import err, out, print_findings, print_json
from workbench.errors import WorkbenchError, nearest

if TYPE_CHECKING:
    from workbench.tensors.checkpoint import Checkpoint
    from workbench.tensors.survey import Survey

app = command_app(context_settings={"help_option_names": ["-h", "--help"]})

State = Literal["weights", "master", "exp_avg", "exp_avg_sq"]
_NEEDS = {"overflow": "--cast", "underflow": "--cast", "relative_change": "--diff", "changed": "--diff"}
_HEADINGS = {"over": "overflow", "under": "underflow", "change": "relative_change", "nan/inf": "nonfinite"}


@app.command()
def inspect(
    target: Annotated[str, Argument(metavar="PATH|RUN|MODEL", help="What to read.", show_default=False)],
    state: Annotated[State, Option(help="What to read of a DeepSpeed checkpoint.")] = "weights",
    step: Annotated[int | None, Option(metavar="N", help="Read this step of a run.")] = None,
    patterns: Annotated[
        list[str] | None,
        Option("--filter", metavar="PATTERN", help="Only names that hold this; * is a wildcard. Repeatable."),
    ] = None,
    sort: Annotated[str, Option(metavar="COLUMN", help="Sort by a column; -COLUMN reverses.")] = "name",
    group: Annotated[bool, Option("--group", help="One row for repeated layers or experts.")] = False,
    diff: Annotated[str | None, Option(metavar="OTHER", help="Compare with another checkpoint.")] = None,
    cast: Annotated[
        str | None, Option(metavar="D", help="Count what fp16, bf16 or float8 would lose.")
    ] = None,
    check: Annotated[bool, Option("--check", help="Exit 1 on a fault, and verify checksums.")] = False,
    tui: Annotated[bool, Option("--tui", help="Open the browser.")] = False,
    # Not those of commands/options.py, whose imports take as long as reading a gigabyte.
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Tabulate the tensors of a checkpoint, model or run, and say whether they are sane.

    \b
    Examples:
      wb inspect model.safetensors --check
      wb inspect latest --state exp_avg_sq --group --sort -max
      wb inspect latest --diff HuggingFaceTB/SmolLM2-135M-Instruct
    """
    # The reader has threads of its own. Idle BLAS threads, one a core, would only spin beside them.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()  # reading makes many objects and no cycles
    from workbench.tensors.cast import Cast
    from workbench.tensors.rows import grouped, ordered
    from workbench.tensors.survey import survey
    from workbench.views.tensor_layout import WIDE
    from workbench.views.tensor_progress import reading
    from workbench.views.tensor_table import UNLIMITED, TensorTable

    if tui + as_json + as_csv > 1:
        raise WorkbenchError("--tui, --json and --csv exclude each other", fix="Give one of them.")
    if tui and not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise WorkbenchError("needs a terminal", where="--tui", fix="Leave it out to print the table.")
    field, descending = _sort_field(sort, {"--cast": cast, "--diff": diff}), sort.startswith("-")
    target_cast = None if cast is None else Cast.to(cast)
    if not out.is_terminal and "COLUMNS" not in os.environ:
        out.width = UNLIMITED

    checkpoint = _open(target, state, step, check)
    # Masters can be set against a plain model's weights; moments only against moments.
    other = None if diff is None else _open(diff, state, None, check, or_weights=state == "master")
    histograms = tui or (not (as_json or as_csv) and WIDE <= out.width < UNLIMITED)
    with reading(err, "Reading") as progress:
        found = survey(
            checkpoint,
            patterns=patterns or (),
            cast=target_cast,
            other=other,
            histograms=histograms,
            progress=progress,
        )

    rows = grouped(found.rows) if group else found.rows
    if sort != "name":
        rows = ordered(rows, field, descending)
    if tui:
        from workbench.tui.browser import Browser

        gc.enable()
        Browser(found, rows, field, descending).run()
    elif as_json:
        print_json(found.document(rows))
    elif as_csv:
        from workbench.views.tensor_csv import write_csv

        write_csv(sys.stdout, found.fields(rows), rows)
        _print_verdict(found)
    else:
        for page in TensorTable(found, rows, field).pages(out, out.width):
            out.print(page, crop=False)
    if check and found.has_faults:
        raise Exit(1)
    if checkpoint.missing or (other and other.missing):
        raise Exit(2)


def _sort_field(sort: str, flags: dict[str, str | None]) -> str:
    from workbench.tensors.rows import FIELDS

    field = _HEADINGS.get(heading := sort.removeprefix("-").lower(), heading)
    if field not in FIELDS:
        match = nearest(field, FIELDS)
        fix = f"Did you mean {match}?" if match else f"Choose from {', '.join(FIELDS)}."
        raise WorkbenchError(f"no column {field!r}", where="--sort", fix=fix)
    if field in _NEEDS and flags[_NEEDS[field]] is None:
        raise WorkbenchError(f"the column {field} is not shown", where="--sort", fix=f"Add {_NEEDS[field]}.")
    return field


def _open(
    reference: str, state: str, step: int | None, check: bool, or_weights: bool = False
) -> "Checkpoint":
    from workbench.models.weights import locate_weights
    from workbench.tensors.opening import open_checkpoint
    from workbench.tensors.verdict import missing_shards
    from workbench.views.tensor_progress import reading

    path = locate_weights(reference, step=step, needs_optimizer=state != "weights")
    checkpoint = open_checkpoint(path, state, or_weights=or_weights)
    if not os.path.exists(reference):
        is_run = path.name == "model" or path.parent.name == "checkpoints"
        checkpoint.where = os.path.relpath(path) if is_run else reference
    print_findings(missing_shards(checkpoint)[:3])  # now, not after the other shards have been read
    if check and checkpoint.checksums:
        from workbench.tensors.torch_file import verify

        with reading(err, "Verifying") as progress:
            verify(checkpoint.checksums, progress)
    return checkpoint


def _print_verdict(found: "Survey") -> None:
    from workbench.views.tensor_verdict import verdict

    if found.findings:
        err.print(*verdict(found), sep="\n")
