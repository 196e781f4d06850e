"""The mapping file's schema: which features of a data set hold the arm, gripper and cameras."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, field_validator, model_validator
from scipy.spatial.transform import Rotation

from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.gripper import LinearWidthMap
from perception.config.parsing import ConfigSection
from perception.datasets.lerobot.state_vector import orthonormalize_columns
from perception.geometry import Array, Pose, make_pose
from perception.robots.franka import FRANKA_HAND
from perception.robots.gripper_model import GripperModel
from perception.robots.names import find_wrist_link
from perception.robots.registry import DEFAULT_ROBOT_MODEL, ROBOT_MODELS
from perception.robots.robot_model import RobotModel

Columns = Mapping[str, Array]
"""[rows, columns] for each feature key."""

MAX_CAMERAS = 3

_JOINT_LIMIT_MARGIN = 0.1  # rad
_GRIPPER_RANGE_MARGIN = 0.25  # of the range from `closed` to `open`
_UNIT_NORM_TOLERANCE = 0.02
_ROTATION_SIZES = {
    "quaternion_xyzw": 4,
    "quaternion_wxyz": 4,
    "euler_xyz": 3,
    "rotation_vector": 3,
    "matrix_columns": 6,
}
# LIBERO's poses are in its world frame. These are the base's positions in its table and kitchen,
# study, living room and floor scenes. Every episode starts near one position in the base frame.
_LIBERO_BASES = np.array([(-0.66, 0, 0.912), (-0.75, 0, 0.912), (-0.51, 0, 0.42), (-0.6, 0, 0)])
_LIBERO_START, _LIBERO_START_TOLERANCE = np.array([0.455, 0, 0.26]), 0.08


class Selection(NamedTuple):
    key: str
    indices: tuple[int, ...] | None  # None is every column


def parse_selector(text: str) -> Selection:
    """`text` is `key`, `key[3]`, `key[0:7]` or `key[0,2,4]`."""
    if not (
        match := re.fullmatch(r"([^][]+)(?:\[(?:(\d{1,4}):(\d{1,4})|(\d+(?:, *\d+)*))])?", text)
    ):
        raise ValueError(f"expected KEY, KEY[3], KEY[0:7] or KEY[0,2,4], got {text!r}")
    key, start, stop, items = match.groups()
    if start:
        return Selection(key, tuple(range(int(start), int(stop))))
    return Selection(key, tuple(map(int, items.split(","))) if items else None)


def select_columns(columns: Columns, selector: str, count: int) -> Array:
    """[rows, count]. Raises ValueError for another column count, or a value that is not finite."""
    key, indices = parse_selector(selector)
    values = columns[key]
    if indices is not None:
        if max(indices, default=0) >= values.shape[1]:
            raise ValueError(f"{selector} is out of range: {key} has {values.shape[1]} columns")
        values = values[:, list(indices)]
    if values.shape[1] != count:
        raise ValueError(f"{selector} has {values.shape[1]} columns, but {count} are expected")
    if not np.isfinite(values).all():
        raise ValueError(f"{selector} has values that are not finite")
    return values


def _validate_selector(text: str) -> str:
    parse_selector(text)
    return text


Selector = Annotated[str, AfterValidator(_validate_selector)]


class ArmMapping(ConfigSection):
    """The measured state: `joints`, or else a pose. No default is one that values cannot verify."""

    joints: Selector | None = None
    position: Selector | None = None
    rotation: Selector | None = None
    rotation_format: str | None = None  # a key of `_ROTATION_SIZES`
    link: Literal["link8", "hand", "hand_tcp"] | None = None  # whose pose this is
    base_position: tuple[float, float, float] | Literal["libero"] = (0, 0, 0)  # m
    angle_unit: Literal["rad", "deg"] = "rad"
    length_unit: Literal["m", "mm"] = "m"

    @model_validator(mode="after")
    def _check_completeness(self) -> Self:
        pose_fields = (self.position, self.rotation, self.rotation_format, self.link)
        if any(pose_fields) if self.joints else not all(pose_fields):
            raise ValueError(
                "give either `joints`, or all of `position`, `rotation`, `rotation_format` and "
                "`link` (link8 for the flange, hand, or hand_tcp between the fingertips)"
            )
        if self.rotation_format not in (None, *_ROTATION_SIZES):
            raise ValueError(f"`rotation_format` must be one of {', '.join(_ROTATION_SIZES)}")
        return self

    @property
    def selectors(self) -> list[str]:
        return list(filter(None, (self.joints, self.position, self.rotation)))

    def read_joints(self, columns: Columns) -> Array | None:
        """[rows, 7] in rad. Raises ValueError for angles that no supported arm reaches."""
        if self.joints is None:
            return None
        q = self._convert_angles(select_columns(columns, self.joints, 7))
        limits = [robot.limits for robot in ROBOT_MODELS.values()]
        lower = np.min([x.lower for x in limits], axis=0) - _JOINT_LIMIT_MARGIN
        upper = np.max([x.upper for x in limits], axis=0) + _JOINT_LIMIT_MARGIN
        if len(violations := np.argwhere((q < lower) | (q > upper))):
            row, joint = violations[0]
            raise ValueError(
                f"{self.joints} gives joint {joint + 1} an angle of {q[row, joint]:.3g} rad, "
                "which is outside a Franka's limits; check the columns and `angle_unit`"
            )
        return q

    def read_poses(self, columns: Columns, robot: RobotModel) -> Pose:
        """The point between the fingertips, in the base frame, for one episode."""
        if (q := self.read_joints(columns)) is not None:
            return robot.forward_kinematics(q)
        positions = select_columns(columns, str(self.position), 3)
        positions = positions * (0.001 if self.length_unit == "mm" else 1)
        is_libero = self.base_position == "libero"
        positions -= _find_libero_base(positions[0]) if is_libero else np.array(self.base_position)
        distances = np.linalg.norm(positions - robot.shoulder_position, axis=1)
        if distances.max() > robot.max_reach:
            raise ValueError(
                f"{self.position} is {distances.max():.3g} m from the shoulder, which is out of "
                "reach; check `length_unit` and `base_position`"
            )
        link_pose = robot.forward_kinematics(robot.home, str(self.link))
        tcp_in_link = np.linalg.inv(link_pose) @ robot.forward_kinematics(robot.home)
        return np.asarray(make_pose(positions, self._read_rotations(columns)) @ tcp_in_link)

    def _read_rotations(self, columns: Columns) -> Rotation:
        selector, name = str(self.rotation), str(self.rotation_format)
        values = select_columns(columns, selector, size := _ROTATION_SIZES[name])
        if size == 3:
            if abs(angles := self._convert_angles(values)).max() > 2 * np.pi + 0.01:
                raise ValueError(f"{selector} exceeds 2π; check `angle_unit`")
            is_euler = name == "euler_xyz"
            return Rotation.from_euler("xyz", angles) if is_euler else Rotation.from_rotvec(angles)
        if not has_unit_norm(values.reshape(-1, 4 if size == 4 else 3)):
            raise ValueError(f"{selector} does not have the unit length that {name} needs")
        if size == 6:
            return Rotation.from_matrix(orthonormalize_columns(values))
        return Rotation.from_quat(values, scalar_first=name == "quaternion_wxyz")

    def _convert_angles(self, angles: Array) -> Array:
        return np.radians(angles) if self.angle_unit == "deg" else angles


def has_unit_norm(vectors: Array) -> bool:
    return bool(abs(np.linalg.norm(vectors, axis=1) - 1).max() < _UNIT_NORM_TOLERANCE)


def _find_libero_base(first_position: Array) -> Array:
    errors = np.linalg.norm(first_position - _LIBERO_BASES - _LIBERO_START, axis=1)
    if errors.min() > _LIBERO_START_TOLERANCE:
        raise ValueError("the first position is not LIBERO's initial one; give `base_position`")
    return np.asarray(_LIBERO_BASES[errors.argmin()])


class GripperMapping(LinearWidthMap):
    """The column that gives the measured width, which is linear in it."""

    column: Selector

    def read_widths(self, columns: Columns) -> Array:
        values = select_columns(columns, self.column, 1)[:, 0]
        fractions = (values - self.closed) / (self.open - self.closed)
        if abs(fractions - 0.5).max() > 0.5 + _GRIPPER_RANGE_MARGIN:
            raise ValueError(
                f"{self.column} ranges from {values.min():.3g} to {values.max():.3g}, which is "
                f"outside the gripper's `closed` ({self.closed:g}) and `open` ({self.open:g})"
            )
        return np.asarray(self.max_width * fractions.clip(0, 1))


class FingertipMapping(ConfigSection):
    """The point between the fingertips in the flange's frame, as in a rig's `gripper_geometry`."""

    tcp_offset: float = Field(gt=FRANKA_HAND.palm_offset, le=0.5)  # m along z
    yaw: float = Field(ge=-3.15, le=3.15)  # rad about z

    @classmethod
    def from_gripper(cls, gripper: GripperModel) -> Self:
        mount = gripper.mount_pose
        yaw = np.arctan2(mount[1, 0], mount[0, 0])
        return cls(tcp_offset=mount[2, 3] + gripper.tcp_offset, yaw=yaw)

    def make_robot_model(self) -> RobotModel:
        """Only its kinematics are valid."""
        mount_pose = make_pose((0, 0, 0), Rotation.from_euler("z", self.yaw))
        gripper = replace(FRANKA_HAND, mount_pose=mount_pose, tcp_offset=self.tcp_offset)
        return replace(DEFAULT_ROBOT_MODEL, gripper=gripper)


class CameraMapping(ConfigSection):
    """Without `intrinsics` and `pose`, a camera is uncalibrated."""

    intrinsics: tuple[float, float, float, float] | None = None  # fx, fy, cx, cy; no distortion
    pose: ExtrinsicsConfig | None = None  # of the optical frame, in the base or in a wrist link
    depth: str | None = None  # the key of a depth map that is registered to this camera

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if (self.intrinsics is None) != (self.pose is None) or (self.depth and not self.pose):
            raise ValueError("give both `intrinsics` and `pose`, or neither; `depth` needs them")
        if self.intrinsics and min(self.intrinsics[:2]) <= 0:
            raise ValueError("`intrinsics` is fx, fy, cx, cy, and fx and fy must be positive")
        parent = self.pose and self.pose.parent
        if (self.pose and self.pose.child) or (parent and not find_wrist_link(parent)):
            raise ValueError(
                "a data set has no TF, so omit `child`, and omit `parent` or name a wrist link"
            )
        return self


class DatasetMapping(ConfigSection):
    """What is omitted is detected."""

    dataset: str = "."  # relative to the mapping file
    episodes: str = Field(default=":", pattern=r"^\d*:\d*$")  # a slice of the episodes
    arm: ArmMapping | None = None
    gripper: GripperMapping | Literal["none"] | None = None
    fingertips: FingertipMapping | None = None
    cameras: dict[str, CameraMapping] = Field(default_factory=dict, max_length=MAX_CAMERAS)

    @field_validator("cameras", mode="before")
    @classmethod
    def _normalize_cameras(cls, cameras: object) -> object:
        if isinstance(cameras, list):
            return {str(key): {} for key in cameras}
        if isinstance(cameras, dict):
            return {key: value or {} for key, value in cameras.items()}
        return cameras

    @property
    def episode_slice(self) -> slice:
        return slice(*(int(bound) if bound else None for bound in self.episodes.split(":")))

    @property
    def state_keys(self) -> list[str]:
        selectors = self.arm.selectors if self.arm else []
        selectors += [self.gripper.column] if isinstance(self.gripper, GripperMapping) else []
        return list(dict.fromkeys(parse_selector(selector).key for selector in selectors))
