"""Fast DDS's files in shared memory, of which each process has about 65 MiB."""

import fcntl
import re
import signal
from contextlib import suppress
from pathlib import Path

_LOCK_SUFFIXES = ("_el", "_sl")  # the suffixes of the files that lock a port or a segment
# SharedMemTransport's names: a port's number, or a segment's 8-byte ID in hexadecimal.
_FILE_NAME = re.compile(r"fastrtps_(port[0-9]{1,5}|[0-9a-f]{16})(_el|_sl)?")


def remove_abandoned_files(directory: Path = Path("/dev/shm")) -> None:
    """A process that is killed leaves all of its files behind. And a port's file stays if a peer
    opens it just as its owner removes it."""
    for path in sorted(directory.glob("fastrtps_*")):
        if not _FILE_NAME.fullmatch(path.name) or path.is_symlink() or not path.is_file():
            continue
        # While a peer still has a dead port, its lock is how Fast DDS knows to reset it.
        if path.name.endswith(_LOCK_SUFFIXES) and path.with_name(path.name[:-3]).exists():
            continue
        with suppress(OSError), path.open("rb") as file:
            fcntl.fcntl(
                file, fcntl.F_SETSIG, signal.SIGURG
            )  # the default, SIGIO, would kill this process
            # Refused for another user's file, and while any process has it open or mapped.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            path.unlink()
            # A port's mutex is open only briefly, so it is removed with its port.
            path.with_name(f"sem.{path.name}_mutex").unlink(missing_ok=True)
