"""Writes a GGUF file, holding one tensor in memory at a time."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from workbench.errors import WorkbenchError
from workbench.inference.gguf.architecture import EMBEDDING, OUTPUT, Architecture, Metadata, TensorSpec
from workbench.inference.gguf.weights import Weight, Weights

CHUNK_ELEMENTS = 1 << 20
"""About how many weights are in fp32 at a time."""
_FP16_MAX = 65504
_NOT_TEXT_WEIGHTS = re.compile(r"vision_tower\.|multi_modal_projector\.|.*rotary_emb\.inv_freq")


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the file: what it is, where its values come from, and the format that it is stored in."""

    spec: TensorSpec
    weight: Weight
    type: TensorType

    @property
    def byte_shape(self) -> tuple[int, ...]:
        """The shape that it has as an array of bytes."""
        return gguf.quant_shape_to_byte_shape(self.spec.shape, self.type)


def _are_equal(first: Weight, second: Weight) -> bool:
    count, step = math.prod(first.shape), 256 * first.shape[-1]
    chunks = ((start, min(start + step, count)) for start in range(0, count, step))
    return first.shape == second.shape and all(
        np.array_equal(first.values(*chunk), second.values(*chunk)) for chunk in chunks
    )


def _tensor_type(spec: TensorSpec, quantization: str, is_output: bool) -> TensorType:
    if len(spec.shape) == 1:  # llama.cpp takes norms and biases only in f32
        return TensorType.F32
    wanted = TensorType[quantization.upper()]
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    if spec.shape[-1] % block_size:
        return TensorType.F16
    if wanted == TensorType.Q4_0 and is_output:  # it suffers most from 4 bits. llama-quantize spares it too
        return TensorType.Q8_0
    return wanted


def plan_tensors(model: Architecture, weights: Weights, quantization: str, where: str) -> list[PlannedTensor]:
    """Match the model's weights with the tensors that llama.cpp expects, and raise if any is left over."""
    unused = dict(weights)
    embedding, output = unused.get("embed_tokens.weight"), unused.get("lm_head.weight")
    shape = (embedding.shape[0] if embedding else 0, model.metadata["embedding_length"])
    specs = [TensorSpec(EMBEDDING, "embed_tokens.weight", shape), *model.tensors]
    # Without an output layer, llama.cpp uses the embedding.
    is_tied = model.is_tied and (not output or not embedding or _are_equal(embedding, output))
    if is_tied:
        unused.pop("lm_head.weight", None)
    else:
        specs.append(TensorSpec(OUTPUT, "lm_head.weight", shape))

    planned = []
    fix = "Check that the weights and config.json are those of one language model."
    for spec in specs:
        weight = unused.pop(spec.source, None)
        if weight is None:
            raise WorkbenchError(f"its weights lack {spec.source}", where=where, fix=fix)
        if weight.shape != spec.shape:
            message = f"{spec.source} has the shape {weight.shape}, but config.json gives {spec.shape}"
            raise WorkbenchError(message, where=where, fix=fix)
        is_output = spec.name == (EMBEDDING if is_tied else OUTPUT)
        planned.append(PlannedTensor(spec, weight, _tensor_type(spec, quantization, is_output)))
    for name in unused:
        if not _NOT_TEXT_WEIGHTS.match(name):
            raise WorkbenchError(f"llama.cpp's {model.name} has no place for {name}", where=where, fix=fix)
    return planned


def _refuse_unstorable(values: np.ndarray, tensor: PlannedTensor, where: str) -> None:
    largest = np.abs(values).max()
    if not np.isfinite(largest):
        fix = "Export an earlier checkpoint with --step. `wb inspect` counts the bad values."
        raise WorkbenchError(f"not finite: {tensor.spec.source}", where=where, fix=fix, exit_code=1)
    # The scales of the quantised formats are in f16 too.
    if largest > _FP16_MAX and tensor.type not in (TensorType.F32, TensorType.BF16):
        message = f"{tensor.spec.source} would overflow f16, which ends at {_FP16_MAX}"
        raise WorkbenchError(message, where=where, fix="Use --quantize bf16.")


def _encode(tensor: PlannedTensor, head_size: int, where: str) -> np.ndarray:
    """Return the tensor's bytes in the file. It is read, rearranged and rounded a few rows at a time."""
    spec = tensor.spec
    rows, columns = spec.shape[0], math.prod(spec.shape[1:])
    step = head_size * max(1, CHUNK_ELEMENTS // (columns * head_size))
    encoded = np.empty(math.prod(tensor.byte_shape), np.uint8).reshape(rows, -1)
    for first in range(0, rows, step):
        last = min(first + step, rows)
        values = tensor.weight.values(first * columns, last * columns).astype(np.float32, copy=False)
        values = values.reshape(-1, *spec.shape[1:])
        if spec.transform:
            values = spec.transform(values)
        _refuse_unstorable(values, tensor, where)
        encoded[first:last] = gguf.quantize(values, tensor.type).view(np.uint8).reshape(last - first, -1)
    return encoded


def value_type(value: object) -> gguf.GGUFValueType:
    """Return the type that llama.cpp expects of a key. gguf would make a whole number signed."""
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def write_gguf(
    path: Path,
    model: Architecture,
    tokenizer: Metadata,
    tensors: list[PlannedTensor],
    quantization: str,
    where: str,
    on_tensor: Callable[[int], None],
) -> None:
    """Write the file. `where` names the model in errors, and `on_tensor` is told each tensor's index."""
    writer = gguf.GGUFWriter(path, model.name)
    # There is no general.name: llama.cpp changes how it tokenizes if that contains certain words.
    file_type = "ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(tensors[0].spec.shape[0])
    metadata = {f"{model.name}.{key}": value for key, value in model.metadata.items()} | tokenizer
    for key, value in metadata.items():
        if value != []:  # the format has no empty lists
            writer.add_key_value(key, value, value_type(value))

    # The header lists every tensor, so all are declared before the first is read.
    for tensor in tensors:
        size = math.prod(tensor.byte_shape)
        writer.add_tensor_info(tensor.spec.name, tensor.byte_shape, np.dtype(np.uint8), size, tensor.type)
    divisors = model.rope_divisors
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for index, tensor in enumerate(tensors):
            on_tensor(index)
            writer.write_tensor_data(_encode(tensor, model.head_size, where))
        if divisors is not None:
            writer.write_tensor_data(divisors)
    finally:
        writer.close()
