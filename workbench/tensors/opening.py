"""Opens a file or folder with the reader for its format. If wb knows but cannot read a format, it says so."""

import re
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.tensors import shards
from workbench.tensors.checkpoint import Checkpoint, natural_key
from workbench.tensors.masters_file import MASTERS_FILE, read_masters
from workbench.tensors.safetensors_file import read_safetensors
from workbench.tensors.sources import File, damaged

_RESAVE = "Load it in torch, if you trust it, and save it again."
# By a pattern for the file's first bytes: what the file is, and the fix.
_REFUSED_FILES = {
    # A pickle, with or without a frame, that begins with torch's magic number.
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": ("torch's pre-zip (legacy) format", _RESAVE),
    rb".{257}ustar": ("a tar archive, or torch's pre-zip (legacy) tar format", "Unpack it. " + _RESAVE),
    rb"\x80[\x02-\x05]": ("a bare pickle", "Save its tensors with torch.save or as safetensors."),
    rb"GGUF": ("a GGUF file", "Give the model that it was converted from."),
    rb"version https://git-lfs": ("a Git LFS pointer, not the weights", "Run `git lfs pull`."),
}
# By a glob for files that only a folder of that format holds: what the folder is.
_REFUSED_FOLDERS = {
    "*.distcp": "a torch distributed checkpoint (DCP)",
    "mp_rank_*/*.pt": "a Megatron checkpoint (tensor or pipeline parallel)",
    "zero/*/fp32.pt": "a DeepSpeed universal checkpoint",
    "consolidated.01.pth": "a tensor parallel checkpoint",
}


def open_file(path: Path) -> Checkpoint:
    """Open one safetensors file or torch zip. Its first bytes tell which it is."""
    file = File(path)
    start = file.read(0, 512)
    if start.startswith(b"PK\3\4"):
        from workbench.tensors.torch_file import read_torch

        return read_torch(file)
    # safetensors has no magic number. It begins with a 64-bit length, whose upper half is zero, and a `{`.
    if start[4:9] == b"\0\0\0\0{":
        return read_safetensors(file)
    for magic, (what, fix) in _REFUSED_FILES.items():
        if re.match(magic, start, re.DOTALL):
            raise WorkbenchError(f"{what}, which wb does not read", where=path, fix=fix)
    if file.size < 10:
        raise damaged(path, f"truncated: it has only {file.size} bytes")
    if path.suffix != ".safetensors":
        fix = "Give a checkpoint, or its folder. If this is one, it is damaged."
        raise WorkbenchError("neither safetensors nor a torch zip", where=path, fix=fix)
    return read_safetensors(file)  # it says what is wrong with the header


def _is_tag(folder: Path) -> bool:
    """Tell whether `folder` holds the files of one DeepSpeed save. DeepSpeed calls its name a tag."""
    return any(folder.glob("*_model_states.pt")) or any(folder.glob("*_optim_states.pt"))


def _find_tag(folder: Path) -> Path | None:
    """Find the folder of one DeepSpeed save: `folder` itself, or else one of its subfolders.

    That is the subfolder which DeepSpeed's file `latest` names. Without that file it is the last by name,
    with numbers compared as numbers: `step-10` follows `step-9`.
    """
    if _is_tag(folder):
        return folder
    latest = folder / "latest"
    if latest.is_file():
        name = File(latest).read(0, 200).decode(errors="replace").strip()
        if not name.isprintable() or not _is_tag(folder / name):
            fix = "Give the folder of one step."
            raise WorkbenchError(f"names {name!r}, which holds no checkpoint", where=latest, fix=fix)
        return folder / name
    tags = [path for path in folder.glob("[!.]*/") if _is_tag(path)]
    return max(tags, key=lambda path: natural_key(path.name), default=None)


def _refuse_other_layouts(folder: Path) -> None:
    for pattern, what in _REFUSED_FOLDERS.items():
        if any(folder.glob(pattern)):
            fix = "Merge it into one model with the tool that wrote it."
            raise WorkbenchError(f"{what}, which wb does not read", where=folder, fix=fix)


def open_checkpoint(path: Path, state: str = "weights", *, or_weights: bool = False) -> Checkpoint:
    """Open a file, an index of shards, a model's folder or a DeepSpeed checkpoint. Read only the headers.

    Only a DeepSpeed checkpoint has a `state` other than `weights`: `master`, `exp_avg` or `exp_avg_sq`. The
    others are refused if such a state is asked for, unless `or_weights` lets them give their weights instead.
    """
    if path.is_dir():
        if (path / MASTERS_FILE).is_file():
            return read_masters(path, state)
        # A folder can hold both a model and DeepSpeed's files. The model then gives the weights.
        is_model = state == "weights" and any((path / name).exists() for name in shards.WEIGHT_FILES)
        if not is_model:
            tag = _find_tag(path)
            _refuse_other_layouts(tag or path)
            if tag:
                from workbench.tensors.zero import read_deepspeed

                return read_deepspeed(tag, state)
    if state != "weights" and not or_weights:
        fix = "Give a run or a DeepSpeed checkpoint's folder, or leave out --state."
        raise WorkbenchError(f"not a DeepSpeed checkpoint, so it has no {state}", where=path, fix=fix)
    if path.is_dir():
        return shards.read_folder(path, open_file)
    if path.suffix == ".json":
        return shards.read_index(path, open_file)
    return open_file(path)
