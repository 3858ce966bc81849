"""Tells one set of weights from another of the same shape, without reading all of it."""

from hashlib import sha256
from pathlib import Path

# Runs store the digest, so a change to these would make every stored run's models look edited.
BLOCKS_PER_FILE = 256
BLOCK_BYTES = 4096


def weights_digest(model: str) -> str | None:
    """Hash blocks that are spread evenly over each of the model's weight files.

    Return None for a Hugging Face name, and for a folder with no such file.
    """
    folder = Path(model)
    if not folder.is_absolute():
        return None
    candidates = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))
    files = [path for path in candidates if path.is_file()]
    if not files:
        return None
    digest = sha256()
    for path in files:
        last_offset = max(path.stat().st_size - BLOCK_BYTES, 0)
        with path.open("rb") as file:
            for block in range(BLOCKS_PER_FILE):
                file.seek(last_offset * block // (BLOCKS_PER_FILE - 1))
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()
