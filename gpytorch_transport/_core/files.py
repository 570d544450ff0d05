"""Files of tensors and primitive values, which are written atomically and read without running code."""

import os
import secrets
import stat
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

PathLike = str | os.PathLike

_SUFFIX_LENGTH = 32
_SUFFIX_MARKER = b"gptrsp".hex()
_ZIP_DIRECTORY_FLAG = 0x10
_ZIP_SIGNATURE = b"PK\x03\x04"
# The value of "kind" comes first in the first entry of the archive, so it lies within this many bytes.
_HEADER_BYTES = 192


def write_archive(content: dict[str, Any], path: PathLike) -> None:
    """Write ``content`` to ``path`` atomically, so that a killed process or a full disk leaves the old file.

    Raises:
        OSError: If the parent directory is missing, or ``path`` is read-only or is not a regular file.
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"{path} cannot be written, because the directory {path.parent} does not exist. Create it."
        )
    # Renaming would silently replace a device, a pipe or a read-only file.
    if path.exists() and not path.is_file():
        error_type = IsADirectoryError if path.is_dir() else OSError
        raise error_type(f"{path} exists, and is not a file. Pass the path of a regular file.")
    if path.exists() and not path.stat().st_mode & 0o222:
        raise PermissionError(f"{path} is read-only. Make it writable, or pass another path.")
    prefix = f".{path.name[:40]}."
    while not _replace_atomically(content, path, path.with_name(prefix + _create_suffix())):
        pass
    _remove_temporary_files(path.parent, prefix)


def _remove_temporary_files(directory: Path, prefix: str) -> None:
    """Remove the temporary files with ``prefix``, and those of killed processes. They hold training data."""
    for file in directory.glob(".*." + "[0-9a-f]" * _SUFFIX_LENGTH):
        if file.name[:-_SUFFIX_LENGTH] == prefix or _is_orphaned(file.name[-_SUFFIX_LENGTH:]):
            with suppress(FileNotFoundError, PermissionError):  # Another process has renamed it, or owns it.
                file.unlink()


def _create_suffix() -> str:
    """Create hexadecimal digits: 12 for the package's marker, 8 for the process ID and 12 random ones."""
    return f"{_SUFFIX_MARKER}{os.getpid():08x}{secrets.token_hex(6)}"


def _is_orphaned(suffix: str) -> bool:
    """Return whether :func:`_create_suffix` created ``suffix`` in a process that has exited."""
    return suffix.startswith(_SUFFIX_MARKER) and not psutil.pid_exists(int(suffix[12:20], 16))


def _replace_atomically(content: dict[str, Any], path: Path, temporary_file: Path) -> bool:
    """Write ``temporary_file`` and rename it to ``path``.

    Returns:
        False if a concurrent :func:`write_archive` removed ``temporary_file`` before it was renamed.
    """
    try:
        with temporary_file.open("xb") as file:
            if path.exists():
                # Keep the permissions, which may protect the training data in the file.
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            temporary_file.replace(path)
            return True
        return False
    finally:
        temporary_file.unlink(missing_ok=True)


def has_archive_header(path: PathLike, kind: str) -> bool:
    """Return whether ``path`` starts like an archive of this ``kind``, or is truncated before its kind."""
    with Path(path).open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if not _ZIP_SIGNATURE.startswith(header[: len(_ZIP_SIGNATURE)]):
        return False
    return kind.encode() in header or (len(header) < _HEADER_BYTES and not zipfile.is_zipfile(path))


def read_archive(path: PathLike, kind: str) -> dict[str, Any]:
    """Read the content that :func:`write_archive` wrote, with its tensors on the CPU.

    Raises:
        ValueError: If the file is truncated or damaged, or its entry ``"kind"`` differs from ``kind``.
    """
    with Path(path).open("rb") as file:
        try:
            _verify_archive(zipfile.ZipFile(file))
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:
            raise ValueError(f"{path} is truncated, damaged, or not a {kind}.") from error
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise ValueError(f"{path} is not a {kind}.")
    return content


def _verify_archive(archive: zipfile.ZipFile) -> None:
    """Raise ``BadZipFile`` for damage that ``torch.load`` does not detect.

    Torch ignores the checksums, and reads an entry that is flagged as a directory as uninitialized memory.
    """
    entries = archive.infolist()
    if any(entry.external_attr & _ZIP_DIRECTORY_FLAG for entry in entries):
        raise zipfile.BadZipFile("An entry is flagged as a directory")
    # All checksums are zero if the writer disabled them with `torch.serialization.set_crc32_options`.
    if any(entry.CRC for entry in entries) and (damaged_name := archive.testzip()):
        raise zipfile.BadZipFile(f"Bad checksum of {damaged_name}")
