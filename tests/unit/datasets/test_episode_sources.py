import pickle
from dataclasses import replace

import numpy as np
import pytest

from perception.datasets import feature_cache
from perception.datasets.episode_source import EndEffectorTrajectory, EpisodeLabels
from perception.datasets.factory import DATASET_FORMATS, DatasetFormat, open_episodes
from perception.datasets.in_memory_source import InMemorySource
from perception.errors import PerceptionError
from perception.geometry import make_pose
from perception.types import SECOND, EndEffectorState, Frame, Observation
from perception.vision.backbone import load_backbone
from perception.vision.config import EncoderConfig, MemoryConfig
from support import sensor_data
from support.sensor_data import CAMERA_INTRINSICS, COLOR, MS, PLANE_DEPTH, POSE, T0


def open_toy_episodes(path, sensors):
    """A .toy file has one instruction per line, each an episode of three frames."""
    times = np.array([0, 0.5, 1])
    poses = np.array([make_pose((0.4, 0, 0.1 + 0.1 * time)) for time in times])
    measured = EndEffectorTrajectory(T0, times, poses, np.full(3, 0.08))
    commanded = replace(measured, widths=np.zeros(3))
    observations = [
        Observation(
            stamp_ns,
            (Frame(PLANE_DEPTH, 0.001, CAMERA_INTRINSICS, POSE, COLOR, stamp_ns),),
            EndEffectorState(pose, 0.08, 0),
        )
        for stamp_ns, pose in zip(range(T0, T0 + 2 * SECOND, SECOND // 2), poses, strict=False)
    ]
    labels, spans = EpisodeLabels(measured, commanded), {"wave": ((0.25, 0.5),)}
    return [
        InMemorySource(
            text,
            observations,
            replace(labels, instructions=(text,), correction_spans=spans.get(text)),
        )
        for text in path.read_text().splitlines()
    ]


@pytest.fixture
def toy_path(tmp_path, monkeypatch):
    toy_format = DatasetFormat(lambda path: path.suffix == ".toy", open_toy_episodes)
    monkeypatch.setitem(DATASET_FORMATS, "toy", toy_format)
    (path := tmp_path / "data.toy").write_text("lift\nwave\n")
    return path


def write_sensor_bag(path, stamps=(T0, T0 + 100 * MS)):
    frames = [x for stamp in stamps for x in sensor_data.make_frame_messages(stamp)]
    return sensor_data.write_bag(path, [*sensor_data.make_calibration_messages(), *frames])


def test_registered_format_goes_through_feature_cache(toy_path, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "get_cache_directory", lambda name: tmp_path)
    monkeypatch.setattr(feature_cache, "_MAX_COPIES", 1)
    vit, encoder = load_backbone(EncoderConfig())
    episodes = open_episodes([toy_path])
    jobs = feature_cache.create_feature_jobs(episodes, encoder, MemoryConfig(), vit.channels)
    lift, wave = (feature_cache.cache_features(pickle.loads(pickle.dumps(job))) for job in jobs)
    assert (lift.instruction, wave.instruction) == ("lift", "wave")
    assert lift.path != wave.path
    assert (lift.correction_spans, wave.correction_spans) == (None, ((0.25, 0.5),))
    assert lift.times.tolist() == [0, 0.5, 1]
    assert lift.trajectory.widths.tolist() == [0.08] * 3
    assert lift.commanded_trajectory.widths.tolist() == [0] * 3
    assert lift.read_views(np.arange(3))["valid"].any()

    monkeypatch.setattr(InMemorySource, "open_reader", lambda _: pytest.fail("it is cached"))
    reopened_job = replace(jobs[0], source=open_episodes([toy_path])[0])
    assert feature_cache.cache_features(reopened_job).path == lift.path


def test_open_episodes_mixes_formats_and_drops_duplicates(toy_path, tmp_path):
    bag = write_sensor_bag(tmp_path / "bag")
    episodes = open_episodes([bag, toy_path, bag / "../bag", toy_path])
    assert [episode.name for episode in episodes] == ["bag", "lift", "wave"]


def test_unknown_path_is_reported_by_rosbag_source(tmp_path):
    (episode,) = open_episodes([tmp_path / "missing"])
    with pytest.raises(PerceptionError, match="There is no bag at"):
        episode.read_metadata()


def test_rosbag_source_can_be_read_twice(tmp_path):
    (episode,) = open_episodes([write_sensor_bag(tmp_path / "bag")])
    metadata = episode.read_metadata()
    assert (metadata.has_depth, metadata.frame_count, metadata.duration) == (True, 2, 0.2)
    assert len(list(episode.open_reader().observations)) == 2
    labels = episode.open_reader().read_labels()
    assert labels.measured_trajectory.times.tolist() == [0, 0.1]
    assert (labels.commanded_trajectory, labels.instructions) == (None, ())


def test_rosbag_source_rejects_gap_in_joint_states(tmp_path):
    (episode,) = open_episodes([write_sensor_bag(tmp_path / "bag", (T0, T0 + 3 * SECOND))])
    with pytest.raises(PerceptionError, match="Time jumps"):
        episode.open_reader().read_labels()
