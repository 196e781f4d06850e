"""The rig file's description of a gripper that has no built-in model."""

from functools import cache, partial
from typing import Self

import numpy as np
from pydantic import Field, model_validator
from scipy.spatial.transform import Rotation

from perception.config.box import Box
from perception.config.parsing import ConfigSection
from perception.geometry import make_pose
from perception.robots.gripper_model import MAX_SUPPORTED_WIDTH, FingerJoint, GripperModel
from perception.robots.shapes import PartShape

_MAX_BODY_EXTENT = 0.3  # m from the flange
_MIN_GRASP_FRACTION = 0.1  # of `max_width`


class LinearWidthMap(ConfigSection):
    """A gripper's width as a linear function of some value."""

    open: float  # the value at `max_width`
    closed: float  # the value at a width of 0
    max_width: float = Field(gt=0, le=MAX_SUPPORTED_WIDTH)  # m

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.open == self.closed:
            raise ValueError("`open` and `closed` must differ")
        return self


class GripperJoint(LinearWidthMap):
    """The joint whose position gives a gripper's width."""

    name: str


class GripperGeometry(ConfigSection):
    """Metres from the flange, with z towards the fingertips and the fingers moving along y."""

    yaw: float = Field(ge=-np.pi - 0.01, le=np.pi + 0.01)  # rad about z, from the flange's axes
    tcp_offset: float = Field(gt=0, le=0.5)
    fingertip_overhang: float = Field(gt=0, le=0.1)
    finger_breadth: float = Field(gt=0, le=0.1)
    finger_thickness: float = Field(gt=0, le=0.1)
    body: dict[str, Box] = Field(min_length=1, max_length=8)  # without the fingers

    @property
    def palm_offset(self) -> float:
        return max(box.max[2] for box in self.body.values())

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if max(abs(x) for box in self.body.values() for x in box.min + box.max) > _MAX_BODY_EXTENT:
            raise ValueError(f"`body` reaches past {_MAX_BODY_EXTENT} m; give it in metres")
        if not 0 < self.palm_offset < self.tcp_offset:
            raise ValueError("the largest z in `body` must be between 0 and `tcp_offset`")
        return self


@cache
def build_gripper_model(geometry: GripperGeometry, joint: GripperJoint) -> GripperModel:
    """Cached, because a model's distance field is built once for each instance."""
    boxes = [(box.min, box.max) for box in geometry.body.values()]
    x, y = geometry.finger_breadth / 2, geometry.finger_thickness / 2
    tcp, overhang = geometry.tcp_offset, geometry.fingertip_overhang
    return GripperModel(
        name=joint.name,
        max_width=joint.max_width,
        min_grasp_width=_MIN_GRASP_FRACTION * joint.max_width,
        joints=(FingerJoint(**joint.model_dump()),),
        mount_pose=make_pose((0, 0, 0), Rotation.from_euler("z", geometry.yaw)),
        tcp_offset=tcp,
        palm_offset=geometry.palm_offset,
        fingertip_overhang=overhang,
        finger_breadth=geometry.finger_breadth,
        finger_thickness=geometry.finger_thickness,
        fingertip_box=((-x, 0, tcp - overhang), (x, y, tcp + overhang)),
        body_radius=float(np.linalg.norm(np.abs(boxes).max(1)[:, :2], axis=1).max()),
        load_body_shape=partial(PartShape.from_boxes, *boxes),
    )
