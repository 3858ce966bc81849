"""Writes files so that a crash never leaves half of one, and reads the small files that people write."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.findings import Place

MAX_SETTINGS_BYTES = 1 << 20


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or a folder, that becomes `target` if the block succeeds.

    That guards against a killed process. To survive a power cut too, the block has to `sync` what it wrote.
    """
    temporary = temporary_beside(target)
    try:
        yield temporary
        temporary.replace(target)
    finally:
        remove(temporary)


def temporary_beside(target: Path) -> Path:
    """Return an unused hidden name next to `target`. A rename is atomic only within one file system."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, which is deleted afterwards even if this process is killed.

    No process can clean up after its own SIGKILL, which is what running out of memory brings. So a shell in
    a session of its own waits on a pipe from this process, and deletes the folder when the pipe closes.
    """
    folder = temporary_beside(parent / "wb")
    command = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; command -p rm -rf -- "$0"', str(folder)]
    silent = subprocess.DEVNULL
    shell = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    )
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        shell.communicate(b"\n")  # a line does as well, and a forked child may be holding the pipe open


def remove(path: Path) -> None:
    """Delete a file, a link or a folder with its contents, if it exists."""
    shutil.rmtree(path, ignore_errors=True)
    if not path.is_dir():
        path.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Wait until these files, or the names in these folders, would survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, keeping the permissions of any file that it replaces."""
    path = path.resolve()  # so that a symbolic link is written through, and not replaced
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        if path.exists():
            shutil.copymode(path, temporary)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def read_settings_text(path: Path) -> str:
    """Read a small UTF-8 file that a person wrote, such as wb.yaml or a template, keeping line endings."""
    with path.open("rb") as file:
        content = file.read(MAX_SETTINGS_BYTES + 1)
    if len(content) > MAX_SETTINGS_BYTES:
        raise WorkbenchError("larger than the limit of 1 MiB", where=path, fix="Is it the right file?")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise WorkbenchError(
            "not UTF-8", where=Place(file=str(path), line=line), fix="Save the file as UTF-8."
        ) from None
