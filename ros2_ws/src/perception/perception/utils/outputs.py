"""Output directories: one writer at a time, and results that appear only when complete."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from perception.errors import PerceptionError
from perception.utils.files import attribute_write_errors

_STAGING_NAME = ".perception-staging"


@contextmanager
def lock_directory(directory: Path, blocking: bool = False) -> Iterator[None]:
    """Lock `directory` exclusively. If it is absent, create it, and remove it again if unused.

    The lock is on the directory's inode, so the kernel releases it however the process ends.
    """
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        except BlockingIOError:
            raise PerceptionError(
                f"Another perception command is writing to {directory}. "
                "Wait for it to end, or choose another --out."
            ) from None
        stack.callback(_remove_empty_directories, created)
        yield


@contextmanager
def stage_files(
    directory: Path, previous_files: Collection[Path] = (), index_name: str | None = None
) -> Iterator[Path]:
    """Yield a staging directory whose files replace `previous_files` if the block succeeds.

    The caller holds the lock on `directory`. The staging path is the same on every run, so a run
    removes what a killed one left.

    Args:
        index_name: The file that identifies the output. It is never absent while others of the
            output's files are present.
    """
    staging = directory / _STAGING_NAME
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        with attribute_write_errors(directory):
            yield staging
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if isinstance(error, OSError) and isinstance(error.filename, str):
            error.filename = error.filename.replace(str(staging), str(directory))
        raise
    for file in previous_files:
        if str(relative := file.relative_to(directory)) != index_name:
            file.unlink(missing_ok=True)
            _remove_empty_directories([directory / parent for parent in relative.parents[:-1]])
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name != index_name):
        _move_tree(entry, directory / entry.name)
    staging.rmdir()


def _move_tree(source: Path, target: Path) -> None:
    """Rename `source` to `target`, merging it into `target` if both are directories."""
    if source.is_dir() and target.is_dir():
        for entry in list(source.iterdir()):
            _move_tree(entry, target / entry.name)
        source.rmdir()
    else:
        source.replace(target)


def _remove_empty_directories(directories: list[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()
