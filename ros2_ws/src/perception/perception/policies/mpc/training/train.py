"""`perception train planner`: trains a world model from unlabelled episodes, and saves it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from perception.datasets.episode_source import EpisodeSource
from perception.datasets.feature_cache import (
    STATISTICS_VIEW_COUNT,
)
from perception.errors import PerceptionError
from perception.geometry import compute_yaws, get_rotation
from perception.policies.modules.layers import compute_argmax
from perception.policies.mpc.config import PlannerConfig
from perception.policies.mpc.model import WorldModel, WorldNetwork
from perception.policies.mpc.training.contrastive_loss import GoalConvergentLoss
from perception.policies.mpc.training.dataset import PlayDataset
from perception.policies.mpc.training.detection_loss import DetectionLoss
from perception.policies.mpc.training.dynamics_loss import PushDynamicsLoss
from perception.policies.training_data import load_training_data
from perception.training.config import TrainConfig, open_training_run
from perception.training.trainer import Trainer, flush_denormals, select_training_device
from perception.utils.files import check_output_directory

_MIN_MOTION_RANGE = 0.02  # m


def train_planner(
    episodes: list[EpisodeSource],
    train_config: TrainConfig,
    output_directory: Path,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns what is also written to `training.json`."""
    check_output_directory(output_directory, overwrite)
    initial_model = (
        WorldModel.load(train_config.pretrained_path) if train_config.pretrained_path else None
    )
    initial_config = initial_model.config if initial_model else None
    has_depth = any(episode.read_metadata().has_depth for episode in episodes)
    output_directory.mkdir(parents=True, exist_ok=True)
    data = load_training_data(episodes, train_config, initial_config, has_depth)
    training, validation = data.training, data.validation
    fields: dict[str, Any] = data.config_fields | {"has_depth": has_depth}
    config = initial_config.model_copy(update=fields) if initial_config else PlannerConfig(**fields)
    if all(
        np.ptp(features.trajectory.poses[:, :3, 3], axis=0).max() < _MIN_MOTION_RANGE
        for features in training
    ):
        raise PerceptionError("The arm never moves in these bags, so there is nothing to learn.")

    cache_paths = [features.path for features in training]
    with open_training_run(
        train_config,
        output_directory,
        cache_paths,
        initial_model.network if initial_model else None,
    ) as (trainer, summary):
        model = fit_world_model(
            config,
            PlayDataset(training, select_training_device()),
            trainer,
            train_config.steps,
            initial_model,
        )
        summary["held_back"] = [features.source.name for features in validation]
        if validation and has_depth:
            summary["hand_error_mm"] = _compute_hand_error(
                model, PlayDataset(validation, torch.device("cpu"))
            )
        model.save(output_directory)
    return summary


def fit_world_model(
    config: PlannerConfig,
    dataset: PlayDataset,
    trainer: Trainer,
    step_count: int,
    initial_model: WorldModel | None = None,
) -> WorldModel:
    torch.manual_seed(trainer.seed)
    network = WorldNetwork(config).to(dataset.device).eval()
    learning_rate_scale = 0.3 if initial_model else 1.0
    if initial_model:
        network.load_state_dict(initial_model.network.state_dict())
    _fit_statistics(network, dataset, keep_feature_statistics=initial_model is not None)
    with flush_denormals():
        if config.has_depth:
            detection_loss = DetectionLoss(network.object_detector, dataset)
            trainer.fit(
                "object detector",
                network.object_detector,
                detection_loss,
                step_count,
                4e-3 * learning_rate_scale,
                weight_decay=0.03,
            )
            dynamics_loss = PushDynamicsLoss(
                network.push_dynamics, dataset, config.horizon, trainer.seed
            )
            trainer.fit(
                "push dynamics model",
                network.push_dynamics,
                dynamics_loss,
                step_count,
                5e-3 * learning_rate_scale,
                0.05,
            )
        contrastive_loss = GoalConvergentLoss(network.cape, dataset, config.horizon)
        trainer.fit(
            "embedding",
            network.cape,
            contrastive_loss,
            (step_count + 1) // 2,
            2e-3 * learning_rate_scale,
            0.05,
        )
    return WorldModel(config, network.requires_grad_(False).cpu())


def _fit_statistics(
    network: WorldNetwork, dataset: PlayDataset, keep_feature_statistics: bool
) -> None:
    if not keep_feature_statistics:
        network.object_detector.set_feature_statistics(
            dataset.load_scene(
                dataset.sample_views(np.random.default_rng(0), STATISTICS_VIEW_COUNT)
            ),
        )
    network.object_detector.table.fill_(dataset.table_height)
    poses = np.concatenate([episode.trajectory.motion.poses[::10] for episode in dataset.episodes])
    yaws = compute_yaws(poses)
    network.bounds.copy_(
        dataset.to_tensor(np.percentile(np.c_[poses[:, 2, 3], yaws], (2, 99), axis=0))
    )
    tilts = Rotation.from_euler("z", -yaws[:, None]) * get_rotation(poses)
    network.tilt.copy_(dataset.to_tensor(tilts.mean().as_matrix()))


def _compute_hand_error(model: WorldModel, dataset: PlayDataset) -> dict[str, float]:
    """Returns percentiles of the distance, in mm, between the detected and the measured hand."""
    detector, rng, errors = model.network.object_detector, np.random.default_rng(0), []
    for _ in range(16):
        views = dataset.sample_views(rng, 16)
        features = detector.extract_features(dataset.load_scene(views))
        detections = detector.detect_hand(features, compute_argmax(features.logits[:, 1:]))
        expected = np.array(
            [dataset.episodes[e].features.hand_states[frame, 3:12:4] for e, frame, _ in views]
        )
        distances = np.linalg.norm(detections.position.numpy() - expected, axis=1)
        errors += (1000 * distances[detections.presence[:, 0].numpy() > 0]).tolist()
    percentiles = (50, 95) if errors else ()
    return {
        f"p{percentile}": round(float(np.percentile(errors, percentile)), 1)
        for percentile in percentiles
    }
