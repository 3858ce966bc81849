"""Reads a GGUF file's weights back into transformers' layout, to compare them or to run them.

The layout is undone here from what llama.cpp computes, with none of the writer's code for it, so that a
mistake there cannot cancel out.
"""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from workbench.errors import WorkbenchError
from workbench.inference.gguf.architecture import EMBEDDING, OUTPUT, Architecture
from workbench.inference.gguf.quantization import FILE_NAME
from workbench.inference.gguf.weights import Weights
from workbench.inference.stored_model import StoredModel
from workbench.nn.loading import read_config
from workbench.nn.quantized import take_quantization

MAX_RELATIVE_ERROR = 0.6
"""Of ‖file - source‖ / ‖source‖ in a tensor. Rounding to 2 bits leaves 0.3, and rows out of order over 1."""
_UNDERFLOW = 1e-6
"""An error per weight that is too small to count, as when f16 rounds a tiny weight to 0."""
_HEADS_COMPARED = 4


def _source_names(model: Architecture) -> dict[str, str]:
    names = {tensor.name: tensor.source for tensor in model.tensors}
    return names | {EMBEDDING: "embed_tokens.weight", OUTPUT: "lm_head.weight"}


def _restored(tensor: gguf.ReaderTensor, model: Architecture, rows: int | None = None) -> np.ndarray:
    """Return the tensor, or its first `rows`, in fp32 and as transformers holds it."""
    values = gguf.dequantize(tensor.data[:rows], tensor.tensor_type).astype(np.float32)
    part = tensor.name.split(".")[-2]
    if model.name in ("llama", "smollm3") and part in ("attn_q", "attn_k"):
        # Here llama.cpp rotates rows 2i and 2i + 1 of a head. transformers has all the even ones first.
        heads = values.reshape(-1, model.head_size, *values.shape[1:])
        return np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
    if model.name == "gemma3" and part.endswith("norm"):
        return values - 1
    return values


def check_tensors(reader: gguf.GGUFReader, model: Architecture, weights: Weights) -> int:
    """Raise unless each tensor's first rows are the source's, up to rounding. Return how many were read."""
    names = _source_names(model)
    # Gemma's norm of the queries also holds the attention's scale. The logits check covers it.
    tensors = [each for each in reader.tensors if each.name in names and "attn_q_norm" not in each.name]
    for tensor in tensors:
        found = _restored(tensor, model, _HEADS_COMPARED * model.head_size).ravel()
        expected = weights[names[tensor.name]].values(0, found.size)
        error, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
        if not error <= MAX_RELATIVE_ERROR * size + _UNDERFLOW * np.sqrt(found.size):
            message = (
                f"{tensor.name} is not {names[tensor.name]} in llama.cpp's order: no rounding is so far off"
            )
            fix = "It would not answer as it was trained to, so nothing was written. Use --format hf."
            raise WorkbenchError(message, where=FILE_NAME, fix=fix, exit_code=1, code="wrong_tensor")
    return len(tensors)


def write_dequantized(
    reader: gguf.GGUFReader, model: Architecture, source: StoredModel, folder: Path
) -> None:
    """Write the file's weights and a config into `folder`, a tensor at a time, for transformers to load."""
    names = _source_names(model)
    files = {}
    for tensor in reader.tensors:
        if tensor.name in names:
            name = "lm_head.weight" if tensor.name == OUTPUT else f"model.{names[tensor.name]}"
            files[name] = f"{tensor.name}.safetensors"
            save_file({name: _restored(tensor, model)}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    whole_config = read_config(source.model)
    take_quantization(whole_config)
    config = whole_config.get_text_config()
    config.architectures = None
    config.vocab_size = next(len(tensor.data) for tensor in reader.tensors if tensor.name == EMBEDDING)
    config.tie_word_embeddings = "lm_head.weight" not in files
    if model.name == "gemma3":  # llama.cpp reads no scale for the attention, and assumes this one
        is_27b = config.num_hidden_layers == 62
        heads = config.num_attention_heads
        config.query_pre_attn_scalar = config.hidden_size // heads if is_27b else config.head_dim
        config.final_logit_softcapping = model.metadata.get("final_logit_softcapping")
    config.save_pretrained(folder)
