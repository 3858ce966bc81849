"""Writes and reads what pruning keeps of a DeepSpeed checkpoint: its master weights, in one safetensors file.

The tensors keep the checkpoint's names and bits, so whatever loads a checkpoint loads the same model from it.
A tied weight is stored once, and the header's metadata lists its other names.
"""

import json
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError
from workbench.tensors.checkpoint import Checkpoint, Tensor
from workbench.tensors.safetensors_file import DTYPE_NAMES, read_safetensors
from workbench.tensors.sources import File, damaged

MASTERS_FILE = "wb-masters.safetensors"
COPY_ELEMENTS = 1 << 22
"""How many elements are in memory at a time. The safetensors library would need the whole model there."""

_CODE_OF_DTYPE = {name: code for code, name in DTYPE_NAMES.items()}


def _header(tensors: dict[str, Tensor]) -> tuple[bytes, list[Tensor]]:
    """Return the file's beginning, and the tensors whose elements follow it, in order."""
    entries: dict[str, object] = {}
    stored = []
    first_names: dict[object, str] = {}
    tied = {}
    offset = 0
    for name, tensor in tensors.items():
        first = first_names.setdefault((tensor.source, tensor.shape, tensor.element.name), name)
        if first != name:
            tied[name] = first
            continue
        end = offset + tensor.count * tensor.element.stored.itemsize
        dtype = _CODE_OF_DTYPE[tensor.element.name]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        stored.append(tensor)
        offset = end
    text = json.dumps({"__metadata__": {"format": "pt", "tied": json.dumps(tied)}, **entries}).encode()
    text += b" " * (-len(text) % 8)  # so that the elements are aligned
    return len(text).to_bytes(8, "little") + text, stored


def masters_size(checkpoint: Checkpoint) -> int:
    """Return the bytes that `write_masters` writes."""
    header, stored = _header(checkpoint.tensors)
    return len(header) + sum(tensor.count * tensor.element.stored.itemsize for tensor in stored)


def write_masters(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the checkpoint's tensors into `folder`."""
    header, stored = _header(checkpoint.tensors)
    with (folder / MASTERS_FILE).open("wb") as file:
        file.write(header)
        for tensor in stored:
            for start in range(0, tensor.count, COPY_ELEMENTS):
                elements = np.empty(min(COPY_ELEMENTS, tensor.count - start), tensor.element.stored)
                tensor.source.fill(start, elements)
                file.write(elements.data)


def read_masters(folder: Path, state: str) -> Checkpoint:
    """Open what `write_masters` wrote. The masters serve as the `weights` too."""
    if state not in ("weights", "master"):
        message = f"this checkpoint was pruned to its weights, so it has no {state}"
        raise WorkbenchError(message, where=folder, fix="Leave out --state.")
    file = File(folder / MASTERS_FILE)
    checkpoint = read_safetensors(file)
    header = json.loads(file.read(8, int.from_bytes(file.read(0, 8), "little")))
    try:
        for name, first in json.loads(header["__metadata__"]["tied"]).items():
            checkpoint.add(name, checkpoint.tensors[first])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(file.path, "its header does not say which weights are tied") from None
    checkpoint.where, checkpoint.kind, checkpoint.state = str(folder), "pruned checkpoint, master", state
    return checkpoint
