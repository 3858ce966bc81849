"""The reader for a Hugging Face model's folder: which files are its weights, and whether all are there.

A large model is saved as shards, such as `model-00001-of-00003.safetensors`, with a JSON index whose
`weight_map` says which shard holds each tensor.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.tensors.checkpoint import Checkpoint, past_limit
from workbench.tensors.sources import File, damaged

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
"""The names of a model's weights or their index, in the order in which `from_pretrained` looks for them."""
TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
MAX_INDEX_BYTES = 100_000_000

Opener = Callable[[Path], Checkpoint]
"""A function that opens one file, whatever its format."""

_NUMBERED = re.compile(r"(?P<before>.*-)(?P<number>[0-9]{1,6})(?P<after>-of-0*(?P<total>[0-9]{1,5})\.\w+)")


class _Series(NamedTuple):
    """What a name such as `model-00001-of-00003.safetensors` has in common with its siblings."""

    before: str
    after: str
    digits: int
    total: int

    @classmethod
    def of(cls, name: str) -> "_Series | None":
        match = _NUMBERED.fullmatch(name)
        if match is None:
            return None
        return cls(match["before"], match["after"], len(match["number"]), int(match["total"]))

    def name(self, number: int) -> str:
        return f"{self.before}{number:0{self.digits}}{self.after}"


def weight_map(index: Path) -> dict[str, str]:
    """Read an index of shards, and return each tensor's file name. Refuse a name outside the folder."""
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


def _join(folder: Path, file_names: Iterable[str], open_file: Opener, indexed: dict[str, str]) -> Checkpoint:
    """Open shards as one checkpoint, and check them against `indexed`, the weight map if there is one."""
    joined = Checkpoint(str(folder), "shards")
    paths = [folder / name for name in sorted(set(file_names))]
    noun = "shard" if len(paths) == 1 else "shards"
    names_in: dict[Path, set[str]] = {}
    for path in paths:
        if not path.exists():
            joined.missing.append(path)
            continue
        shard = open_file(path)
        skipped = {finding.where for finding in shard.findings}
        names_in[path] = set(shard.tensors) | skipped
        for name, tensor in shard.tensors.items():
            if name in joined.tensors:
                joined.findings.append(Finding("error", name, "in more than one shard", code="duplicate"))
            joined.add(name, tensor)
        joined.kind = f"{shard.kind}, {len(paths)} {noun}"
        joined.findings += shard.findings
        joined.checksums += shard.checksums

    # Making a path for each of 100,000 tensors would be slow, so one is made for each shard.
    names_by_file = {file_name: names_in.get(folder / file_name) for file_name in set(indexed.values())}
    for name, file_name in indexed.items():
        names = names_by_file[file_name]
        if names is not None and name not in names:  # None: the whole shard is reported as missing
            message = f"in the index, but not in {file_name}"
            joined.findings.append(Finding("error", name, message, code=f"not-in-shard:{file_name}"))
    return joined


def read_index(index: Path, open_file: Opener) -> Checkpoint:
    """Open the shards that an index lists, as one checkpoint."""
    indexed = weight_map(index)
    return _join(index.parent, indexed.values(), open_file, indexed)


def _likeliest_files(names: list[str]) -> list[str]:
    """Pick the files that may be the weights, in a folder that has none of WEIGHT_FILES."""
    indexes = [name for name in names if name.endswith((".safetensors.index.json", ".bin.index.json"))]
    safetensors = [name for name in names if name.endswith(".safetensors")]
    torch_files = [name for name in names if name.endswith(TORCH_SUFFIXES) and name != "training_args.bin"]
    torch_shards = [name for name in torch_files if _Series.of(name)]
    return indexes or safetensors or torch_shards or torch_files


def read_folder(folder: Path, open_file: Opener) -> Checkpoint:
    """Open the weights that `from_pretrained` would load from a folder, or else its only checkpoint."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    standard = [name for name in WEIGHT_FILES if name in names]
    files = standard[:1] or _likeliest_files(names)
    if not files:
        fix = "Give a folder with safetensors, torch or DeepSpeed files."
        raise WorkbenchError("holds no checkpoint", where=folder, fix=fix)

    series = _Series.of(files[0])
    if series and all(_Series.of(name) == series for name in files):
        # There is no index, but the names tell which shards there should be.
        first = 0 if series.name(0) in files else 1
        expected = [series.name(number) for number in range(first, first + series.total)]
        checkpoint = _join(folder, [*files, *expected], open_file, {})
        no_index = Finding("warning", str(folder), "the shards have no index", code="no-index")
        checkpoint.findings.append(no_index)
        return checkpoint
    if len(files) > 1:
        listed = ", ".join(files[:4])
        if len(files) > 4:
            listed += ", …"
        raise WorkbenchError(
            f"holds {len(files)} checkpoints: {listed}", where=folder, fix="Give one of them."
        )

    path = folder / files[0]
    checkpoint = read_index(path, open_file) if path.suffix == ".json" else open_file(path)
    # pytorch_model.bin beside safetensors is the usual second copy of the same weights, and worth no note.
    unread = [name for name in standard[1:] if "pytorch" not in name]
    if unread:
        checkpoint.note(f"read {files[0]}; the folder also holds {', '.join(unread)}", code="unread-files")
    return checkpoint
