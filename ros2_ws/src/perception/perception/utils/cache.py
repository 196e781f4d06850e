"""Cache files with checksums, so that a truncated or corrupt one is rebuilt."""

import fcntl
import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from perception.utils.files import attribute_write_errors, write_atomically

CHECKSUM_SUFFIX = ".sha256"


def compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def ensure_cache_entry(paths: Sequence[Path], build: Callable[..., object]) -> None:
    """Call `build` with a temporary path for each of `paths`, unless all match their checksums.

    Processes that need the same entry wait for each other, so it is built once.
    """
    checksum_path = paths[0].with_name(paths[0].name + CHECKSUM_SUFFIX)
    with attribute_write_errors(paths[0]), checksum_path.open("a+b") as checksum_file:
        fcntl.flock(checksum_file, fcntl.LOCK_EX)
        checksum_file.seek(0)
        if all(map(Path.exists, paths)) and checksum_file.read() == _join_checksums(paths):
            return
        with ExitStack() as stack:
            build(*[stack.enter_context(write_atomically(path, is_locked=True)) for path in paths])
        checksum_file.truncate(0)
        checksum_file.write(_join_checksums(paths))


def _join_checksums(paths: Sequence[Path]) -> bytes:
    return b" ".join(map(compute_checksum, paths))


def write_with_checksum(path: Path, content: bytes | memoryview, is_locked: bool = False) -> None:
    """Write the checksum and `content` as one file, for an entry that is updated repeatedly."""
    with write_atomically(path, is_locked) as temporary_path, temporary_path.open("wb") as file:
        file.write(hashlib.sha256(content).digest())
        file.write(content)


def read_with_checksum(path: Path) -> bytes | None:
    """Return what `write_with_checksum` wrote, or None if `path` is absent or corrupt."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        checksum, content = file.read(hashlib.sha256().digest_size), file.read()
    return content if hashlib.sha256(content).digest() == checksum else None
