"""Runs llama.cpp's own programs: `llama-quantize`, and the converter of a checkout that the user has."""

import contextlib
import io
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import gguf
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from workbench.errors import WorkbenchError
from workbench.inference.gguf.architecture import Metadata
from workbench.inference.gguf.quantization import CONVERTER
from workbench.inference.gguf.server import last_words
from workbench.inference.gguf.writing import value_type


def _run(command: Sequence[str | Path], name: str, fix: str) -> None:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        raise WorkbenchError(f"cannot be started: {error.strerror}", where=name, fix=fix) from None
    if done.returncode:
        message = f"ended with status {done.returncode}: {last_words(done.stdout.decode(errors='replace'))}"
        raise WorkbenchError(message, where=name, fix=fix, exit_code=1)


def llama_quantize(unrounded: Path, target: Path, quantization: str) -> None:
    """Write the GGUF file `target` from one that is in f32 or 16 bits."""
    fix = "Check that the disk has room and that llama.cpp is recent, or use --quantize q8_0."
    _run(["llama-quantize", unrounded, target, quantization.upper()], "llama-quantize", fix)


def _run_converter(converter: Path, *arguments: str | Path) -> None:
    fix = "A newer checkout may know the model. It runs in wb's Python, which needs its packages."
    _run([sys.executable, converter, *arguments], CONVERTER, fix)


def try_converter(converter: Path, folder: Path, scratch: Path) -> None:
    """Raise unless the converter knows the family and the tokenizer in `folder`. No weights are converted."""
    _run_converter(converter, folder, "--vocab-only", "--outfile", scratch / "vocabulary.gguf")


def convert(converter: Path, folder: Path, target: Path, quantization: str) -> None:
    """Convert a Hugging Face folder with llama.cpp's converter."""
    _run_converter(converter, folder, "--outtype", quantization, "--outfile", target)


def copy_with_metadata(source: Path, target: Path, metadata: Metadata) -> None:
    """Copy a GGUF file with some keys set. The converter reads only one of a model's stop tokens."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields[gguf.Keys.General.ARCHITECTURE].contents())
    details = {
        key: MetadataDetails(value_type(value), value) for key, value in metadata.items() if value != []
    }
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        copy_with_new_metadata(reader, writer, details, remove_metadata=[])
