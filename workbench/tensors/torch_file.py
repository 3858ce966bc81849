"""torch's zip format: a pickle, and one uncompressed member for each storage."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.errors import WorkbenchError
from workbench.tensors import pickles
from workbench.tensors.checkpoint import Checkpoint, Checksum, Tensor, past_limit
from workbench.tensors.nesting import leaves
from workbench.tensors.sources import File, damaged
from workbench.tensors.torch_objects import BUILDERS, Storage

MAX_PICKLE_BYTES = 256 << 20
# Views can repeat a storage without end, so a small file could take for ever to read.
MAX_VIEWED_PER_BYTE, MAX_VIEWED_EXTRA = 16, 1 << 30

# What a damaged zip or pickle makes its readers raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, EOFError)
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True)
class Archive:
    content: Any
    checksums: list[Checksum]


def _data_offset(file: File, member: zipfile.ZipInfo) -> int:
    if member.compress_type != zipfile.ZIP_STORED:
        fix = "Load it in torch and save it again."
        raise WorkbenchError("a compressed zip, which torch.save never writes", where=file.path, fix=fix)
    if not 0 <= member.header_offset <= file.size - _LOCAL_HEADER.size:
        raise ValueError(f"{member.filename} lies outside the file")
    magic, name, extra = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
    offset = member.header_offset + _LOCAL_HEADER.size + name + extra
    if (
        magic != b"PK\3\4"
        or member.file_size != member.compress_size
        or offset + member.file_size > file.size
    ):
        raise ValueError(f"{member.filename} is not where the zip's directory says")
    return offset


def _load(file: File, members: dict[str, zipfile.ZipInfo]) -> Archive:
    storages: dict[str, Checksum] = {}

    def read(name: str) -> bytes:
        member = members[name]
        if member.file_size > MAX_PICKLE_BYTES:
            raise past_limit(file.path, "256 MiB in a pickle")
        data = file.read(_data_offset(file, member), member.file_size)
        if member.CRC and zlib.crc32(data) != member.CRC:  # torch can be told to leave them at zero
            raise ValueError(f"{name} fails its checksum")
        return data

    def storage(reference: Any) -> Storage:
        _, kind, key, *_ = reference
        if not isinstance(key, str) or (member := members.get("data/" + key[:200])) is None:
            raise ValueError("a tensor's data is missing from the zip")
        if key not in storages:
            storages[key] = Checksum(file, _data_offset(file, member), member.file_size, member.CRC)
        return Storage(kind.text, file, storages[key].offset, member.file_size)

    if "data.pkl" not in members:
        fix = "Give a file that torch.save wrote."
        raise WorkbenchError("a zip with no data.pkl, so not a torch checkpoint", where=file.path, fix=fix)
    if "byteorder" in members and read("byteorder") != b"little":
        fix = "Load it in torch on this machine and save it again."
        raise WorkbenchError("saved on a big-endian machine", where=file.path, fix=fix)
    content = pickles.load(read("data.pkl"), BUILDERS, storage)
    return Archive(content, [checksum for checksum in storages.values() if checksum.crc])


def load_archive(file: File) -> Archive:
    try:
        with zipfile.ZipFile(file.path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except (zipfile.BadZipFile, *MALFORMED):
        raise damaged(file.path, "truncated or corrupt: the zip's directory cannot be read") from None
    try:
        return _load(file, members)
    except pickles.TooLongError:
        raise past_limit(file.path, f"{pickles.MAX_OPERATIONS:,} operations in a pickle") from None
    except MALFORMED as error:
        cause = str(error)[:200] if type(error) is ValueError else "its pickle is malformed"
        raise damaged(file.path, f"corrupt: {cause}") from None


def add_tensors(checkpoint: Checkpoint, content: Any) -> None:
    for name, leaf in leaves(content, checkpoint.where):
        if isinstance(leaf, Tensor):
            checkpoint.add(name, leaf)
        elif isinstance(leaf, pickles.Unknown):
            checkpoint.skip(name, leaf.what)
        elif isinstance(leaf, Storage):
            checkpoint.skip(name, "a bare storage")
        elif not leaf.text.startswith("torch."):  # a dtype among the settings is not worth a warning
            checkpoint.skip(name, leaf.text)


def refuse_endless_views(checkpoint: Checkpoint, stored_bytes: int) -> None:
    viewed = {tensor.identity(): tensor.count for tensor in checkpoint.tensors.values()}
    if sum(viewed.values()) > MAX_VIEWED_PER_BYTE * stored_bytes + MAX_VIEWED_EXTRA:
        raise past_limit(checkpoint.where, f"{MAX_VIEWED_PER_BYTE} viewed elements for each stored byte")


def read_torch(file: File) -> Checkpoint:
    archive = load_archive(file)
    checkpoint = Checkpoint(str(file.path), "torch", checksums=archive.checksums)
    add_tensors(checkpoint, archive.content)
    refuse_endless_views(checkpoint, file.size)
    if isinstance(archive.content, dict) and "ds_version" in archive.content:
        checkpoint.note("this is one file of a DeepSpeed checkpoint: give its folder to join the shards")
    return checkpoint


def verify(checksums: Sequence[Checksum], progress: Callable[[int, int], None]) -> None:
    """Finds a flipped bit in the tensors' own bytes, which torch.load does not."""
    done, total = 0, sum(checksum.size for checksum in checksums)
    for checksum in checksums:
        crc, end = 0, checksum.offset + checksum.size
        for offset in range(checksum.offset, end, 1 << 20):
            data = checksum.file.read(offset, min(1 << 20, end - offset))
            crc, done = zlib.crc32(data, crc), done + len(data)
            progress(done, total)
        if crc != checksum.crc:
            cause = f"corrupt: bytes {checksum.offset:,} to {end:,} fail their checksum"
            raise damaged(checksum.file.path, cause)
