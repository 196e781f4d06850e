import numpy as np
import torch

from perception.policies.language.config import build_language_config
from perception.policies.training_data import load_training_data
from perception.training.config import open_training_run
from toy_policy.config import ToyConfig
from toy_policy.policy import SCALE, ToyModel, ToyNetwork


def train_policy(episodes, train_config, output_directory):
    data = load_training_data(episodes, train_config)
    language = build_language_config([data.get_instruction(x) for x in data.training])
    config = ToyConfig(**data.config_fields, language=language)
    columns = zip(*(build_samples(episode, config) for episode in data.training), strict=True)
    features, hands, actions = (torch.from_numpy(np.concatenate(x)).float() for x in columns)
    torch.manual_seed(train_config.seed)
    network = ToyNetwork(config)

    def compute_loss(rng):
        rows = rng.integers(len(hands), size=32)
        return (network(features[rows], hands[rows])[0] - actions[rows]).abs().mean() / SCALE

    paths = [episode.path for episode in data.training]
    with open_training_run(train_config, output_directory, paths, None) as (trainer, summary):
        trainer.fit("toy network", network, compute_loss, train_config.steps)
        ToyModel(config, network).save(output_directory)
    return summary


def build_samples(episode, config):
    """Each frame's mean feature, hand state and future motion."""
    frame_count, camera_count = episode.camera_positions.shape[:2]
    features = episode.read_views(np.arange(frame_count * camera_count))["features"]
    features = features.reshape(frame_count, -1, config.channels).mean(1, "f4", keepdims=True)
    times = episode.times[:, None] + config.memory.step * np.arange(config.horizon + 1)
    positions = episode.trajectory.interpolate_pose(times.ravel())[:, :3, 3]
    positions = positions.reshape(*times.shape, 3)
    widths = episode.trajectory.interpolate_width(times[:, 1:, None])
    return features, episode.hand_states, np.dstack([positions[:, 1:] - positions[:, :1], widths])
