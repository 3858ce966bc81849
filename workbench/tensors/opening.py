"""Opens a file or folder with the reader that its content calls for."""

import re
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.tensors import shards
from workbench.tensors.checkpoint import Checkpoint, natural
from workbench.tensors.safetensors_file import read_safetensors
from workbench.tensors.sources import File, damaged

_RESAVE = "Load it in torch, if you trust it, and save it again."
_REFUSED_FILES = {
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": ("torch's pre-zip (legacy) format", _RESAVE),
    rb".{257}ustar": ("a tar archive, or torch's pre-zip (legacy) tar format", "Unpack it. " + _RESAVE),
    rb"\x80[\x02-\x05]": ("a bare pickle", "Save its tensors with torch.save or as safetensors."),
    rb"GGUF": ("a GGUF file", "Give the model that it was converted from."),
    rb"version https://git-lfs": ("a Git LFS pointer, not the weights", "Run `git lfs pull`."),
}
_REFUSED_FOLDERS = {
    "*.distcp": "a torch distributed checkpoint (DCP)",
    "mp_rank_*/*.pt": "a Megatron checkpoint (tensor or pipeline parallel)",
    "zero/*/fp32.pt": "a DeepSpeed universal checkpoint",
    "consolidated.01.pth": "a tensor parallel checkpoint",
}


def open_file(path: Path) -> Checkpoint:
    file = File(path)
    start = file.read(0, 512)
    if start.startswith(b"PK\3\4"):
        from workbench.tensors.torch_file import read_torch

        return read_torch(file)
    if start[4:9] != b"\0\0\0\0{":
        for magic, (what, fix) in _REFUSED_FILES.items():
            if re.match(magic, start, re.DOTALL):
                raise WorkbenchError(f"{what}, which wb does not read", where=path, fix=fix)
        if file.size < 10:
            raise damaged(path, f"truncated: it has only {file.size} bytes")
        if path.suffix != ".safetensors":
            fix = "Give a checkpoint, or its folder. If this is one, it is damaged."
            raise WorkbenchError("neither safetensors nor a torch zip", where=path, fix=fix)
    return read_safetensors(file)


def _deepspeed_folder(folder: Path) -> Path | None:
    """`folder` if it holds DeepSpeed's files, else the tag in it that `latest` names, else its last."""

    def is_tag(path: Path) -> bool:
        return any(path.glob("*_model_states.pt")) or any(path.glob("*_optim_states.pt"))

    if is_tag(folder):
        return folder
    if (latest := folder / "latest").is_file():
        name = File(latest).read(0, 200).decode(errors="replace").strip()
        if not name.isprintable() or not is_tag(folder / name):
            fix = "Give the folder of one step."
            raise WorkbenchError(f"names {name!r}, which holds no checkpoint", where=latest, fix=fix)
        return folder / name
    tags = [path for path in folder.glob("[!.]*/") if is_tag(path)]
    return max(tags, key=lambda path: natural(path.name), default=None)


def open_checkpoint(path: Path, state: str = "weights", *, or_weights: bool = False) -> Checkpoint:
    """The tensors of a file, an index of shards, a model's folder or a DeepSpeed checkpoint.

    Only the last has a `state` other than weights. With `or_weights`, the others give their weights.
    """
    if path.is_dir():
        has_model = state == "weights" and any((path / name).exists() for name in shards.WEIGHT_FILES)
        tag = None if has_model else _deepspeed_folder(path)
        for pattern, what in _REFUSED_FOLDERS.items():
            if not has_model and any((tag or path).glob(pattern)):
                fix = "Merge it into one model with the tool that wrote it."
                raise WorkbenchError(f"{what}, which wb does not read", where=tag or path, fix=fix)
        if tag:
            from workbench.tensors.zero import read_deepspeed

            return read_deepspeed(tag, state)
    if state != "weights" and not or_weights:
        fix = "Give a run or a DeepSpeed checkpoint's folder, or leave out --state."
        raise WorkbenchError(f"not a DeepSpeed checkpoint, so it has no {state}", where=path, fix=fix)
    if path.is_dir():
        return shards.read_folder(path, open_file)
    return shards.read_index(path, open_file) if path.suffix == ".json" else open_file(path)
