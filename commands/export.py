"""`wb export`: writes a run or a checkpoint as a Hugging Face folder or a GGUF file."""

import os
import signal
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option

from workbench.commands.common.group import command_app
from workbench.commands.common.options import Json, Set, Step, overrides
from workbench.commands.common.output import out, print_findings, print_json
from workbench.commands.common.progress import working
from workbench.dtypes import canonical
from workbench.errors import WorkbenchError
from workbench.inference.destination import export_folder
from workbench.inference.gguf.quantization import GgufOptions, gguf_options
from workbench.inference.stored_model import EMA_KEYS, find_stored_model
from workbench.views.survival import gguf_lines, survival_report
from workbench.views.text import compact, literal, number

if TYPE_CHECKING:
    from workbench.inference.exporting import ExportResult
    from workbench.inference.logits_check import LogitsCheck
    from workbench.inference.pushing import Repository

app = command_app()

_EMA_HELP = f"The moving average of the weights, from a run with {EMA_KEYS}."
_QUANTIZE_HELP = "For gguf: f16 (default), bf16, q8_0, q4_0, or with llama-quantize a K-quant such as q4_k_m."
_CHECKOUT_HELP = "For gguf of another family: a checkout of llama.cpp, whose converter is run."
_PUSH_HELP = "Upload the export to this repository on Hugging Face, which is private unless --public."


def _unwind_on_signals() -> None:
    """Turn SIGHUP and SIGTERM into an exception, so that a half-written folder is removed."""
    for signal_number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))


def _gguf_options(
    file_format: str, quantize: str | None, dtype: str | None, checkout: str | None
) -> GgufOptions | None:
    """Check the flags that choose the format. Return None for a Hugging Face folder."""
    if file_format.lower() == "gguf":
        if quantize is not None and dtype is not None:
            raise WorkbenchError("says what --quantize does", where="--dtype", fix="Leave it out.")
        return gguf_options(quantize if dtype is None else canonical(dtype), checkout)
    if file_format.lower() != "hf":
        raise WorkbenchError(
            f"there is no format {file_format[:40]!r}", where="--format", fix="Use hf or gguf."
        )
    for flag, value in (("--quantize", quantize), ("--llama-cpp", checkout)):
        if value is not None:
            raise WorkbenchError("is only for GGUF", where=flag, fix="Add --format gguf, or leave it out.")
    return None


def _checked_repository(name: str | None, is_public: bool) -> "Repository | None":
    """Check the flags of an upload, before any slow work."""
    if name is None:
        if is_public:
            raise WorkbenchError("is only for an upload", where="--public", fix="Add --push REPO.")
        return None
    from workbench.inference.pushing import check_repository

    with working("Asking Hugging Face about the repository"):
        return check_repository(name, is_public)


def _upload(folder: Path, repository: "Repository") -> str:
    from workbench.inference.pushing import push

    with working(f"Uploading to {repository.name}"):
        return push(folder, repository)


def _print_check(check: "LogitsCheck") -> None:
    if check.max_difference == 0:
        out.print("Reloaded, its logits equal the source's in fp32.")
        return
    out.print(f"Reloaded, its logits are within {number(check.max_difference, 2)} of the source's in fp32.")
    if check.tokens:
        out.print(
            f"Relative difference {number(check.relative_difference, 2)}; "
            f"the likeliest token is the same at {check.same_top_token:.0%} of {check.tokens} positions.",
            soft_wrap=True,
        )


def _print_serving(result: "ExportResult") -> None:
    if result.system_prompt is not None:
        out.print("It was trained with this system prompt, so each request needs it too:")
        out.print(literal(textwrap.indent(result.system_prompt, "  ")), soft_wrap=True)
    if result.ollama:
        out.print("Run it in Ollama with:")
        out.print(literal(f"  {result.ollama}"), soft_wrap=True)
    if result.serve:
        out.print("Serve it with:")
        out.print(literal(f"  {result.serve}"), soft_wrap=True)


@app.command()
def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run, latest, a checkpoint, an adapter or a model.")],
    folder: Annotated[str, Argument(metavar="OUT", help="A folder that is new or empty.")],
    file_format: Annotated[
        str, Option("--format", metavar="F", help="hf, or gguf for llama.cpp and Ollama.")
    ] = "hf",
    quantize: Annotated[str | None, Option("--quantize", metavar="Q", help=_QUANTIZE_HELP)] = None,
    checkout: Annotated[str | None, Option("--llama-cpp", metavar="DIR", help=_CHECKOUT_HELP)] = None,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="D", help="fp32, bf16 or fp16. Default: that of training.")
    ] = None,
    step: Step = None,
    ema: Annotated[bool, Option("--ema", help=_EMA_HELP)] = False,
    base: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="The base of an adapter, or of a checkpoint outside a run."),
    ] = None,
    skips_check: Annotated[
        bool, Option("--no-check", help="Skip the check of its logits, ids, stop tokens and held-out rows.")
    ] = False,
    push: Annotated[str | None, Option("--push", metavar="REPO", help=_PUSH_HELP)] = None,
    is_public: Annotated[bool, Option("--public", help="With --push: let anyone download it.")] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Turn a run or checkpoint into a Hugging Face folder or a GGUF file, and check it.

    Example: wb export latest my-model --dtype bf16
    """
    source = find_stored_model(run, overrides(assignments, dtype=dtype), step=step, ema=ema, base=base)
    gguf = _gguf_options(file_format, quantize, dtype, checkout)
    target = export_folder(folder)
    repository = _checked_repository(push, is_public)
    _unwind_on_signals()
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # saving imports DeepSpeed, which would look for a GPU
    with working(f"Reading {source.name}") as say:
        from workbench.inference import exporting

        options = exporting.ExportOptions(os.path.expanduser(folder), with_check=not skips_check, gguf=gguf)
        result = exporting.export(source, target, options, say)
    print_findings(source.findings)
    address = _upload(target, repository) if repository else None
    if as_json:
        print_json(asdict(result) | {"pushed": address})
        return
    size = f"{compact(result.parameters)} parameters in {result.dtype}, {decimal(result.bytes)}"
    out.print(literal(f"{folder}: {size}, from {result.source}"), soft_wrap=True)
    for line in gguf_lines(result.gguf_check) if result.gguf_check else []:
        out.print(line, soft_wrap=True)
    if result.check:
        _print_check(result.check)
    if result.survival:
        out.print(survival_report(result.survival))
    if address:
        out.print(literal(f"Uploaded as {'public' if is_public else 'private'}: {address}"), soft_wrap=True)
    _print_serving(result)
