"""`wb inspect`."""

import gc
import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import TYPE_CHECKING, NoReturn

from workbench.commands.common.output import err, has_terminal, out, print_findings, print_json
from workbench.errors import WorkbenchError, nearest

if TYPE_CHECKING:
    from workbench.tensors.checkpoint import Checkpoint
    from workbench.tensors.survey import Survey

_STATES = ("weights", "master", "exp_avg", "exp_avg_sq")
_NEEDS = {"overflow": "cast", "underflow": "cast", "relative_change": "diff", "changed": "diff"}
_HEADINGS = {"over": "overflow", "under": "underflow", "change": "relative_change", "nan/inf": "nonfinite"}
_EXAMPLES = """Examples:
  wb inspect model.safetensors --check
  wb inspect latest --state exp_avg_sq --group --sort max --reverse
  wb inspect latest --diff HuggingFaceTB/SmolLM2-135M-Instruct"""


def parser(prog_name: str) -> ArgumentParser:
    flags = ArgumentParser(
        prog_name,
        "%(prog)s [OPTIONS] PATH|RUN|MODEL",
        "Tabulate the tensors of a checkpoint, model or run, and say if they are sane.",
        _EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add, add_output = flags.add_argument, flags.add_mutually_exclusive_group().add_argument
    add("target", metavar="PATH|RUN|MODEL", help="A file, a folder, a run, a Hugging Face name, or tiny.")
    add(
        "--state",
        choices=_STATES,
        default="weights",
        metavar="|".join(_STATES),
        help="What to read of a DeepSpeed checkpoint.",
    )
    add("--step", type=int, metavar="N", help="Use a run's checkpoint of this step.")
    add(
        "--filter",
        action="append",
        default=[],
        metavar="PATTERN",
        help="Only tensors whose names hold this; * is a wildcard.",
    )
    add("--sort", default="name", metavar="COLUMN", help="Sort by a column, smallest first.")
    add("--reverse", action="store_true", help="Largest first.")
    add("--group", action="store_true", help="One row for repeated layers or experts.")
    add("--diff", metavar="PATH|RUN|MODEL", help="Compare with another checkpoint, run or model.")
    add("--cast", metavar="fp16|bf16|float8", help="Count what that dtype would lose.")
    add("--check", action="store_true", help="Verify checksums, and exit with 1 on a fault.")
    add_output("--tui", action="store_true", help="Browse the tensors on screen.")
    add_output("--json", action="store_true", help="Print one JSON document.")
    add_output("--csv", action="store_true", help="Print CSV.")
    return flags


def app(arguments: list[str], prog_name: str) -> NoReturn:
    """Not a Typer: importing one, with its pydantic, takes nearly as long as inspecting a gigabyte."""
    options = parser(prog_name).parse_args(arguments)
    # The reader has threads of its own. Idle BLAS threads, one a core, would only spin beside them.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()  # importing and reading make many objects and hardly any garbage
    from workbench.tensors.cast import Cast
    from workbench.tensors.survey import survey
    from workbench.views.tensors.layout import UNLIMITED, WIDE
    from workbench.views.tensors.progress import reading

    if options.tui and not has_terminal():
        raise WorkbenchError("needs a terminal", where="--tui", fix="Leave it out to print the table.")
    options.sort = _sort_field(options)
    cast = None if options.cast is None else Cast.to(options.cast)
    if not out.is_terminal and "COLUMNS" not in os.environ:
        out.width = UNLIMITED
    histograms = options.tui or (not (options.json or options.csv) and WIDE <= out.width < UNLIMITED)

    checkpoint = _open(options.target, options)
    other = None if options.diff is None else _open(options.diff, options, is_other=True)
    with reading(err, "Reading") as progress:
        found = survey(
            checkpoint,
            patterns=options.filter,
            cast=cast,
            other=other,
            histograms=histograms,
            progress=progress,
        )
    gc.freeze()
    gc.enable()
    _show(found, options)
    if options.check and found.has_faults:
        sys.exit(1)
    sys.exit(2 if checkpoint.missing or (other and other.missing) else 0)


def _sort_field(options: Namespace) -> str:
    from workbench.tensors.rows import FIELDS

    field = _HEADINGS.get(options.sort.lower(), options.sort.lower())
    if field not in FIELDS:
        match = nearest(field, FIELDS)
        fix = f"Did you mean {match}?" if match else f"Choose from {', '.join(FIELDS)}."
        raise WorkbenchError(f"no column {field!r}", where="--sort", fix=fix)
    if field in _NEEDS and getattr(options, _NEEDS[field]) is None:
        raise WorkbenchError(
            f"the column {field} is not shown", where="--sort", fix=f"Add --{_NEEDS[field]}."
        )
    return field


def _open(reference: str, options: Namespace, is_other: bool = False) -> "Checkpoint":
    from workbench.models.weights import locate_weights
    from workbench.tensors.opening import open_checkpoint
    from workbench.tensors.verdict import missing_shards
    from workbench.views.tensors.progress import reading

    step = None if is_other else options.step
    path = locate_weights(reference, step=step, needs_optimizer=options.state != "weights")
    # Masters can be set against a plain model's weights; moments only against moments.
    checkpoint = open_checkpoint(path, options.state, or_weights=is_other and options.state == "master")
    if not os.path.exists(reference):
        is_run = path.name == "model" or path.parent.name == "checkpoints"
        checkpoint.where = os.path.relpath(path) if is_run else reference
    print_findings(missing_shards(checkpoint)[:3])  # now, not after the other shards have been read
    if options.check and checkpoint.checksums:
        from workbench.tensors.torch_file import verify

        with reading(err, "Verifying") as progress:
            verify(checkpoint.checksums, progress)
    return checkpoint


def _show(found: "Survey", options: Namespace) -> None:
    from workbench.tensors.rows import grouped, ordered
    from workbench.views.tensors.csv import write_csv
    from workbench.views.tensors.table import TensorTable
    from workbench.views.tensors.verdict import verdict

    rows = grouped(found.rows) if options.group else found.rows
    if options.sort != "name" or options.reverse:
        rows = ordered(rows, options.sort, options.reverse)
    if options.tui:
        from workbench.tui.browser.app import Browser

        Browser(found, rows, options.sort, options.reverse).run()
    elif options.json:
        print_json(found.document(rows))
    elif options.csv:
        write_csv(sys.stdout, found.fields(rows), rows)
        if found.findings:
            err.print(*verdict(found), sep="\n")
    else:
        for page in TensorTable(found, rows, options.sort).pages(out, out.width):
            out.print(page, crop=False)
