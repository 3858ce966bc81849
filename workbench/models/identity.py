"""Tells one set of weights from another of the same shape, without reading them whole."""

from hashlib import sha256
from pathlib import Path

BLOCKS, BLOCK_BYTES = 256, 4096


def weights_digest(model: str) -> str | None:
    """Of blocks spread evenly over each weights file. None for a Hugging Face name, or with no such file."""
    folder, digest = Path(model), sha256()
    if not folder.is_absolute():
        return None
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))
    for path in (files := [path for path in files if path.is_file()]):
        last = max(path.stat().st_size - BLOCK_BYTES, 0)
        with path.open("rb") as file:
            for block in range(BLOCKS):
                file.seek(last * block // (BLOCKS - 1))
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest() if files else None
