"""Open-loop errors on held-out episodes by phase, and the motions that are not learnt."""

from typing import Any, NamedTuple

import numpy as np
import torch

from perception.geometry import Array
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import Keyframe, LocalPoints
from perception.policies.dense.network import DenseNetwork
from perception.policies.dense.training.dataset import DenseDataset
from perception.policies.dense.training.labels import EXECUTED_STEP
from perception.policies.dense.training.losses import compute_displacements
from perception.policies.dense.training.objective import DETECTOR_BATCH_SIZE, DenseObjective
from perception.vision.scene import get_hand_positions

_MIN_FRAME_COUNT = 5  # in a phase, for it to be reported
_MIN_TRANSLATION, _MIN_ROTATION = 0.01, 0.1  # m and rad in one step, to count as motion
_MIN_REPRODUCED_FRACTION = 0.5
_CONFIDENCE_PERCENTILE = 2
# Log-odds. A few validation episodes understate the spread between scenes.
_START_MARGIN, _TRACKING_MARGIN = 1.5, 3.5
_MAX_GRIPPER_ERROR_RATE, _MAX_KEYFRAME_ERROR = 0.15, 0.02


class Predictions(NamedTuple):
    """One row for each frame. Each `expected` field is the demonstration's."""

    translations: Array
    expected_translations: Array
    rotations: Array
    expected_rotations: Array
    widths: Array
    expected_widths: Array
    keyframe_errors: Array  # m, at the next event
    confidences: Array


@torch.no_grad()
def predict_frames(
    network: DenseNetwork, config: DenseConfig, dataset: DenseDataset
) -> Predictions:
    objective, rows = DenseObjective(network, config, dataset).eval(), np.arange(len(dataset))
    views = np.argwhere(np.arange(dataset.view_counts.max()) < dataset.view_counts[:, None])
    for batch in np.array_split(views, len(views) // DETECTOR_BATCH_SIZE + 1):
        keypoints, local, _ = objective.detect_keypoints(batch[:, 0], batch[:, 1])
        objective.store_detections(batch[:, 0], batch[:, 1], keypoints, local)
    fused = network.fusion(objective.load_history(rows)).keypoints
    local_points = objective.local_points.sum(1) / objective.is_stored.sum(1)[:, None, None]
    labels = dataset.labels
    hands, trails, targets, keyframes = (
        dataset.to_tensor(x[dataset.samples])
        for x in (labels.hands, labels.trails, labels.targets, labels.keyframes)
    )
    instructions = objective.embed_instructions(rows)
    actions = network.action_head(
        fused, LocalPoints.unpack(local_points), hands, trails, instructions, network.table_height
    )
    translations, rotations = compute_displacements(hands, targets, config.memory.step)
    step = min(EXECUTED_STEP, config.horizon - 1)
    columns = (
        *(actions.translations[:, step], translations[:, step]),
        *(actions.rotations[:, step], rotations[:, step]),
        *(config.max_width * actions.width_logits[:, 0, 0].sigmoid(), targets[:, 0, 12]),
        (fused.position - get_hand_positions(keyframes))[:, Keyframe.NEXT_EVENT].norm(dim=1),
        fused.confidence[:, Keyframe.NEXT_EVENT, 0],
    )
    return Predictions(*(x.cpu().numpy() for x in columns))


def calibrate_confidences(predictions: Predictions, dataset: DenseDataset) -> dict[str, float]:
    """The thresholds of `DenseConfig`. Neither exceeds 0, where the anchor is probably in view."""
    labels, samples = dataset.labels, dataset.samples
    is_moving = (labels.time_rates[samples] > 0.5) & labels.has_keyframes[samples]
    is_starting = is_moving & (labels.segments[samples] == 0)

    def compute_threshold(mask: Array, margin: float) -> float:
        confidences = predictions.confidences[mask if mask.any() else np.s_[:]]
        return float(np.percentile(confidences, _CONFIDENCE_PERCENTILE)) - margin

    return {
        "start_confidence": min(compute_threshold(is_starting, _START_MARGIN), 0.0),
        "min_confidence": min(compute_threshold(is_moving, _TRACKING_MARGIN), -2.0),
    }


def summarize_phases(
    predictions: Predictions, config: DenseConfig, dataset: DenseDataset
) -> dict[str, Any]:
    """The `phases` and `failures` of `training.json`. Pauses are excluded."""
    labels, samples = dataset.labels, dataset.samples
    is_moving = (labels.time_rates[samples] > 0.5) & labels.has_action[samples]
    is_last = labels.is_last_keyframe[samples, Keyframe.NEXT_EVENT]
    is_closed = labels.targets[samples, 0, 12] < config.max_width / 2
    masks = {
        "approach": ~is_closed & ~is_last,
        "grasped": is_closed & ~is_last,
        "final motion": is_last,
    }
    phases, failures = {}, []
    for name, mask in masks.items():
        if (mask & is_moving).sum() >= _MIN_FRAME_COUNT:
            phase = Predictions(*(x[mask & is_moving] for x in predictions))
            phases[name] = _compute_errors(phase, config)
            failures += [
                f"{name}: {x}" for x in _list_failures(phase, phases[name], name != "final motion")
            ]
    return {"phases": phases, "failures": failures}


def _compute_errors(phase: Predictions, config: DenseConfig) -> dict[str, float]:
    position_errors = np.linalg.norm(phase.translations - phase.expected_translations, axis=1)
    rotation_errors = np.linalg.norm(phase.rotations - phase.expected_rotations, axis=1)
    is_wrong = np.abs(phase.widths - phase.expected_widths) > config.max_width / 2
    errors = {
        "position_mm": 1000 * np.median(position_errors),
        "rotation_deg": np.degrees(np.median(rotation_errors)),
        "gripper_error_percent": 100 * is_wrong.mean(),
        "keyframe_mm": 1000 * np.median(phase.keyframe_errors),
    }
    return {"frames": len(is_wrong)} | {name: round(float(x), 1) for name, x in errors.items()}


def _list_failures(phase: Predictions, errors: dict[str, float], has_event: bool) -> list[str]:
    failures = []
    for name, actual, expected, threshold in (
        ("translation", phase.translations, phase.expected_translations, _MIN_TRANSLATION),
        ("rotation", phase.rotations, phase.expected_rotations, _MIN_ROTATION),
    ):
        is_large = np.linalg.norm(expected, axis=1) > threshold
        if is_large.sum() >= _MIN_FRAME_COUNT:
            fraction = (actual * expected)[is_large].sum() / np.square(expected[is_large]).sum()
            if fraction < _MIN_REPRODUCED_FRACTION:
                failures.append(f"it reproduces {max(fraction, 0):.0%} of the demonstrated {name}")
    if errors["gripper_error_percent"] > 100 * _MAX_GRIPPER_ERROR_RATE:
        failures.append(f"the gripper is wrong in {errors['gripper_error_percent']:.0f}% of frames")
    if has_event and errors["keyframe_mm"] > 1000 * _MAX_KEYFRAME_ERROR:
        failures.append(f"the next grasp or release is off by {errors['keyframe_mm']:.0f} mm")
    return failures
