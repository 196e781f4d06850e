"""The fixed geometry that replaces a camera's calibration, for data sets that have none.

It maps any image onto one rectangle of the base's xy plane, so a point encodes only a position in
the image. A model that is trained with it must also run with it.
"""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from perception.intrinsics import Intrinsics
from perception.types import CameraView, Observation

ViewT = TypeVar("ViewT", bound=CameraView)

_HEIGHT = 1.0  # m above the base plane
_PLANE_SIZE = (1.0, 0.75)  # m that the image's width and height cover
# Looks down. As for a camera that faces the arm, right in the image is +y, and down is +x.
NOMINAL_POSE = np.array([[0, 1, 0, 0.5], [1, 0, 0, 0], [0, 0, -1, _HEIGHT], [0, 0, 0, 1]])


def make_nominal_intrinsics(width: int, height: int) -> Intrinsics:
    fx, fy = _HEIGHT * width / _PLANE_SIZE[0], _HEIGHT * height / _PLANE_SIZE[1]
    return Intrinsics(width, height, fx, fy, (width - 1) / 2, (height - 1) / 2)


def use_nominal_camera(view: ViewT) -> ViewT:
    """A view that is nominal already keeps its intrinsics, which a crop may have changed."""
    if np.array_equal(view.pose, NOMINAL_POSE):
        return view
    intrinsics = make_nominal_intrinsics(view.intrinsics.width, view.intrinsics.height)
    return replace(view, intrinsics=intrinsics, pose=NOMINAL_POSE)


def use_nominal_cameras(observation: Observation) -> Observation:
    return replace(observation, frames=tuple(map(use_nominal_camera, observation.frames)))
