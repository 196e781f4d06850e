"""Resource, cache and state paths, and atomic writes."""

import errno
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perception.errors import PerceptionError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_resource_path(name: str) -> Path:
    """A path under `launch/` or `models/`, in a checkout, a wheel or a colcon install."""
    roots = [
        root
        for parent in (*Path(__file__).resolve().parents, Path(sys.prefix))
        for root in (parent, parent / "share" / "perception")
    ]
    return next(root for root in roots if (root / "launch" / "bringup.launch.py").exists()) / name


def get_cache_directory(name: str) -> Path:
    directory = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perception" / name
    )
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def compute_cache_key(sources: list[Path], *settings: object) -> str:
    """A hash of `settings` and of each source file's path, size and modification time."""
    states = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    return hashlib.sha256(repr((states, settings)).encode()).hexdigest()[:24]


def get_incidents_directory() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state) / "perception" / "incidents"


@contextmanager
def attribute_write_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of a disk-full error, since a failed `write` reports none."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def write_atomically(path: Path, is_locked: bool = False) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds.

    Args:
        is_locked: The caller excludes other writers. The temporary name is then constant, so the
            next write replaces the file that a killed process left.
    """
    temporary_path = path.with_name(f".{'partial' if is_locked else uuid.uuid4().hex}.{path.name}")
    try:
        with attribute_write_errors(path):
            yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if str(temporary_path) in (str(error.filename), str(error.filename2)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def check_output_directory(output_directory: Path, overwrite: bool) -> None:
    if output_directory.is_file() or (
        output_directory.exists() and any(output_directory.iterdir()) and not overwrite
    ):
        raise PerceptionError(
            f"{output_directory} is not empty. Choose another --out, or add --overwrite."
        )


def write_json(path: Path, content: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n")
