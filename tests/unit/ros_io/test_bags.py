import shutil
import sqlite3

import numpy as np
import pytest
import yaml
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin

from perception.datasets.recording import Recording, find_bags
from perception.errors import PerceptionError
from perception.ros_io.bags.reader import Bag
from support import sensor_data
from support.data import get_external_data_path
from support.sensor_data import MS, T0, write_bag

FRAME_COUNT = 200  # enough for several MCAP chunks
STORAGE_PLUGINS = [StoragePlugin.MCAP, StoragePlugin.SQLITE3]


def make_episode(frame_count=FRAME_COUNT):
    return [
        *sensor_data.make_calibration_messages(),
        *(
            m
            for index in range(frame_count)
            for m in sensor_data.make_frame_messages(T0 + index * 33 * MS)
        ),
    ]


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("file_compression", None),
        ("message_compression", None),
        ("mcap_service_events", 10),
        ("mcap_split_no_metadata", 3177),
        ("mcap_talker", 20),
        ("sqlite3_talker", 20),
        ("mcap_v5_joint_state", None),
        ("mcap_v9_zstd_file", None),
        ("sqlite3_empty", 0),
    ],
)
def test_recording_without_cameras_reports_present_and_missing_topics(name, count, tmp_path):
    directory = shutil.copytree(get_external_data_path(f"rosbag2/{name}"), tmp_path / name)
    if count is None:
        count = yaml.safe_load((directory / "metadata.yaml").read_text())[
            "rosbag2_bagfile_information"
        ]["message_count"]
    before, bag = read_directory(directory), Bag(directory)
    messages = list(bag.read_messages(bag.topics))
    assert len(messages) == count
    assert all(message.data[:2] == b"\0\1" for message in messages)
    with pytest.raises(PerceptionError, match=f"holds {count} messages") as error:
        Recording(directory)
    assert ("lacks camera images" in str(error.value)) == (count > 0)
    assert ("partial" in str(error.value)) == (name == "mcap_split_no_metadata")
    assert read_directory(directory) == before


@pytest.mark.parametrize("storage", STORAGE_PLUGINS)
@pytest.mark.parametrize("mode", [None, CompressionMode.FILE, CompressionMode.MESSAGE])
def test_recording_reads_every_storage_format_as_directory_and_file(tmp_path, storage, mode):
    directory = write_bag(
        tmp_path / "bag", make_episode(5), storage, mode and (mode, CompressionFormat.ZSTD)
    )
    directory = directory.rename(tmp_path / "a bag #1?")
    for path in (directory, *Bag(directory).files):
        recording = Recording(path)
        assert [observation.frames[0].color.tobytes() for observation in recording] == [
            sensor_data.COLOR.tobytes()
        ] * 5
        assert not recording.bag.defects


def test_recording_reads_splits_in_order_and_reports_missing_split(tmp_path):
    messages, directory = make_episode(24), tmp_path / "bag"
    directory.mkdir()
    for index, part in enumerate(np.array_split(np.arange(len(messages)), 12)):
        split = write_bag(tmp_path / f"bag_{index}", [messages[i] for i in part])
        shutil.move(split / f"bag_{index}.mcap", directory)
    names = [f"bag_{index}.mcap" for index in range(13)]
    (directory / "metadata.yaml").write_text(
        f"rosbag2_bagfile_information: {{relative_file_paths: {names}}}"
    )
    recording = Recording(directory)
    assert len(list(recording)) == 24
    assert recording.bag.defects == {"bag_12.mcap is missing"}


@pytest.mark.parametrize("storage", STORAGE_PLUGINS)
def test_recording_reads_truncated_bag_without_modifying_it(tmp_path, storage):
    directory = write_bag(tmp_path / "bag", make_episode(), storage)
    (directory / "metadata.yaml").unlink()
    (file,) = directory.iterdir()
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * 0.8)])
    before, recording = read_directory(directory), Recording(directory)
    assert FRAME_COUNT / 2 < len(list(recording)) < FRAME_COUNT
    assert any("truncated" in gap for gap in recording.bag.defects)
    assert read_directory(directory) == before


def test_recording_reads_messages_in_sqlite_wal(tmp_path):
    source = write_bag(tmp_path / "bag", make_episode(3), StoragePlugin.SQLITE3)
    database = sqlite3.connect(source / "bag.db3")
    database.execute("PRAGMA journal_mode = WAL")
    for topic, _, data, stamp in sensor_data.make_frame_messages(T0 + 99 * MS):
        insert = "INSERT INTO messages (topic_id, timestamp, data) SELECT id, ?, ? FROM topics"
        database.execute(f"{insert} WHERE name = ?", (stamp, data, topic))
    database.commit()
    crashed = shutil.copytree(source, tmp_path / "crashed")
    database.close()
    before = read_directory(crashed)
    assert len(list(Recording(crashed))) == 4
    assert read_directory(crashed) == before


def test_recording_skips_and_counts_corrupt_frame(tmp_path):
    messages = make_episode(5)
    messages[9] = messages[9]._replace(data=messages[9].data[:100])
    recording = Recording(write_bag(tmp_path / "bag", messages))
    assert len(list(recording)) == 4
    assert sum(recording.error_counts.values()) == 1


def test_discovery_prefers_aligned_depth_and_raw_color(tmp_path):
    jpeg = sensor_data.encode_image(".jpg", sensor_data.COLOR)
    siblings = [
        sensor_data.make_image(
            "/cam/ir_depth/image_rect_raw", T0, sensor_data.PLANE_DEPTH, "16UC1", frame="ir"
        ),
        sensor_data.make_image(
            "/cam/infra1/image_rect_raw", T0, sensor_data.COLOR[..., 0], "mono8", frame="ir"
        ),
        sensor_data.make_compressed_image(
            "/cam/color/image_raw/compressed", T0, jpeg, "rgb8; jpeg compressed bgr8"
        ),
    ]
    (camera,) = Recording(
        write_bag(tmp_path / "bag", make_episode(1) + siblings)
    ).sensors.cameras.values()
    assert (camera.color, camera.depth) == ("/cam/color/image_raw", "/cam/depth/image_raw")


def test_discovery_lists_ambiguous_candidates(tmp_path):
    filtered = sensor_data.make_image("/cam/depth/filtered", T0, sensor_data.PLANE_DEPTH, "16UC1")
    with pytest.raises(
        PerceptionError, match=r"/cam/depth/filtered, /cam/depth/image_raw\. .*--rig"
    ):
        Recording(write_bag(tmp_path / "bag", [*make_episode(1), filtered]))


def test_recording_lists_topics_when_rig_topic_is_missing(tmp_path):
    with pytest.raises(PerceptionError, match=r"(?s)lacks images on .*/left.*/cam/color/image_raw"):
        Recording(
            write_bag(tmp_path / "bag", make_episode(1)),
            sensor_data.make_sensors_config(color="/left"),
        )


def test_find_bags_distinguishes_episodes_from_splits(tmp_path):
    for names, count in ((("take_1", "take_2"), 2), (("bag_0", "bag_1"), 1)):
        (directory := tmp_path / f"directory{count}").mkdir()
        for name in names:
            shutil.move(write_bag(tmp_path / name, make_episode(1)) / f"{name}.mcap", directory)
        assert len(find_bags([directory])) == count


def test_discovery_finds_gripper_when_rig_topic_is_missing(tmp_path):
    fingers = sensor_data.make_joint_state(T0 - MS, [0.01], ["fr3_finger_joint1"], "/hand")
    rig = sensor_data.make_sensors_config().model_copy(
        update={"joint_states": ("/joint_states", "/franka_gripper/joint_states")}
    )
    (observation,) = Recording(write_bag(tmp_path / "bag", [fingers, *make_episode(1)]), rig)
    assert observation.hand.width == 0.02


def test_find_bags_expands_directory_of_bags(tmp_path):
    bags = [write_bag(tmp_path / f"take_{number}", make_episode(1)) for number in (2, 10)]
    assert find_bags([tmp_path]) == find_bags([*bags, bags[0]]) == bags
