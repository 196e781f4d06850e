"""Data augmentation: random crops and colour jitter."""

from dataclasses import replace

import cv2
import numpy as np

from perception.types import Frame, Observation

_MIN_CROP_FRACTION = 0.7  # of each side; crops move the scene across patches and change its scale


def augment_observation(observation: Observation, rng: np.random.Generator) -> Observation:
    return replace(
        observation, frames=tuple(_augment_frame(frame, rng) for frame in observation.frames)
    )


def _augment_frame(frame: Frame, rng: np.random.Generator) -> Frame:
    size = np.array(frame.color.shape[:2])
    crop_fraction = (rng.uniform(_MIN_CROP_FRACTION, 1.1) * rng.uniform(0.9, 1.1, 2)).clip(max=1)
    height, width = (size * crop_fraction).astype(int).tolist()
    top, left = rng.integers(size - (height, width) + 1).tolist()
    window = np.s_[top : top + height, left : left + width]

    # Hue barely changes: it may be the only cue that distinguishes a task's objects.
    saturation = rng.uniform(0.75, 1.25)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    gain = rng.uniform(0.7, 1.3) * rng.uniform(0.9, 1.1, (3, 1))
    return replace(
        frame,
        color=cv2.transform(frame.color[window], gain * saturation_matrix),
        depth=None if frame.depth is None else np.ascontiguousarray(frame.depth[window]),
        intrinsics=frame.intrinsics.crop_to_roi(left, top, width, height),
    )
