"""Writing one episode as an ordinary rosbag2 recording."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from rosbags.interfaces import (
    Connection,
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.ros_io.messages import INSTRUCTION_TOPIC, TYPES, Message
from perception.utils.files import attribute_write_errors

RIG_FILE = "rig.yaml"
INCIDENT_REASON_KEY = "reason"  # for an incident, in the metadata's `custom_data`

_INFINITE_DURATION = QosTime(0, 0)
# So that `ros2 bag play` still serves these to nodes that start late.
_LATCHED_QOS = Qos(
    history=QosHistory.KEEP_LAST,
    depth=100,
    reliability=QosReliability.RELIABLE,
    durability=QosDurability.TRANSIENT_LOCAL,
    deadline=_INFINITE_DURATION,
    lifespan=_INFINITE_DURATION,
    liveliness=QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=_INFINITE_DURATION,
    avoid_ros_namespace_conventions=False,
)


class BagWriter:
    """An MCAP bag with the rig, and so the calibration in use, in its directory."""

    def __init__(self, path: Path, rig: Rig, compress: bool = False) -> None:
        if path.exists():
            raise PerceptionError(f"{path} exists already. Choose another directory.")
        self.path = path
        self._writer = Writer(path, version=8, storage_plugin=StoragePlugin.MCAP)
        if compress:
            self._writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
        try:
            with self._abort_on_error():
                self._writer.open()
                rig.save(path / RIG_FILE)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
            raise
        self._connections: dict[str, Connection] = {}

    def write_message(self, message: Message) -> None:
        if message.topic not in self._connections:
            latched = message.topic.endswith(("/tf_static", INSTRUCTION_TOPIC))
            self._connections[message.topic] = self._writer.add_connection(
                message.topic,
                message.type,
                typestore=TYPES,
                offered_qos_profiles=[_LATCHED_QOS] if latched else [],
            )
        with self._abort_on_error():
            self._writer.write(self._connections[message.topic], message.received_ns, message.data)

    def set_custom_data(self, key: str, value: str) -> None:
        """Add to `custom_data` in the bag's metadata."""
        self._writer.set_custom_data(key, value)

    def close(self) -> None:
        """Write the index and the metadata. Does nothing after a failed write."""
        if self._writer.storage:
            with self._abort_on_error():
                self._writer.close()

    @contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """Close the file without an index. Its complete chunks stay readable."""
        try:
            with attribute_write_errors(self.path):
                yield
        except OSError:
            with suppress(OSError):  # flushing the buffer fails as the write did
                self._writer.abort()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
