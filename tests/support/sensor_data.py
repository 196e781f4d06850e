"""Builders of synthetic sensor messages and bags."""

import gzip
import struct
from dataclasses import replace

import cv2
import numpy as np
from mcap.writer import Writer as McapWriter
from rosbags.rosbag2 import StoragePlugin, Writer

from perception.config.rig import SensorsConfig
from perception.geometry import make_look_at_pose
from perception.intrinsics import Intrinsics
from perception.robots.franka import FR3
from perception.ros_io.messages import (
    COMPRESSED_IMAGE,
    JOINT_STATE,
    TYPES,
    build_message,
    make_header,
    pack_message,
)
from perception.ros_io.transforms import make_tf_message
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.drivers import make_camera_info_message, make_image_message
from perception.types import SECOND

T0 = 1_800_000_000 * SECOND
MS = SECOND // 1000
CAMERA_INTRINSICS = Intrinsics(64, 48, 60.0, 60.0, 31.5, 23.5)
POSE = make_look_at_pose((1.0, 0.2, 0.6), (0.5, 0, 0))
COLOR = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
PLANE_DEPTH = np.full((48, 64), 500, np.uint16)
ARM_JOINT_NAMES = [f"fr3_joint{number}" for number in range(1, 8)]


def make_sensors_config(**camera):
    fields = {"color": "/cam/color/image_raw", "depth": "/cam/depth/image_raw"} | camera
    return SensorsConfig(
        base_frame="fr3_link0", joint_states="/joint_states", cameras={"front": fields}
    )


def make_joint_state(stamp, q=FR3.home, names=ARM_JOINT_NAMES, topic="/joint_states"):
    unknown = np.full(len(names), np.nan)
    state = build_message(
        JOINT_STATE, make_header(stamp), list(names), np.array(q, float), unknown, np.empty(0)
    )
    return pack_message(topic, state, stamp)


def make_tf(stamp, *links, topic="/tf"):
    return pack_message(topic, make_tf_message(stamp, links), stamp)


def make_static_tf(*links):
    return make_tf(0, *links, topic="/tf_static")._replace(received_ns=T0 - SECOND)


def make_image(topic, stamp, pixels, encoding, frame="optical", **changes):
    return pack_message(
        topic,
        replace(make_image_message(make_header(stamp, frame), pixels, encoding), **changes),
        stamp,
    )


def make_compressed_image(topic, stamp, data, format, frame="optical"):
    message = build_message(
        COMPRESSED_IMAGE, make_header(stamp, frame), format, np.frombuffer(data, np.uint8)
    )
    return pack_message(topic, message, stamp)


def make_color_image(stamp, pixels=COLOR):
    return make_image("/cam/color/image_raw", stamp, pixels, "rgb8")


def make_depth_image(stamp, pixels=PLANE_DEPTH, frame="optical"):
    encoding = "16UC1" if pixels.dtype == np.uint16 else "32FC1"
    return make_image("/cam/depth/image_raw", stamp, pixels, encoding, frame)


def make_camera_info(
    stamp=T0,
    intrinsics=CAMERA_INTRINSICS,
    topic="/cam/color/camera_info",
    frame="optical",
    **changes,
):
    return pack_message(
        topic,
        replace(make_camera_info_message(make_header(stamp, frame), intrinsics), **changes),
        stamp,
    )


def make_calibration_messages():
    return [make_static_tf(("fr3_link0", "optical", POSE)), make_camera_info()]


def make_frame_messages(stamp):
    return [make_joint_state(stamp), make_color_image(stamp), make_depth_image(stamp)]


def synchronize_messages(messages, synchronizer=None):
    synchronizer = synchronizer or ObservationSynchronizer(make_sensors_config())
    observations = []
    for message in messages:
        synchronizer.add_message(message)
        observations += iter(synchronizer.poll_observation, None)
    return observations


def write_bag(path, messages, storage=StoragePlugin.MCAP, compression=None):
    writer, connections = Writer(path, version=9, storage_plugin=storage), {}
    if compression:
        writer.set_compression(*compression)
    with writer:
        for topic, message_type, data, received_ns in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=TYPES)
            writer.write(connections[topic], received_ns, data)
    return path


def encode_image(extension, pixels):
    return cv2.imencode(extension, pixels)[1].tobytes()


def encode_rvl(pixels):
    """A scalar reference encoder that follows the format's specification."""
    nibbles = []

    def append_varint(number):
        while number > 7:
            nibbles.append(8 | number & 7)
            number >>= 3
        nibbles.append(number)

    values, offset, previous = pixels.astype(np.int16).ravel().tolist(), 0, 0
    while offset < len(values):
        start = offset
        while offset < len(values) and values[offset] == 0:
            offset += 1
        append_varint(offset - start)
        start = offset
        while offset < len(values) and values[offset] != 0:
            offset += 1
        append_varint(offset - start)
        for value in values[start:offset]:
            append_varint(
                2 * (value - previous) if value >= previous else 2 * (previous - value) - 1
            )
            previous = value
    digits = "".join(f"{nibble:x}" for nibble in nibbles)
    words = [int(digits[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(digits), 8)]
    return struct.pack(f"<II{len(words)}I", *pixels.shape[::-1], *words)


def make_compressed_depth(topic, stamp, pixels, codec, frame="optical"):
    """As image_transport writes it, with a quantisation of floats that reaches down to 4 cm."""
    a, b, encoding = 123.0, -4.0, "16UC1"  # ignored for integer depth
    if pixels.dtype == np.float32:
        a, encoding = 50.0 * 51, "32FC1"
        b = 1 - a / 10
        with np.errstate(divide="ignore", invalid="ignore"):
            pixels = np.where((pixels > 0) & (pixels < 10), a / pixels + b, 0).astype(np.uint16)
    payload = encode_rvl(pixels) if codec == "rvl" else encode_image(".png", pixels)
    format = f"{encoding}; compressedDepth {codec}".strip()
    return make_compressed_image(
        topic, stamp, struct.pack("<iff", 0, a, b) + payload, format, frame
    )


def write_mcap(path, messages, message_encoding="cdr", **options):
    """A bare MCAP file, with the options of the `mcap` package's writer."""
    with path.open("wb") as file:
        writer, channels = McapWriter(file, **options), {}
        writer.start()
        for topic, message_type, data, received_ns in messages:
            if topic not in channels:
                schema = writer.register_schema(message_type, "ros2msg", b"")
                channels[topic] = writer.register_channel(topic, message_encoding, schema)
            writer.add_message(channels[topic], received_ns, data, received_ns)
        writer.finish()
    return path


def encode_zstd_transport(message, compress=gzip.compress):
    """An Image message as the zstd transport sends it. Jazzy's plugin compresses with gzip."""
    raw = message.decode()
    layout = struct.pack("<IIBII", raw.height, raw.width, 0, raw.step, len(raw.encoding))
    data = layout + raw.encoding.encode() + compress(raw.data.tobytes())
    topic = f"{message.topic}/zstd"
    return make_compressed_image(topic, message.received_ns, data, "zstd", raw.header.frame_id)
