"""Writes the benchmark's files so that a failed write leaves the earlier file whole."""

import errno
import os
import shutil
import tempfile
import uuid
from pathlib import Path


def require_writable(path: Path) -> None:
    """Raises the OSError that `write` would, and changes nothing."""
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if not _is_stream(path):
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


def write(path: Path, content: bytes) -> None:
    """Writes a temporary file and renames it. A link stays a link, and a file keeps its permissions."""
    if _is_stream(path):
        path.write_bytes(content)
        return
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".moesaic-{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Some file systems report a full disk only now.
        if destination.exists():
            shutil.copymode(destination, temporary)
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device has no earlier content to keep, and must not be replaced with a file."""
    return path.exists() and not path.is_file()
