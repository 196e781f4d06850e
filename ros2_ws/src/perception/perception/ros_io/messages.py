"""ROS 2 messages as CDR bytes, the form in which both topics and bags deliver them."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore

from perception.config.rig import TRANSPORTS
from perception.errors import InputError
from perception.types import SECOND

TYPES = get_typestore(Stores.ROS2_JAZZY)

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
JOINT_STATE = "sensor_msgs/msg/JointState"
TF = "tf2_msgs/msg/TFMessage"
STRING = "std_msgs/msg/String"
HEADER = "std_msgs/msg/Header"
POSE = "geometry_msgs/msg/PoseStamped"
WRENCH = "geometry_msgs/msg/WrenchStamped"
CLOCK = "rosgraph_msgs/msg/Clock"
KEY_VALUE = "diagnostic_msgs/msg/KeyValue"
BOOL = "std_msgs/msg/Bool"
FLOAT = "std_msgs/msg/Float64"

INSTRUCTION_TOPIC = "perception/instruction"

_MAX_NAME_COUNT, _MAX_NAME_LENGTH = 20, 160  # in an error message


class Message(NamedTuple):
    topic: str
    type: str
    data: bytes
    received_ns: int

    def decode(self) -> Any:
        """The message's fields. Arrays are views of `data`."""
        data = memoryview(self.data)
        try:
            if self.data[:2] not in (b"\0\0", b"\0\1"):
                raise ValueError("it has no CDR header")
            # Typestore.deserialize_cdr rejects more than 3 bytes of padding, which is valid.
            codec = TYPES.get_msgdef(self.type)
            deserialize = codec.deserialize_cdr_le if data[1] else codec.deserialize_cdr_be
            content, size = deserialize(data[4:], 0, codec.cls, TYPES)
            if len(padding := data[4 + size :]) >= 8 and any(padding):
                raise ValueError(f"it is longer than a {self.type}")
        except (SerdeError, struct.error, ValueError, IndexError) as error:
            raise InputError(f"A message on {self.topic} is damaged: {error}") from error
        return content


def build_message(type_name: str, /, *args: Any, **fields: Any) -> Any:
    return TYPES.types[type_name](*args, **fields)


def serialize_message(message: Any) -> bytes:
    return bytes(TYPES.serialize_cdr(message, message.__msgtype__))


def pack_message(topic: str, message: Any, received_ns: int) -> Message:
    return Message(topic, message.__msgtype__, serialize_message(message), received_ns)


def make_header(stamp_ns: int, frame: str = "") -> Any:
    return build_message(
        HEADER, build_message("builtin_interfaces/msg/Time", *divmod(stamp_ns, SECOND)), frame
    )


def make_clock_message(now_ns: int) -> Any:
    return build_message(CLOCK, make_header(now_ns).stamp)


def to_nanoseconds(time: Any) -> int:
    return int(time.sec * SECOND + time.nanosec)


def get_stamp_ns(message: Any) -> int:
    return to_nanoseconds(message.header.stamp)


def get_image_type(topic: str) -> str:
    """image_transport names its compressed topics by their last part."""
    return COMPRESSED_IMAGE if topic.endswith(TRANSPORTS) else IMAGE


def normalize_topic(topic: str) -> str:
    """A bag that was converted from ROS 1 may lack the leading slash."""
    return f"/{topic.lstrip('/')}"


def format_names(names: Iterable[str]) -> str:
    """A list of bounded length, for an error message."""
    unique = list(dict.fromkeys(names))
    text = ", ".join(name[:_MAX_NAME_LENGTH] for name in unique[:_MAX_NAME_COUNT]) or "none"
    omitted = len(unique) - _MAX_NAME_COUNT
    return f"{text} and {omitted} more" if omitted > 0 else text
