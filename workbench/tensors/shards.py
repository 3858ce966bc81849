"""A model's folder: which files are its weights, and whether all of them are there."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.tensors.checkpoint import Checkpoint, past_limit
from workbench.tensors.sources import File, damaged

# In the order that `from_pretrained` looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
MAX_INDEX_BYTES = 100_000_000

_NUMBERED = re.compile(r"(.*-)([0-9]{1,6})(-of-0*([0-9]{1,5})\.\w+)")
Opener = Callable[[Path], Checkpoint]


def weight_map(index: Path) -> dict[str, str]:
    """Each tensor's name, and its shard's."""
    file = File(index)
    if file.size > MAX_INDEX_BYTES:
        raise past_limit(index, "100 MB in an index")
    try:
        content = json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        raise damaged(index, f"not JSON: {error}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        fix = "Give the model's folder, or the index of its shards."
        raise WorkbenchError("has no weight_map from tensors to files", where=index, fix=fix)
    for shard in set(shards.values()):
        is_name = shard.isprintable() and 0 < len(shard.encode()) < 256
        if not is_name or os.path.isabs(shard) or ".." in Path(shard).parts:
            raise damaged(index, f"weight_map names {shard[:200]!r}, which is not a file in its folder")
    return shards


def _join(folder: Path, names: Iterable[str], open_file: Opener, expected: dict[str, str]) -> Checkpoint:
    joined = Checkpoint(str(folder), "shards")
    paths = [folder / name for name in sorted(set(names))]
    held: dict[Path, set[str]] = {}
    for path in paths:
        if not path.exists():
            joined.missing.append(path)
            continue
        shard = open_file(path)
        held[path] = set(shard.tensors) | {finding.where for finding in shard.findings}
        for name, tensor in shard.tensors.items():
            if name in joined.tensors:
                joined.findings.append(Finding("error", name, "in more than one shard"))
            joined.add(name, tensor)
        joined.kind = f"{shard.kind}, {len(paths)} shard{'s' * (len(paths) > 1)}"
        joined.findings += shard.findings
        joined.checksums += shard.checksums
    by_shard = {shard: held.get(folder / shard) for shard in set(expected.values())}
    for name, shard_name in expected.items():
        if (found := by_shard[shard_name]) is not None and name not in found:
            joined.findings.append(Finding("error", name, f"in the index, but not in {shard_name}"))
    return joined


def read_index(index: Path, open_file: Opener) -> Checkpoint:
    expected = weight_map(index)
    return _join(index.parent, expected.values(), open_file, expected)


def _series(name: str) -> tuple[str, str, int, int] | None:
    """What `model-00001-of-00003.safetensors` has in common with its siblings."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], match[3], len(match[2]), int(match[4])) if match else None


def read_folder(folder: Path, open_file: Opener) -> Checkpoint:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    known = [name for name in WEIGHT_FILES if name in names]
    files = (
        known[:1]
        or [name for name in names if name.endswith((".safetensors.index.json", ".bin.index.json"))]
        or [name for name in names if name.endswith(".safetensors")]
        or [name for name in names if _series(name) and name.endswith(TORCH_SUFFIXES)]
        or [name for name in names if name.endswith(TORCH_SUFFIXES) and name != "training_args.bin"]
    )
    if not files:
        fix = "Give a folder with safetensors, torch or DeepSpeed files."
        raise WorkbenchError("holds no checkpoint", where=folder, fix=fix)
    if (series := _series(files[0])) and all(_series(name) == series for name in files):
        before, after, digits, total = series
        first = 0 if f"{before}{0:0{digits}}{after}" in files else 1
        numbered = [f"{before}{number:0{digits}}{after}" for number in range(first, first + total)]
        checkpoint = _join(folder, [*files, *numbered], open_file, {})
        checkpoint.findings.append(Finding("warning", str(folder), "the shards have no index"))
        return checkpoint
    if len(files) > 1:
        listed = ", ".join(files[:4]) + ", …" * (len(files) > 4)
        raise WorkbenchError(
            f"holds {len(files)} checkpoints: {listed}", where=folder, fix="Give one of them."
        )
    path = folder / files[0]
    checkpoint = read_index(path, open_file) if path.suffix == ".json" else open_file(path)
    if others := [name for name in known[1:] if "pytorch" not in name]:
        checkpoint.note(f"read {files[0]}; the folder also holds {', '.join(others)}")
    return checkpoint
