"""The dense policy, trained on the GPU from synthetic episodes. These need no simulator."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from benchmarks.gpu_kit import load_model
from torch.optim.optimizer import register_optimizer_step_post_hook

from perception.datasets.episode_source import EndEffectorTrajectory, EpisodeLabels
from perception.datasets.in_memory_source import InMemorySource
from perception.engines.runtime import Runtime
from perception.evaluation.device_check import generate_sample_observations
from perception.geometry import make_pose
from perception.policies.dense.model import DenseModel
from perception.policies.dense.training.train import train_policy
from perception.policies.pipeline import create_pipeline
from perception.training.config import TrainConfig
from perception.types import SECOND, EndEffectorState

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
CAMERA_COUNT = 2
STEP_COUNT = 60
FRAME_COUNT, FRAME_PERIOD_NS = 21, SECOND // 5
APPROACH_FRAME_COUNT = 8  # before the gripper closes


def make_episode(grasp_y):
    """The hand descends to the table at `grasp_y` metres, closes, and rises again."""
    samples = list(generate_sample_observations(CAMERA_COUNT, FRAME_COUNT))
    start_ns, start_pose = samples[0].stamp_ns, samples[0].hand.pose
    times = np.arange(FRAME_COUNT) * FRAME_PERIOD_NS / SECOND
    displacement = np.array([0.5, grasp_y, 0.02]) - start_pose[:3, 3]
    fractions = np.interp(times, (0, 1.8, 2.4, 4), (0, 1, 1, 0.3))
    poses = np.array([make_pose(x * displacement) @ start_pose for x in fractions])
    widths = np.interp(times, (1.8, 2.2), (0.08, 0.03))
    hands = map(EndEffectorState, poses, widths, np.gradient(widths, times))
    observations = [
        replace(sample, stamp_ns=start_ns + index * FRAME_PERIOD_NS, hand=hand)
        for index, (sample, hand) in enumerate(zip(samples, hands, strict=True))
    ]
    trajectory = EndEffectorTrajectory(start_ns, times, poses, widths)
    labels = EpisodeLabels(trajectory, instructions=("lift the cube",))
    return InMemorySource(f"grasp at y={grasp_y}", observations, labels)


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """The model, its episodes, and the device types of the gradients at each optimizer step."""
    episodes, gradient_devices = [make_episode(-0.05), make_episode(0.05)], []
    output_directory = tmp_path_factory.mktemp("dense")

    def record_gradient_devices(optimizer, *_):
        gradients = [x.grad for group in optimizer.param_groups for x in group["params"]]
        gradient_devices.append({x.device.type for x in gradients if x is not None})

    config = TrainConfig(load_model().config.encoder, STEP_COUNT)
    with (
        pytest.MonkeyPatch.context() as patch,
        register_optimizer_step_post_hook(record_gradient_devices),
    ):
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        train_policy(episodes, config, output_directory)
    model = DenseModel.load(output_directory)
    return SimpleNamespace(model=model, episodes=episodes, gradient_devices=gradient_devices)


def load_pipeline(model, device):
    return create_pipeline(model, CAMERA_COUNT, Runtime("pytorch", torch.device(device)))


def test_every_training_step_runs_on_gpu(training_run):
    assert training_run.gradient_devices == [{"cuda"}] * STEP_COUNT


def test_cuda_graph_actions_match_cpu(training_run):
    gpu_pipeline = load_pipeline(training_run.model, "cuda")
    reference = load_pipeline(training_run.model, "cpu")
    graph_class = torch.cuda.CUDAGraph
    for observation in training_run.episodes[0].observations[:APPROACH_FRAME_COUNT]:
        tokens, expected = gpu_pipeline.vision(observation), reference(observation)
        with mock.patch.object(
            graph_class, "replay", autospec=True, side_effect=graph_class.replay
        ) as replay:
            actual = gpu_pipeline.policy(tokens)
        assert replay.call_count == 1
        assert len(expected.poses), reference.policy.hold
        torch.testing.assert_close(
            gpu_pipeline.policy.heatmap.cpu(), reference.policy.heatmap, atol=0.02, rtol=0
        )
        np.testing.assert_allclose(actual.poses[:, :3, 3], expected.poses[:, :3, 3], atol=0.002)
        np.testing.assert_allclose(actual.poses[:, :3, :3], expected.poses[:, :3, :3], atol=0.01)
        np.testing.assert_allclose(actual.widths, expected.widths, atol=0.002)
