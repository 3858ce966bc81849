"""The reader for the zip that `torch.save` writes. Its members are uncompressed, and lie in one folder:

    NAME/data.pkl   the saved object, in which each tensor refers to a storage by its key
    NAME/data/KEY   one storage: the raw elements that one or more tensors view
    NAME/byteorder  `little` or `big`

Since nothing is compressed, a tensor is read straight from its place in the zip.
"""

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
from workbench.tensors.sources import File, MalformedError, damaged
from workbench.tensors.torch_objects import BUILDERS, Storage

MAX_PICKLE_BYTES = 256 << 20
# A broadcast view repeats its storage any number of times, so a small file could take for ever to read. The
# tensors may have this many elements for each byte of the file, and MAX_VIEWED_EXTRA elements more.
MAX_VIEWED_PER_BYTE = 16
MAX_VIEWED_EXTRA = 1 << 30

CONTENT_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, EOFError)
"""What code runs into when a zip, a pickle or the unpickled content is not as it expects."""

# The 30 bytes before each member: a magic number, 22 bytes that the zip's directory repeats, and the lengths
# of the name and of the extra field. Those two follow, and then the member's data.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_VERIFY_BYTES = 1 << 20


@dataclass(frozen=True)
class Archive:
    """What a torch zip holds."""

    content: Any
    """The saved object, with a `Tensor` for each tensor, and an `Unknown` for what is not rebuilt."""
    checksums: list[Checksum]
    """One for each storage, unless torch was told to leave them out."""


def _data_offset(file: File, member: zipfile.ZipInfo) -> int:
    """Return where a member's data begins in the zip, having checked that all of it is there."""
    if member.compress_type != zipfile.ZIP_STORED:
        fix = "Load it in torch and save it again."
        raise WorkbenchError("a compressed zip, which torch.save never writes", where=file.path, fix=fix)
    if not 0 <= member.header_offset <= file.size - _LOCAL_HEADER.size:
        raise MalformedError(f"{member.filename} lies outside the file")
    header = file.read(member.header_offset, _LOCAL_HEADER.size)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    offset = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    if (
        magic != b"PK\3\4"
        or member.file_size != member.compress_size
        or offset + member.file_size > file.size
    ):
        raise MalformedError(f"{member.filename} is not where the zip's directory says")
    return offset


def _unpickle(file: File, members: dict[str, zipfile.ZipInfo]) -> Archive:
    storages: dict[str, Checksum] = {}

    def read(name: str) -> bytes:
        member = members[name]
        if member.file_size > MAX_PICKLE_BYTES:
            raise past_limit(file.path, "256 MiB in a pickle")
        data = file.read(_data_offset(file, member), member.file_size)
        if member.CRC and zlib.crc32(data) != member.CRC:  # torch can be told to write 0 for a CRC
            raise MalformedError(f"{name} fails its checksum")
        return data

    def find_storage(persistent_id: Any) -> Storage:
        _, storage_class, key, *_ = persistent_id  # ("storage", class, key, device, number of elements)
        member = members.get("data/" + key[:200]) if isinstance(key, str) else None
        if member is None:
            raise MalformedError("a tensor's data is missing from the zip")
        if key not in storages:
            storages[key] = Checksum(file, _data_offset(file, member), member.file_size, member.CRC)
        return Storage(storage_class.name, file, storages[key].offset, member.file_size)

    if "data.pkl" not in members:
        fix = "Give a file that torch.save wrote."
        raise WorkbenchError("a zip with no data.pkl, so not a torch checkpoint", where=file.path, fix=fix)
    if "byteorder" in members and read("byteorder") != b"little":
        fix = "Load it in torch on this machine and save it again."
        raise WorkbenchError("saved on a big-endian machine", where=file.path, fix=fix)
    content = pickles.load(read("data.pkl"), BUILDERS, find_storage)
    return Archive(content, [checksum for checksum in storages.values() if checksum.crc])


def load_archive(file: File) -> Archive:
    """Unpickle a torch zip, without reading its tensors' values or running anything that it names."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except (zipfile.BadZipFile, *CONTENT_ERRORS):
        raise damaged(file.path, "truncated or corrupt: the zip's directory cannot be read") from None
    try:
        return _unpickle(file, members)
    except pickles.TooLongError:
        raise past_limit(file.path, f"{pickles.MAX_OPERATIONS:,} operations in a pickle") from None
    except MalformedError as error:
        raise damaged(file.path, f"corrupt: {str(error)[:200]}") from None
    except CONTENT_ERRORS:
        raise damaged(file.path, "corrupt: its pickle is malformed") from None


def add_tensors(checkpoint: Checkpoint, content: Any) -> None:
    """Add the tensors in an archive's content under dotted names, and list the other objects as skipped."""
    for name, leaf in leaves(content, checkpoint.where):
        if isinstance(leaf, Tensor):
            checkpoint.add(name, leaf)
        elif isinstance(leaf, pickles.Unknown):
            checkpoint.skip(name, leaf.what)
        elif isinstance(leaf, Storage):
            checkpoint.skip(name, "a bare storage")
        elif not leaf.name.startswith("torch."):  # a `Global`; a saved torch.float16 is not worth a warning
            checkpoint.skip(name, leaf.name)


def refuse_endless_views(checkpoint: Checkpoint, stored_bytes: int) -> None:
    """Refuse a checkpoint whose tensors have far more elements than its files have bytes."""
    viewed = {tensor.identity(): tensor.count for tensor in checkpoint.tensors.values()}
    if sum(viewed.values()) > MAX_VIEWED_PER_BYTE * stored_bytes + MAX_VIEWED_EXTRA:
        raise past_limit(checkpoint.where, f"{MAX_VIEWED_PER_BYTE} viewed elements for each stored byte")


def read_torch(file: File) -> Checkpoint:
    """Open a torch zip as a checkpoint of all the tensors in it, however they are nested."""
    archive = load_archive(file)
    checkpoint = Checkpoint(str(file.path), "torch", checksums=archive.checksums)
    add_tensors(checkpoint, archive.content)
    refuse_endless_views(checkpoint, file.size)
    if isinstance(archive.content, dict) and "ds_version" in archive.content:
        message = "this is one file of a DeepSpeed checkpoint: give its folder to join the shards"
        checkpoint.note(message, code="deepspeed-file")
    return checkpoint


def verify(checksums: Sequence[Checksum], progress: Callable[[int, int], None]) -> None:
    """Check the storages against their CRC-32s. This finds a flipped bit, which `torch.load` does not.

    `progress` is called with the bytes read so far and the bytes in all.
    """
    total = sum(checksum.size for checksum in checksums)
    done = 0
    for checksum in checksums:
        end = checksum.offset + checksum.size
        crc = 0
        for offset in range(checksum.offset, end, _VERIFY_BYTES):
            data = checksum.file.read(offset, min(_VERIFY_BYTES, end - offset))
            crc = zlib.crc32(data, crc)
            done += len(data)
            progress(done, total)
        if crc != checksum.crc:
            cause = f"corrupt: bytes {checksum.offset:,} to {end:,} fail their checksum"
            raise damaged(checksum.file.path, cause)
