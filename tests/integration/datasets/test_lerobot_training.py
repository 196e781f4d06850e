from dataclasses import replace

import numpy as np
import pytest

from perception.cli.main import main
from perception.datasets import feature_cache
from perception.datasets.factory import open_episodes
from perception.engines.runtime import choose_runtime
from perception.errors import PerceptionError
from perception.intrinsics import Intrinsics
from perception.policies.dense.model import DenseModel
from perception.policies.pipeline import create_pipeline
from perception.vision.config import EncoderConfig, MemoryConfig
from support.lerobot_data import make_joint_state, read_episode, write_dataset
from support.sensor_data import POSE


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "get_cache_directory", lambda name: tmp_path)
    monkeypatch.setattr(feature_cache, "_MAX_COPIES", 1)
    return write_dataset(tmp_path / "data", make_joint_state())


def test_model_from_uncalibrated_data_ignores_rig_calibration(dataset, tmp_path):
    command = f"train policy {dataset} --instruction lift --steps 2 --out {tmp_path}/model"
    assert main(command.split()) == 0
    model = DenseModel.load(tmp_path / "model")
    pipeline = create_pipeline(model, 1, choose_runtime("pytorch"), "lift")
    observation = read_episode(open_episodes([dataset])[0])[0][0]
    calibrated_frame = replace(
        observation.frames[0],
        depth=np.ones((48, 64), "f4"),
        intrinsics=Intrinsics(64, 48, 90, 90, 30, 20),
        pose=POSE,
    )
    expected = pipeline(observation).poses.copy()
    pipeline.reset()
    assert len(expected)
    chunk = pipeline(replace(observation, frames=(calibrated_frame,)))
    np.testing.assert_allclose(chunk.poses, expected, atol=1e-6)


def test_model_with_rays_rejects_uncalibrated_data(dataset):
    encoder = EncoderConfig(points="rays")
    job, _ = feature_cache.create_feature_jobs(
        open_episodes([dataset]), encoder, MemoryConfig(), 384, needs_depth=False
    )
    with pytest.raises(PerceptionError, match="has no camera calibration"):
        feature_cache.cache_features(job)
