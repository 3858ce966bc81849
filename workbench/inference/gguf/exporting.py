"""Exports a model as `model.gguf`: first a plan, which refuses what cannot work, and then the weights."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType as TensorType

from workbench.data.stored_tokenizer import stored_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.destination import Staging
from workbench.inference.export_record import ExportRecord
from workbench.inference.gguf import programs
from workbench.inference.gguf.architecture import Architecture, Metadata, describe
from workbench.inference.gguf.quantization import FILE_NAME, OF_DTYPE, GgufOptions
from workbench.inference.gguf.vocabulary import (
    STOP_LIST_KEY,
    Vocabulary,
    describe_vocabulary,
    prompting_metadata,
    tokenizer_json,
)
from workbench.inference.gguf.weights import open_weights
from workbench.inference.gguf.writing import PlannedTensor, plan_tensors, write_gguf
from workbench.inference.stopping import stated_stop_tokens
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import base_of
from workbench.models.config import model_folder
from workbench.nn.loading import read_config

Say = Callable[[str], None]
WriteFolder = Callable[[Path, str], int]
"""Writes the model as a Hugging Face folder in a dtype, and returns its number of parameters."""


@dataclass(frozen=True)
class GgufPlan:
    """All that the file will say, besides the weights."""

    options: GgufOptions
    prompting: Metadata
    """BOS, the stop tokens and the chat template."""
    architecture: Architecture | None = None
    """None, like `vocabulary`, if llama.cpp's converter is to describe the model."""
    vocabulary: Vocabulary | None = None

    @property
    def stop_token_ids(self) -> list[int]:
        """Every token that the file names as a stop: the tokenizer's EOS, the learnt ones and the base's."""
        return list(self.prompting[STOP_LIST_KEY])

    @property
    def first_quantization(self) -> str:
        """The format that is written first. `llama-quantize` is given f32, so that it alone rounds."""
        return "f32" if self.options.needs_llama_quantize else self.options.quantization

    @property
    def dtype(self) -> str:
        """The dtype that a model can be loaded in, if it has to be, without being rounded twice."""
        dtypes = {quantization: dtype for dtype, quantization in OF_DTYPE.items()}
        return dtypes.get(self.options.quantization, "fp32")

    @property
    def merged_dtype(self) -> str:
        """The dtype that holds a model which wb's own writer cannot read a tensor at a time.

        Before 8 bits or fewer it is fp16, whose rounding is at most an eighth of theirs.
        """
        return self.dtype if self.options.quantization in OF_DTYPE.values() else "fp16"


def plan_gguf(record: ExportRecord, options: GgufOptions) -> GgufPlan:
    """Describe the model and its tokenizer to llama.cpp, or raise. No weights are read."""
    source, prompt_format = record.source, record.prompt_format
    tokenizer = prompt_format.tokenizer
    if source.is_classifier:
        message = "scores text, and GGUF is only for models that write it"
        raise WorkbenchError(message, where=source.name, fix="Use --format hf.")
    with loading.explaining("describe it to llama.cpp", source.name):
        stated = [token for token in stated_stop_tokens(source) if 0 <= token < len(tokenizer)]
        stops = [*record.stop_token_ids, *stated]
        prompt = prompt_format.encode([{"role": "user", "content": "a"}])
        prompting = prompting_metadata(tokenizer, stops, prompt)
        folder = model_folder(source.project, source.model)
        if stored_tokenizer(tokenizer, folder):
            message = "llama.cpp follows tokenizer.json, and transformers gives some text other ids than that"
            source.findings.append(Finding("note", FILE_NAME, message))
        if options.converter:
            return GgufPlan(options, prompting)
        architecture = describe(read_config(source.model))
        definition = tokenizer_json(tokenizer, folder)
        printed = set(source.project.settings.data.add_tokens) - set(tokenizer.convert_ids_to_tokens(stops))
        vocabulary = describe_vocabulary(tokenizer, definition, prompt, prompt_format.is_text, printed)
    source.findings += [*architecture.findings, *vocabulary.findings]
    return GgufPlan(options, prompting, architecture, vocabulary)


def _refuse_full_disk(plan: GgufPlan, tensors: list[PlannedTensor], folder: Path) -> None:
    needed = sum(math.prod(tensor.byte_shape) for tensor in tensors)
    if plan.options.needs_llama_quantize:
        needed += needed // 4  # its output, at about a byte a weight or less
    free = shutil.disk_usage(folder).free
    if needed > free:
        message = f"not enough disk space: it needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free"
        raise WorkbenchError(message, where=FILE_NAME, fix="Free some, or export to another disk.")


def _write_directly(source: StoredModel, plan: GgufPlan, path: Path, say: Say) -> int:
    assert plan.architecture and plan.vocabulary
    quantization = plan.first_quantization
    weights = open_weights(source, plan.merged_dtype)
    tensors = plan_tensors(plan.architecture, weights, quantization, source.name)
    _refuse_full_disk(plan, tensors, path.parent)
    if quantization != "f16" and (in_f16 := sum(tensor.type == TensorType.F16 for tensor in tensors)):
        message = f"{in_f16} matrices are in f16, since {quantization} needs rows of a multiple of 32 weights"
        source.findings.append(Finding("note", FILE_NAME, message))

    def show(index: int) -> None:
        say(f"Writing tensor {index + 1} of {len(tensors)} in {quantization}")

    tokenizer = plan.vocabulary.metadata_for(rows=tensors[0].spec.shape[0]) | plan.prompting
    write_gguf(path, plan.architecture, tokenizer, tensors, quantization, source.name, show)
    return sum(math.prod(tensor.spec.shape) for tensor in tensors)


def _write_with_converter(
    source: StoredModel, plan: GgufPlan, path: Path, scratch: Path, write_folder: WriteFolder, say: Say
) -> int:
    converter = plan.options.converter
    assert converter
    say("Asking llama.cpp's converter whether it knows the model")
    programs.try_converter(converter, model_folder(source.project, base_of(source.model)), scratch)
    folder, converted = scratch / "model", scratch / "converted.gguf"
    say(f"Writing a Hugging Face folder in {plan.dtype} for the converter")
    parameters = write_folder(folder, plan.dtype)
    say("Running llama.cpp's converter")
    programs.convert(converter, folder, converted, plan.first_quantization)
    shutil.rmtree(folder)
    programs.copy_with_metadata(converted, path, plan.prompting)
    converted.unlink()
    return parameters


def export_gguf(
    source: StoredModel, plan: GgufPlan, staging: Staging, write_folder: WriteFolder, say: Say
) -> int:
    """Write `model.gguf` into the export's folder, and return the model's number of parameters."""
    target = staging.folder / FILE_NAME
    first = staging.scratch / "unrounded.gguf" if plan.options.needs_llama_quantize else target
    with loading.explaining("write it", FILE_NAME):
        if plan.options.converter:
            parameters = _write_with_converter(source, plan, first, staging.scratch, write_folder, say)
        else:
            parameters = _write_directly(source, plan, first, say)
    if plan.options.needs_llama_quantize:
        say(f"Running llama-quantize for {plan.options.quantization}")
        programs.llama_quantize(first, target, plan.options.quantization)
        first.unlink()
    return parameters
