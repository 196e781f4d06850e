"""`perception train policy`: episodes to a model directory."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from perception.datasets.episode_source import EpisodeSource
from perception.datasets.feature_cache import STATISTICS_VIEW_COUNT
from perception.datasets.gripper_events import detect_gripper_events
from perception.datasets.table_height import estimate_table_height
from perception.errors import PerceptionError
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.hand_trail import embed_hand_vectors
from perception.policies.dense.model import DenseModel
from perception.policies.dense.network import DenseNetwork
from perception.policies.dense.training.dataset import DenseDataset
from perception.policies.dense.training.fine_tuning import (
    copy_weights,
    inherit_settings,
    keep_other_tasks,
)
from perception.policies.dense.training.objective import DenseObjective
from perception.policies.dense.training.validation import (
    calibrate_confidences,
    predict_frames,
    summarize_phases,
)
from perception.policies.language.config import build_language_config
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.training_data import LabelledEpisode, TrainingData, load_training_data
from perception.robots.franka import FRANKA_HAND
from perception.training.config import TrainConfig, open_training_run
from perception.training.trainer import flush_denormals, select_training_device

_log = logging.getLogger(__name__)

_LEARNING_RATE, _FINE_TUNING_RATE, _WEIGHT_DECAY = 4e-3, 1.5e-3, 0.05
_MIN_TRAVEL = 0.01  # m, for an episode to count as a demonstration
_MAX_CALIBRATION_EPISODES = 20
_INTERMEDIATE_WIDTH_RADIUS = 0.35  # of `max_width`, around its half
_MIN_INTERMEDIATE_FRACTION = 0.1  # of the samples; fewer are transitions between two commands


def train_policy(
    episodes: list[EpisodeSource], train_config: TrainConfig, output_directory: Path
) -> dict[str, Any]:
    """Returns what is also written to `training.json`."""
    initial = DenseModel.load(path) if (path := train_config.pretrained_path) else None
    initial_config, initial_network = (initial.config, initial.network) if initial else (None, None)
    data = load_dense_data(episodes, train_config, initial_config)
    data = inherit_settings(data, initial_config) if initial_config else data
    training, validation = _select_demonstrations(data)
    config = _build_config(data, training, initial_config)
    device = select_training_device()
    dataset = DenseDataset(training, config, device)
    torch.manual_seed(train_config.seed)
    network = DenseNetwork(config).to(device)
    if initial:
        copy_weights(network, config.language, initial)
    else:
        rows = dataset.sample_rows(np.random.default_rng(0), STATISTICS_VIEW_COUNT)
        network.detector.point_encoder.set_feature_statistics(dataset.load_scene(rows, 0 * rows))
    network.table_height.fill_(estimate_table_height(dataset.episodes))

    paths = [x.features.path for x in training]
    run = open_training_run(train_config, output_directory, paths, initial_network, config)
    with run as (trainer, summary), flush_denormals():
        objective = DenseObjective(network, config, dataset)
        learning_rate = _FINE_TUNING_RATE if initial else _LEARNING_RATE
        trainer.fit(
            "policy", objective, objective, train_config.steps, learning_rate, _WEIGHT_DECAY
        )
        with torch.no_grad():
            network.example_embedding.copy_(objective.embed_instructions(np.array([0])).clone())
        scored = DenseDataset(validation or training[:_MAX_CALIBRATION_EPISODES], config, device)
        predictions = predict_frames(network, config, scored)
        fields: dict[str, Any] = calibrate_confidences(predictions, scored)
        fields["is_width_continuous"] = _has_intermediate_widths(dataset, config)
        config = config.model_copy(update=fields)
        if validation:
            summary["held_back"] = [x.features.source.name for x in validation]
            summary |= summarize_phases(predictions, config, scored)
        model = DenseModel(config, network.requires_grad_(False).cpu())
        (keep_other_tasks(model, initial) if initial else model).save(output_directory)
    return summary


def load_dense_data(
    episodes: list[EpisodeSource], train_config: TrainConfig, initial: DenseConfig | None = None
) -> TrainingData:
    """Caches the episodes' tokens. A fine-tuned model keeps its own token settings."""
    if initial:
        return load_training_data(
            episodes, train_config, initial, initial.encoder.points == "depth"
        )
    metadata, points = [episode.read_metadata() for episode in episodes], "depth"
    if not all(x.is_calibrated for x in metadata):
        points = "image"
        _log.info(
            "Some episodes have no camera calibration, so this model ignores the rig's, "
            "and needs each camera where it was in the recordings."
        )
    elif not all(x.has_depth for x in metadata):
        points = "rays"
        _log.info("Some episodes have no depth, so this model uses camera rays, and never depth.")
    encoder = train_config.encoder.model_copy(update={"points": points, "point_colors": "mean"})
    train_config = replace(train_config, encoder=encoder)
    return load_training_data(episodes, train_config, None, needs_depth=points == "depth")


def _select_demonstrations(
    data: TrainingData,
) -> tuple[list[LabelledEpisode], list[LabelledEpisode]]:
    """Training and validation sets. Only an episode without motion is left out."""
    demonstrations = []
    for episode in data.label_episodes():
        if np.ptp(embed_hand_vectors(episode.features.hand_states), axis=0).max() < _MIN_TRAVEL:
            _log.warning("Leaving out %s: the arm never moves.", episode.features.source.location)
        else:
            demonstrations.append(episode)
    if not demonstrations:
        raise PerceptionError("The arm never moves in these bags, so there is nothing to imitate.")
    if all(x.features.correction_spans == () for x in demonstrations):
        raise PerceptionError(
            "These bags are rollouts without a correction, so there is nothing to imitate."
        )
    return data.split_episodes(demonstrations)


def _has_intermediate_widths(dataset: DenseDataset, config: DenseConfig) -> bool:
    """Without them, the width output is a probability, and following it would loosen a grasp."""
    fractions = dataset.labels.targets[dataset.labels.has_action, 0, 12] / config.max_width
    is_intermediate = np.abs(fractions - 0.5) < _INTERMEDIATE_WIDTH_RADIUS
    return config.moves_gripper and bool(is_intermediate.mean() > _MIN_INTERMEDIATE_FRACTION)


def _build_config(
    data: TrainingData, training: list[LabelledEpisode], initial: DenseConfig | None
) -> DenseConfig:
    language = build_language_config(
        [x.instruction for x in training], initial.language if initial else None
    )
    if not language.only_example:
        language = SentenceEncoder(language).config
    trajectories = [x.features.trajectory for x in training]
    fields: dict[str, Any] = data.config_fields | {
        "language": language,
        "moves_gripper": any(map(detect_gripper_events, trajectories)),
    }
    if not fields["moves_gripper"]:
        _log.warning(
            "The gripper never moves in these bags, so the policy will not move it. "
            "If it did move, the bags lack its joint states."
        )
    if initial:
        return initial.model_copy(update=fields | {"base": None})
    return DenseConfig(**fields, max_width=FRANKA_HAND.max_width)
