"""The description of a parallel gripper, in metres.

Sizes are in the frame `hand`: its origin is the gripper's mounting face, z points towards the
fingertips, and the fingers move along y.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perception.geometry import Array, Pose
from perception.robots.shapes import PartShape

MAX_SUPPORTED_WIDTH = 0.2  # m; a larger reading indicates wrong units

# The finger spheres' centres: m inside the finger box's sides, palm face and tip; m between them.
_SIDE_INSET, _PALM_INSET, _TIP_INSET, _SPHERE_SPACING = 0.015, 0.009, 0.0124, 0.025
_SPHERE_PADDING = 0.004  # m by which their radius exceeds half of `finger_breadth`
_MIN_SPHERE_RADIUS = 0.016  # m, so that neighbours overlap

Point = tuple[float, float, float]


class FingerJoint(NamedTuple):
    """A joint whose position gives the gripper's width by a linear map."""

    name: str  # follows the gripper's name prefix, if it has one
    open: float  # the position at `max_width`
    closed: float  # the position at a width of 0
    max_width: float

    def compute_width(self, position: float) -> float:
        return (position - self.closed) * (self.max_width / (self.open - self.closed))

    def compute_position(self, width: float) -> float:
        return self.closed + min(width / self.max_width, 1) * (self.open - self.closed)


@dataclass(frozen=True, eq=False, kw_only=True)
class GripperModel:
    name: str  # the rig's `gripper_model`
    max_width: float  # between the open fingers
    min_grasp_width: float  # a closed gripper that is wider than this holds an object
    joints: tuple[FingerJoint, ...]  # the width is the mean over those that a message has
    mount_pose: Pose  # of the frame `hand` in the arm's flange
    tcp_offset: float  # along z, to the point between the fingertips
    palm_offset: float  # along z, to the face that the fingers are mounted on
    fingertip_overhang: float  # along z, from the TCP to the fingers' ends
    finger_breadth: float  # of one finger, along x
    finger_thickness: float  # of one finger, along y
    fingertip_box: tuple[Point, Point]  # the lower and upper corner of the closed +y finger's pad
    body_radius: float  # around z, of a cylinder that encloses the body
    load_body_shape: Callable[[], PartShape]  # without the fingers; called on first use

    def __post_init__(self) -> None:
        requirements = {
            f"0 < min_grasp_width < max_width / 2 and max_width <= {MAX_SUPPORTED_WIDTH}": (
                0 < 2 * self.min_grasp_width < self.max_width <= MAX_SUPPORTED_WIDTH
            ),
            "0 < palm_offset < tcp_offset <= 0.5": 0 < self.palm_offset < self.tcp_offset <= 0.5,
            "positive finger_breadth, finger_thickness and body_radius": (
                min(self.finger_breadth, self.finger_thickness, self.body_radius) > 0
            ),
            "one or more joints, each with open != closed": (
                bool(self.joints) and all(joint.open != joint.closed for joint in self.joints)
            ),
        }
        for requirement, is_met in requirements.items():
            if not is_met:
                raise ValueError(f"Gripper model {self.name} needs {requirement} (SI units).")

    @property
    def finger_length(self) -> float:
        """From the palm to the TCP."""
        return self.tcp_offset - self.palm_offset

    @property
    def grasp_radius(self) -> float:
        """Of the sphere around the TCP that contains the fingertips at any width."""
        return 0.75 * self.max_width

    @cached_property
    def finger_box(self) -> Array:
        """[2, 3]: the lower and upper corner of the box around both open fingers."""
        x, y = self.finger_breadth / 2, self.max_width / 2 + self.finger_thickness
        tip = self.tcp_offset + self.fingertip_overhang
        return np.array([(-x, -y, self.palm_offset), (x, y, tip)])

    @cached_property
    def finger_spheres(self) -> Array:
        """[S, 4] centres and radii of a grid of spheres that approximates `finger_box`."""
        (_, _, palm), (x, y, tip) = self.finger_box
        ys = _space_evenly(_SIDE_INSET - y, y - _SIDE_INSET)
        zs = _space_evenly(palm + _PALM_INSET, tip - _TIP_INSET)
        radius = max(x + _SPHERE_PADDING, _MIN_SPHERE_RADIUS)
        return np.array([(0, centre_y, centre_z, radius) for centre_y in ys for centre_z in zs])

    def is_holding(self, width: float) -> bool:
        """Whether fingers at rest at `width` are neither closed nor open."""
        return self.min_grasp_width < width < self.max_width - self.min_grasp_width


def _space_evenly(start: float, end: float) -> Array:
    interval_count = int(np.ceil(abs(end - start) / _SPHERE_SPACING - 1e-9))
    return np.linspace(start, end, interval_count + 1)
