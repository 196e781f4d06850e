"""`perception train policy --architecture waypoint`: ordinary bags to a model directory."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from perception.datasets.episode_source import EpisodeSource
from perception.datasets.gripper_events import detect_gripper_events
from perception.policies.config import read_config, read_header
from perception.policies.language.config import LanguageConfig, build_language_config
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.training_data import load_training_data
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.network import PolicyNetwork
from perception.policies.waypoint.training import keypoint_loss
from perception.policies.waypoint.training.action_loss import ActionHeadLoss
from perception.policies.waypoint.training.examples import build_examples
from perception.policies.waypoint.training.grounding_loss import GroundingLoss
from perception.policies.waypoint.training.instruction_loss import InstructionDataset
from perception.policies.waypoint.training.subgoal_loss import SubgoalLoss
from perception.policies.waypoint.training.tracking_loss import DetectionDataset
from perception.policies.waypoint.training.views import Example, ViewDataset
from perception.training.config import TrainConfig, open_training_run
from perception.training.trainer import Trainer, flush_denormals, select_training_device
from perception.utils.files import check_output_directory

_log = logging.getLogger(__name__)

_SMALL_DATASET_SIZE = 25  # demonstrations


def train_policy(
    episodes: list[EpisodeSource],
    train_config: TrainConfig,
    output_directory: Path,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns what is also written to `training.json`."""
    config, training, validation, initial_model = collect_examples(
        episodes, train_config, output_directory, overwrite
    )
    if not (initial_model or train_config.from_scratch) and _is_similar_to_shipped_model(
        config, training + validation
    ):
        _log.info(
            "With so few demonstrations, this starts from the shipped policy. --afresh does not."
        )
        initial_model = WaypointModel.load()
    if not config.moves_gripper:
        _log.warning(
            "The gripper never moves in these bags, so the policy will not move it. "
            "If it did move, the bags lack its joint states."
        )
    data = [example.features.path for example in training]
    with open_training_run(
        train_config,
        output_directory,
        data,
        initial_model.network if initial_model else None,
        config.waypoints,
    ) as (
        trainer,
        summary,
    ):
        model = fit_network(config, training, trainer, train_config.steps, initial_model)
        if validation:
            summary["held_back"] = [example.features.source.name for example in validation]
            if len(errors := 1000 * compute_waypoint_errors(model, validation)):
                summary["waypoint_error_mm"] = {
                    f"p{level}": round(float(np.percentile(errors, level)), 1) for level in (50, 95)
                }
        model.save(output_directory)
    return summary


def _is_similar_to_shipped_model(config: WaypointConfig, examples: list[Example]) -> bool:
    """The shipped weights help a few pick-and-place demonstrations, but not other data."""
    shipped = read_config(None, WaypointConfig)
    return (
        len(examples) <= _SMALL_DATASET_SIZE
        and all(set(example.demonstration.kinds) == {"close", "open"} for example in examples)
        and (config.encoder, config.tool) == (shipped.encoder, shipped.tool)
    )


def collect_examples(
    episodes: list[EpisodeSource],
    train_config: TrainConfig,
    output_directory: Path,
    overwrite: bool,
) -> tuple[WaypointConfig, list[Example], list[Example], WaypointModel | None]:
    """Returns the config, the training and validation examples, and the model to fine-tune."""
    check_output_directory(output_directory, overwrite)
    initial_model = None
    if directory := train_config.pretrained_path:
        initial_model = WaypointModel.load(
            directory, "trunk" if read_header(directory).kind == "trunk" else "policy"
        )
    initial_config = initial_model.config if initial_model else None
    language = SentenceEncoder(initial_config.language if initial_config else LanguageConfig())
    output_directory.mkdir(parents=True, exist_ok=True)  # fail now, not after the training
    data = load_training_data(episodes, train_config, initial_config)
    training, validation = build_examples(data)
    fields = data.config_fields
    if initial_config:
        fields = fields | initial_config.model_dump(include={"point_encoder", "hidden_sizes"})
    config = make_policy_config(training, validation, language.config, **fields)
    return config, training, validation, initial_model


def make_policy_config(
    training: list[Example], validation: list[Example], language: LanguageConfig, **fields: Any
) -> WaypointConfig:
    """`fields` are the config's other fields, which do not depend on the examples."""
    return WaypointConfig(
        **fields,
        waypoints=max(len(example.demonstration.events) for example in training + validation),
        moves_gripper=any(
            detect_gripper_events(example.demonstration.motion) for example in training
        ),
        language=build_language_config([example.instruction for example in training], language),
    )


def fit_network(
    config: WaypointConfig,
    examples: list[Example],
    trainer: Trainer,
    steps: int,
    initial_model: WaypointModel | None = None,
) -> WaypointModel:
    torch.manual_seed(trainer.seed)
    device = select_training_device()
    network = PolicyNetwork(config).to(device).eval()
    views = ViewDataset(examples, config.waypoints, device)
    instructions = InstructionDataset(examples, config, device)
    if initial_model:
        network.load_state_dict(
            initial_model.network.state_dict() | {"example_steps": network.example_steps}
        )
    keypoint_loss.fit_statistics(
        network.keypoint_detector, views, keep_features=initial_model is not None
    )
    keypoint_loss.extend_allowed_yaws(network.tracker, views)
    is_fine_tuning = initial_model is not None and initial_model.config.kind == "policy"
    rate_scale = 0.3 if is_fine_tuning else 1.0
    # The small networks converge in about the same step count for any data set size.
    short_steps = min(steps, 2000 + steps // 8)

    with flush_denormals():
        grounding = GroundingLoss(network, views, instructions)
        trainer.fit(
            "instruction parser",
            network.instruction_parser,
            grounding.compute_language_loss,
            short_steps,
            3e-3 * rate_scale,
        )
        trainer.fit(
            "memory attention",
            network.memory_attention,
            grounding.make_memory_loss(),
            short_steps // 2 + 1,
            5e-3 * rate_scale,
        )
        detector_modules = nn.ModuleList(
            [network.instruction_parser.to_anchor, network.keypoint_detector]
        )
        loss = keypoint_loss.KeypointLoss(
            network, views, instructions.compute_steps(network.instruction_parser)
        )
        trainer.fit(
            "keypoint detector", detector_modules, loss, steps, 3e-3 * rate_scale, weight_decay=0.05
        )
        parsed_steps = instructions.compute_steps(network.instruction_parser)
        network.example_steps.copy_(parsed_steps[0])

        detections = DetectionDataset(network, views, parsed_steps)
        trainer.fit(
            "tracker",
            network.tracker,
            detections.compute_loss,
            short_steps // 2 + 1,
            1e-2 * rate_scale,
        )
        subgoal_loss = partial(
            SubgoalLoss(views, detections, parsed_steps, trainer.seed), network.subgoal_classifier
        )
        trainer.fit(
            "subgoal classifier",
            network.subgoal_classifier,
            subgoal_loss,
            2 * short_steps,
            1e-2 * rate_scale,
        )

        time_offsets = config.memory.step * np.arange(1, config.horizon + 1)
        action_loss = ActionHeadLoss(
            [example.demonstration for example in examples],
            parsed_steps,
            time_offsets,
            trainer.seed,
        )
        if not is_fine_tuning:
            action_loss.fit_statistics(network.action_head)
        trainer.fit(
            "action head",
            network.action_head,
            partial(action_loss, network.action_head),
            3 * short_steps,
            4e-3 * rate_scale,
            weight_decay=0.05,
        )
    return WaypointModel(config, network.requires_grad_(False).cpu())


def compute_waypoint_errors(model: WaypointModel, examples: list[Example]) -> Any:
    """Waypoint position errors in metres, over the frames of `examples`."""
    cpu, network = torch.device("cpu"), model.network
    steps = InstructionDataset(examples, model.config, cpu).compute_steps(
        network.instruction_parser
    )
    return DetectionDataset(
        network, ViewDataset(examples, model.config.waypoints, cpu), steps
    ).compute_errors()
