import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from perception.config.rig import load_rig
from perception.datasets import feature_cache
from perception.datasets.rosbag_source import RosbagSource
from perception.datasets.video_sources import VideoSource
from perception.errors import PerceptionError
from perception.robots.franka import FR3
from perception.training.config import TrainConfig, get_tool_offset, open_training_run
from perception.training.tobo import clips
from perception.training.trainer import Trainer
from perception.utils.cache import ensure_cache_entry
from perception.vision.config import EncoderConfig, MemoryConfig
from support import sensor_data
from support.disk import limit_file_size, read_tree
from support.videos import write_video

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "inverted byte": lambda content: bytes(
        value ^ 255 * (index == len(content) // 2) for index, value in enumerate(content)
    ),
}
parametrize_corruptions = pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def feature_job(tmp_path, cache_directory, monkeypatch):
    """A job whose records are each frame's camera pose, so that no encoder has to be loaded."""

    def write_poses(job, observations, records_path):
        observations = list(observations)
        records_path.write_bytes(np.array([x.frames[0].pose for x in observations]).tobytes())
        stamps = np.array([x.stamp_ns for x in observations])
        return {"stamps": stamps} | dict.fromkeys(
            ("hand_states", "camera_positions", "memory_indices"), stamps
        )

    monkeypatch.setattr(feature_cache, "tokenize_observations", write_poses)
    sensor_messages = [
        x
        for index in range(3)
        for x in sensor_data.make_frame_messages(sensor_data.T0 + index * 100 * sensor_data.MS)
    ]
    bag = sensor_data.write_bag(
        tmp_path / "bag", [*sensor_data.make_calibration_messages(), *sensor_messages]
    )
    return feature_cache.FeatureJob(RosbagSource(bag), EncoderConfig(), MemoryConfig(), 384, 0.2, 0)


def write_rig(bag, **camera):
    sensors = sensor_data.make_sensors_config().model_dump(
        mode="json", exclude_none=True, exclude_defaults=True
    )
    sensors["cameras"]["front"] |= camera
    rig = load_rig().model_dump(mode="json", include={"robot", "controller", "workspace"})
    (bag / "rig.yaml").write_text(yaml.safe_dump(rig | sensors | {"tool": {"offset": [0, 0, 0.1]}}))


def test_features_follow_changed_calibration_file(feature_job, tmp_path):
    write_rig(feature_job.source.path, pose=str(tmp_path / "front.calib"))
    for height in (0.6, 0.7):
        calibration = {
            "parameters": {
                "calibration_type": "eye_on_base",
                "robot_base_frame": "fr3_link0",
                "robot_effector_frame": "fr3_link8",
                "tracking_base_frame": "optical",
            },
            "transform": {
                "translation": {"x": 1.0, "y": 0.0, "z": height},
                "rotation": {"x": 1.0, "y": 0.0, "z": 0.0, "w": 0.0},
            },
        }
        (tmp_path / "front.calib").write_text(yaml.safe_dump(calibration))
        poses = np.fromfile(feature_cache.cache_features(feature_job).path).reshape(-1, 4, 4)
        assert poses[0, 2, 3] == pytest.approx(height)


def test_tool_offset_comes_from_rig_in_bag(feature_job):
    write_rig(feature_job.source.path)
    for path in (feature_job.source.path, feature_job.source.path / "bag.mcap"):
        assert get_tool_offset([RosbagSource(path)]) == (0, 0, 0.1)


def test_cached_features_repeat_sensor_warnings(feature_job, tmp_path, caplog):
    joints = sensor_data.make_joint_state(
        sensor_data.T0, [*FR3.home, 0], [*sensor_data.ARM_JOINT_NAMES, "unknown_joint"]
    )
    messages = [
        *sensor_data.make_calibration_messages(),
        joints,
        sensor_data.make_color_image(sensor_data.T0),
        sensor_data.make_depth_image(sensor_data.T0),
    ]
    job = replace(
        feature_job, source=RosbagSource(sensor_data.write_bag(tmp_path / "other", messages))
    )
    for run_count in (1, 2):
        feature_cache.cache_features(job)
        assert caplog.text.count("unknown_joint") == run_count


def test_cached_features_without_depth_are_refused_where_depth_is_needed(feature_job):
    source = replace(feature_job.source, sensors=sensor_data.make_sensors_config(depth=None))
    job = replace(feature_job, source=source)
    feature_cache.cache_features(replace(job, needs_depth=False))
    with pytest.raises(PerceptionError, match="has no depth"):
        feature_cache.cache_features(job)


@parametrize_corruptions
@pytest.mark.parametrize("kind", ["features", "clips"])
def test_corrupt_cache_file_is_rebuilt(kind, corrupt, feature_job, cache_directory, tmp_path):
    write_video(tmp_path / "clip.mp4")

    def load_entry():
        if kind == "features":
            entry = feature_cache.cache_features(feature_job)
        else:
            (entry,) = clips.load_clips([VideoSource(tmp_path / "clip.mp4")], (8, 6))
        return entry.path.read_bytes(), entry.times.tolist()

    expected = load_entry()
    names = read_tree(cache_directory)
    assert len(names) == 3
    for path in (cache_directory / name for name in names):
        path.write_bytes(corrupt(path.read_bytes()))
        assert load_entry() == expected


def test_full_disk_names_cache_file_and_leaves_no_partial_entry(cache_directory, tmp_path):
    write_video(tmp_path / "clip.mp4")
    sources = [VideoSource(tmp_path / "clip.mp4")]
    with limit_file_size(20_000), pytest.raises(OSError, match="File too large") as error:
        clips.load_clips(sources, (224, 168))
    assert not any(read_tree(cache_directory).values())
    assert error.value.filename == str(clips.load_clips(sources, (224, 168))[0].path)


def test_concurrent_callers_build_cache_entry_once(tmp_path):
    barrier, builds = threading.Barrier(4), []

    def load_entry(_):
        barrier.wait()
        ensure_cache_entry([tmp_path / "a"], lambda path: builds.append(path.write_bytes(b"a")))
        return (tmp_path / "a").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load_entry, range(4))) == [b"a"] * 4
    assert len(builds) == 1


def train_stages(checkpoint_directory):
    """Return the weights after two stages, and the count of steps that were run."""
    torch.manual_seed(0)
    layer, trainer, steps = torch.nn.Linear(16, 16), Trainer(checkpoint_directory, 0), []

    def compute_loss(rng):
        steps.append(1)
        return layer(torch.rand(16)).square().sum()

    for name in ("first", "second"):
        trainer.fit(name, layer, compute_loss, 3)
    return layer.weight.tolist(), len(steps)


@parametrize_corruptions
def test_corrupt_checkpoint_is_retrained(corrupt, tmp_path):
    expected, _ = train_stages(tmp_path)
    assert train_stages(tmp_path) == (expected, 0)
    for name, step_count in (("second.pt", 3), ("first.pt", 6)):
        (tmp_path / name).write_bytes(corrupt((tmp_path / name).read_bytes()))
        assert train_stages(tmp_path) == (expected, step_count)


def test_full_disk_names_checkpoint_and_training_resumes(tmp_path):
    expected, _ = train_stages(tmp_path)
    (tmp_path / "second.pt").unlink()
    with limit_file_size(3000), pytest.raises(OSError, match="File too large") as error:
        train_stages(tmp_path)
    assert error.value.filename == str(tmp_path / "second.pt")
    assert train_stages(tmp_path) == (expected, 3)


def test_second_run_with_same_checkpoints_is_refused(cache_directory, tmp_path):
    arguments = TrainConfig(), tmp_path, [], None
    with (
        open_training_run(*arguments),
        pytest.raises(PerceptionError, match="Another perception command"),
        open_training_run(*arguments),
    ):
        pass
