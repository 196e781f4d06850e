"""The directory of incident bags, and its quota."""

import re
import shutil
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.ros_io.bags.reader import Bag
from perception.ros_io.bags.writer import INCIDENT_REASON_KEY, RIG_FILE, BagWriter
from perception.ros_io.messages import Message
from perception.utils.outputs import lock_directory, stage_files

REQUESTED = "asked to save"  # the reason of a bag from the `save` service, which is never deleted
QUOTA_BYTES = 10**9  # of all automatic bags together

_LOW_DISK_BYTES = 2 * 10**9  # with less free space, a new bag replaces automatic ones of its size
# Upper bounds of a bag's size beyond its payload: records and indices; schemas and metadata.
_MESSAGE_OVERHEAD_BYTES, _BAG_OVERHEAD_BYTES = 64, 200_000
_BAG_NAME = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{3}")


def save_incident(directory: Path, rig: Rig, reason: str, messages: Sequence[Message]) -> Path:
    """Write `messages` as a bag in `directory`, deleting the oldest automatic bags as needed."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory, blocking=True):
            for path in _select_bags_to_delete(directory, messages, reason != REQUESTED):
                shutil.rmtree(path)
            name = datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")[:-3]
            with stage_files(directory) as staging, BagWriter(staging / name, rig) as bag:
                bag.set_custom_data(INCIDENT_REASON_KEY, reason)
                for message in messages:
                    bag.write_message(message)
    except OSError as error:
        raise PerceptionError(f"cannot save a bag in {directory}: {error.strerror}") from error
    return directory / name


def _select_bags_to_delete(
    directory: Path, messages: Sequence[Message], is_automatic: bool
) -> list[Path]:
    payload_bytes = sum(len(message.data) for message in messages)
    new_bytes = payload_bytes + _MESSAGE_OVERHEAD_BYTES * len(messages) + _BAG_OVERHEAD_BYTES
    sizes = {
        path: sum(file.stat().st_size for file in path.iterdir())
        for path in sorted(directory.iterdir())
        if _is_automatic_bag(path)
    }
    used_bytes, free_bytes = sum(sizes.values()), shutil.disk_usage(directory).free
    if free_bytes + used_bytes < new_bytes:
        raise PerceptionError(
            f"cannot save a bag in {directory}: it needs {new_bytes / 1e6:.1f} MB, "
            f"and the disk has {free_bytes / 1e6:.1f} MB free"
        )
    excess_bytes = new_bytes - free_bytes
    if is_automatic:
        low_disk_excess = min(payload_bytes, _LOW_DISK_BYTES + excess_bytes)
        excess_bytes = max(excess_bytes, low_disk_excess, used_bytes + new_bytes - QUOTA_BYTES)
    selected = []
    for path, size in sizes.items():
        if excess_bytes > 0:
            selected.append(path)
            excess_bytes -= size
    return selected


def _is_automatic_bag(path: Path) -> bool:
    """False also for one that the user has renamed or added a file to."""
    if not _BAG_NAME.fullmatch(path.name) or path.is_symlink():
        return False
    expected_names = {"metadata.yaml", RIG_FILE, f"{path.name}.mcap"}
    try:
        has_expected_files = {file.name for file in path.iterdir()} == expected_names
        return (
            has_expected_files
            and Bag(path).custom_data.get(INCIDENT_REASON_KEY, REQUESTED) != REQUESTED
        )
    except (OSError, PerceptionError):
        return False
