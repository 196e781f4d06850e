import shutil
import zlib

import numpy as np
import pytest
import zstandard
from mcap.writer import CompressionType, IndexType
from rosbags.rosbag2 import StoragePlugin

from perception.config.rig import ToolConfig, load_rig
from perception.datasets.goal_images import load_goal_image, save_goal_image
from perception.datasets.recording import Recording, find_bags
from perception.errors import PerceptionError
from perception.ros_io.bags import decompression
from perception.ros_io.bags.reader import Bag
from perception.ros_io.bags.writer import BagWriter
from perception.ros_io.messages import STRING, TYPES, Message, build_message, pack_message
from perception.types import Frame
from support import sensor_data
from support.recordings import (
    assert_expected_observations,
    make_robot,
    open_recording,
    record_joints,
    record_scene,
    sort_messages,
)
from support.sensor_data import MS, T0, write_bag, write_mcap

MESSAGES = sort_messages(record_scene() + record_joints())


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_channels": False},
        {"repeat_schemas": False},
        {"use_statistics": False},
        {"use_summary_offsets": False, "enable_crcs": False},
        {"use_chunking": False},
        {"index_types": IndexType.NONE},
        {"index_types": IndexType.CHUNK},
        {"compression": CompressionType.LZ4},
        {"compression": CompressionType.NONE},
    ],
    ids=str,
)
def test_mcap_options_and_message_order_do_not_change_the_result(tmp_path, options):
    by_topic = sorted(MESSAGES, key=lambda message: message.topic)
    bag = Bag(write_mcap(tmp_path / "bag.mcap", by_topic, chunk_size=4096, **options))
    times = [message.received_ns for message in bag.read_messages(bag.topics)]
    assert (times, bag.defects) == ([message.received_ns for message in MESSAGES], set())
    assert_expected_observations(Recording(bag.path))


def test_ros1_messages_in_mcap_are_read(tmp_path):
    messages = [
        m._replace(type=m.type.replace("/msg", ""), data=bytes(TYPES.cdr_to_ros1(m.data, m.type)))
        for m in MESSAGES
    ]
    assert_expected_observations(Recording(write_mcap(tmp_path / "bag.mcap", messages, "ros1")))


def test_recording_reports_unsupported_message_encoding(tmp_path):
    with pytest.raises(PerceptionError, match="unsupported encoding protobuf"):
        Recording(write_mcap(tmp_path / "bag.mcap", MESSAGES, "protobuf"))


@pytest.mark.parametrize("padding", [b"\xaa" * 7, bytes(60)])
def test_padded_cdr_is_read(tmp_path, padding):
    messages = [message._replace(data=message.data + padding) for message in MESSAGES]
    assert_expected_observations(open_recording(tmp_path, messages))


@pytest.mark.parametrize("storage", StoragePlugin)
def test_topics_without_leading_slash_are_read(tmp_path, storage):
    messages = [message._replace(topic=message.topic[1:]) for message in MESSAGES]
    assert_expected_observations(Recording(write_bag(tmp_path / "bag", messages, storage)))


def test_only_files_listed_in_the_metadata_are_read(tmp_path):
    directory = write_bag(tmp_path / "bag", MESSAGES)
    copy = shutil.copy(directory / "bag.mcap", directory / "recovered.mcap")
    for path in (directory, copy):
        assert_expected_observations(Recording(path))
    (directory / "bag.mcap").unlink()
    with pytest.raises(PerceptionError, match=r"none of the files.*recovered\.mcap"):
        Recording(directory)


@pytest.mark.parametrize("has_metadata", [True, False])
def test_storage_file_resolves_to_its_directory(tmp_path, monkeypatch, has_metadata):
    rig = load_rig().model_copy(
        update=dict(sensor_data.make_sensors_config()) | {"simulated": False}
    )
    with BagWriter(
        tmp_path / "bag", rig.model_copy(update={"tool": ToolConfig(offset=(0, 0, 0.1))})
    ) as bag:
        for message in MESSAGES:
            bag.write_message(message)
    if not has_metadata:
        (bag.path / "metadata.yaml").unlink()
    monkeypatch.chdir(bag.path)
    for path in (bag.path / "bag.mcap", (bag.path / "bag.mcap").relative_to(bag.path)):
        assert find_bags([path, bag.path]) == [bag.path]
        assert Recording(path).sensors.tool.offset == (0, 0, 0.1)


def make_instruction(text, elapsed_ms):
    return pack_message(
        "/perception/instruction", build_message(STRING, text), T0 + elapsed_ms * MS
    )


def test_recording_tracks_instruction_change_but_rejects_it_as_label(tmp_path):
    instructions = [make_instruction("open", 0), make_instruction("close", 500)]
    recording = open_recording(tmp_path, MESSAGES + instructions)
    assert [recording.instruction for _ in recording] == ["open"] * 2 + ["close"] * 3
    with pytest.raises(PerceptionError, match=r"several instructions.*'open', 'close'"):
        _ = recording.instruction


@pytest.mark.parametrize(
    "others",
    [[("previous", -500)], [("next", 850)], [("", 500), (" ", 510), ("Open.", 520)]],
    ids=["latched", "after_motion", "empty_and_repeated"],
)
def test_instruction_without_motion_is_not_a_second_label(tmp_path, others):
    instructions = [make_instruction(*fields) for fields in [("open", 100), *others]]
    joints = record_joints(lambda seconds: make_robot(min(seconds, 0.8)))
    list(recording := open_recording(tmp_path, record_scene() + joints + instructions))
    assert recording.instruction == "open"


@pytest.mark.parametrize("layer", ["file", "message", "messages", "zstd", "lz4", "unindexed"])
def test_decompression_is_limited(tmp_path, monkeypatch, layer):
    monkeypatch.setattr(decompression, "MAX_RECORD_BYTES", 1 << 20)
    path, zeros = tmp_path / "bag.mcap", Message("/zeros", STRING, bytes(8 << 20), T0)
    if layer == "file":
        (path := tmp_path / "bag.mcap.zstd").write_bytes(zstandard.compress(zeros.data))
    elif layer.startswith("message"):
        size = 1 << 19 if layer == "messages" else len(zeros.data)
        write_mcap(path, [zeros._replace(data=zstandard.compress(bytes(size)))] * 8)
    else:
        compression = CompressionType.LZ4 if layer == "lz4" else CompressionType.ZSTD
        write_mcap(path, [zeros], compression=compression, use_statistics=layer != "unindexed")
    with pytest.raises(PerceptionError, match="expands past the limit of 1 MiB"):
        list(Bag(path).read_messages(["/zeros"]))


def test_load_goal_image_rejects_oversized_image_before_decoding(tmp_path):
    frame = Frame(
        sensor_data.PLANE_DEPTH,
        0.001,
        sensor_data.CAMERA_INTRINSICS,
        sensor_data.POSE,
        sensor_data.COLOR,
        0,
    )
    save_goal_image({"front": frame}, tmp_path)
    png = bytearray((tmp_path / "color_0.png").read_bytes())
    png[16:24] = np.array([30000, 30000], ">u4").tobytes()
    png[29:33] = zlib.crc32(png[12:29]).to_bytes(4)
    (tmp_path / "color_0.png").write_bytes(png)
    with pytest.raises(PerceptionError, match=r"color_0\.png.*limit of 4096×2160"):
        load_goal_image(str(tmp_path))
