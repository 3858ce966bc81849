"""The number formats that `--quantize` can name, and what each needs to be installed.

Nothing here imports the `gguf` package, so a request that cannot be met is refused at once.
"""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from workbench.errors import WorkbenchError, nearest

BUILT_IN = ("f16", "bf16", "f32", "q8_0", "q4_0")
"""The formats that wb writes itself."""
K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
"""The formats that only `llama-quantize` writes."""
CONVERTER_WRITES = ("f16", "bf16", "f32", "q8_0")
"""The formats that llama.cpp's converter writes without `llama-quantize`."""
OF_DTYPE = {"fp16": "f16", "bf16": "bf16", "fp32": "f32"}
"""GGUF's names for wb's dtypes."""
DEFAULT = "f16"
FILE_NAME = "model.gguf"
CONVERTER = "convert_hf_to_gguf.py"
INSTALL_LLAMA_CPP = "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`"


@dataclass(frozen=True)
class GgufOptions:
    """What the flags of `wb export --format gguf` ask for."""

    quantization: str
    converter: Path | None = None
    """The script of a llama.cpp checkout, if that is to convert the model instead of wb."""

    @property
    def needs_llama_quantize(self) -> bool:
        """Whether the file is first written unrounded, and then quantised by `llama-quantize`."""
        return self.quantization not in (CONVERTER_WRITES if self.converter else BUILT_IN)


def _quantization(name: str) -> str:
    quantization = OF_DTYPE.get(name.lower(), name.lower())
    known = (*BUILT_IN, *K_QUANTS)
    if quantization in known:
        return quantization
    fix = f"Use one of {', '.join(known)}."
    if match := nearest(name, known):
        fix = f"Did you mean {match}? {fix}"
    raise WorkbenchError(f"there is no format {name[:40]!r}", where="--quantize", fix=fix)


def _converter(checkout: str) -> Path:
    script = Path(checkout).expanduser().absolute() / CONVERTER
    if not script.is_file():
        fix = "Name the top folder of a checkout of llama.cpp's source."
        raise WorkbenchError(f"{checkout} has no {CONVERTER}", where="--llama-cpp", fix=fix)
    return script


def gguf_options(quantize: str | None, checkout: str | None) -> GgufOptions:
    """Check the values of `--quantize` and `--llama-cpp`, and that what they need is installed."""
    options = GgufOptions(
        DEFAULT if quantize is None else _quantization(quantize),
        None if checkout is None else _converter(checkout),
    )
    if find_spec("gguf") is None:
        fix = "Run `pip install gguf`, which the gguf extra has."
        raise WorkbenchError("needs the gguf package", where="--format gguf", fix=fix)
    if options.needs_llama_quantize and not shutil.which("llama-quantize"):
        raise WorkbenchError(
            f"{options.quantization} needs llama-quantize, which is not on PATH",
            where="--quantize",
            fix=f"{INSTALL_LLAMA_CPP}, or use q8_0.",
        )
    return options
