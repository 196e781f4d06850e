"""Synthetic missed grasps, which successful demonstrations never show.

A sample shortly before a grasp gets a history in which the fingers closed on nothing. Its label
stays the approach, with the gripper open.
"""

from typing import NamedTuple

import numpy as np

from perception.geometry import Array
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import Keyframe
from perception.policies.dense.training.labels import MotionLabels

_PROBABILITY = 0.15
_MAX_DISTANCE = 0.1  # m from the grasp
_OPEN_FRACTION = 0.9  # of `max_width`
_FINGER_SPEED = 0.1  # m/s
_WIDTH, _RATE = 12, 13  # indices in a hand vector


class HandSamples(NamedTuple):
    hands: Array
    trails: Array
    targets: Array


def add_missed_grasps(
    labels: MotionLabels, samples: Array, config: DenseConfig, rng: np.random.Generator
) -> HandSamples:
    """Episodes that close the gripper fully, as for pushing, are left as they are."""
    hands, trails, targets = result = HandSamples(
        labels.hands[samples], labels.trails[samples], labels.targets[samples]
    )
    offsets = labels.keyframes[samples, Keyframe.NEXT_EVENT, 3:12:4] - hands[:, 3:12:4]
    is_eligible = (
        (hands[:, _WIDTH] > _OPEN_FRACTION * config.max_width)
        & ~labels.has_empty_grasp[samples]
        & ~labels.is_last_keyframe[samples, Keyframe.NEXT_EVENT]
        & (np.linalg.norm(offsets, axis=1) < _MAX_DISTANCE)
    )
    for index in np.flatnonzero(is_eligible & (rng.random(len(samples)) < _PROBABILITY)):
        stroke = hands[index, _WIDTH]
        travel = stroke * max(rng.uniform(0.6, 2.8), 1)  # m along the trail since it began to close
        for lag_index, lag in enumerate(config.trail_lags):
            if 0 < travel - lag < 2 * stroke:
                trails[index, lag_index] = hands[index]
                trails[index, lag_index, _WIDTH] = abs(stroke - (travel - lag))
        if travel < 2 * stroke:
            targets[index, :, _WIDTH] = stroke
            hands[index, _WIDTH] = travel - stroke
            hands[index, _RATE] = _FINGER_SPEED * (1 if travel > stroke else -rng.random())
    return result
