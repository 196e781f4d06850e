"""The rig file's schema: the arm, the cameras and the workspace limits."""

import os.path
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from perception.config.box import Box as Box
from perception.config.calibration_files import (
    ExtrinsicsConfig,
    IntrinsicsConfig,
    read_hand_eye,
    read_intrinsics,
)
from perception.config.gripper import GripperGeometry, build_gripper_model
from perception.config.gripper import GripperJoint as GripperJoint
from perception.config.parsing import (
    MAX_USER_FILE_BYTES,
    ConfigSection,
    parse_yaml,
    read_file,
    validate_config,
)
from perception.errors import PerceptionError
from perception.geometry import Pose, make_pose
from perception.robots.gripper_model import FingerJoint, GripperModel
from perception.robots.names import find_wrist_link
from perception.robots.registry import (
    DEFAULT_ROBOT_MODEL,
    ROBOT_MODELS,
    get_gripper_model,
    get_robot_model,
)
from perception.robots.robot_model import RobotModel
from perception.utils.files import get_resource_path

_ROS_NAME_PATTERN = r"[A-Za-z_]\w*(/[A-Za-z_]\w*)*"

MAX_ACTION_TIMEOUT = 4.0  # seconds
_MAX_HAND_FORCE = 70  # N

# The suffixes of image_transport's topics, the most exact first.
TRANSPORTS = ("/zstd", "/compressedDepth", "/compressed")


def _validate_ros_name(name: str) -> str:
    if not re.fullmatch(f"/?{_ROS_NAME_PATTERN}", name, re.ASCII):
        raise ValueError(f"{name!r} is not a ROS name; use letters, digits, _ and /")
    return name


def _read_referenced_file(name: str, info: ValidationInfo, read: Callable[[Path], object]) -> Any:
    """Raises ValueError, to which pydantic adds the key that names the file."""
    # Unlike Path.expanduser, this keeps a name such as ~calib.yaml that has no matching user.
    path = Path(info.context or ".", os.path.expanduser(name))  # noqa: PTH111
    try:
        return read(path)
    except PerceptionError as error:
        raise ValueError(str(error)) from error


def _normalize_none(content: Any, key: str) -> Any:
    """Replaces each spelling of "none" under `key`. YAML reads `off` and `no` as False."""
    value = content.get(key) if isinstance(content, dict) else None
    is_none = value is False or (
        isinstance(value, str) and value.lower() in ("none", "null", "off")
    )
    return content | {key: "none"} if is_none else content


RosName = Annotated[str, AfterValidator(_validate_ros_name)]


def strip_transport(topic: str) -> str:
    """The base topic of an image_transport topic."""
    return topic.rpartition("/")[0] if topic.endswith(TRANSPORTS) else topic


def get_info_topic(image: str) -> str:
    """The conventional CameraInfo topic of an image topic."""
    return re.sub(r"[^/]+$", "camera_info", strip_transport(image))


class CameraConfig(ConfigSection):
    color: RosName
    depth: RosName | None = None
    info: RosName | None = None  # None is the topic beside `color`
    depth_info: RosName | None = None  # None is the topic beside `depth`
    depth_scale: float | None = Field(default=None, gt=0, le=1)  # m a unit; None follows REP 118
    max_skew: float = Field(default=0.008, gt=0, le=0.05)  # seconds between a pair's two stamps
    max_shift: float = Field(default=0.012, ge=0.005, le=1)  # m of tolerated apparent shift
    pose: ExtrinsicsConfig | None = None  # None looks it up in TF
    verify_pose: bool = True  # against the arm, before the arm can be enabled
    intrinsics: IntrinsicsConfig | None = None  # None takes them from `info`
    rectified: bool | None = None  # of `color`; None infers it from the topic and its CameraInfo

    @property
    def is_on_wrist(self) -> bool:
        """Whether `pose.parent` is a wrist link. Always False for a pose from TF."""
        return bool(self.pose and find_wrist_link(self.pose.parent or ""))

    @field_validator("pose", mode="before")
    @classmethod
    def _resolve_pose(cls, pose: Any, info: ValidationInfo) -> Any:
        if isinstance(pose, str):
            return (
                None if pose.lower() == "tf" else _read_referenced_file(pose, info, read_hand_eye)
            )
        return pose

    @field_validator("intrinsics", mode="before")
    @classmethod
    def _resolve_intrinsics(cls, intrinsics: Any, info: ValidationInfo) -> Any:
        if not isinstance(intrinsics, str):
            return intrinsics
        color_topic = info.data.get("color", "")
        return _read_referenced_file(
            intrinsics, info, lambda path: read_intrinsics(path, color_topic)
        )


class ControllerConfig(ConfigSection):
    type: Literal["joint_trajectory", "crisp"] = "joint_trajectory"
    topic: RosName  # CRISP's `target_pose`, with its `target_joint` beside it
    name: str | None = None  # None is the part of the topic before its last
    manager: RosName = "controller_manager"  # or "none", for a controller outside ros2_control
    hardware: str = "FrankaHardwareInterface"
    recovery: RosName = "action_server/error_recovery"

    @property
    def has_manager(self) -> bool:
        return self.manager.lower() != "none"

    @model_validator(mode="before")
    @classmethod
    def _normalize_manager(cls, content: Any) -> Any:
        return _normalize_none(content, "manager")


class GripperConfig(ConfigSection):
    type: Literal["none", "topic", "franka_hand", "gripper_command", "parallel_gripper_command"] = (
        "none"
    )
    # A Float64 width, the namespace of the Hand's actions, or the name of a control_msgs action.
    topic: RosName = "franka_gripper"
    force: float = Field(default=20, gt=0, le=300)  # N

    @model_validator(mode="after")
    def _check_force(self) -> Self:
        if self.type == "franka_hand" and self.force > _MAX_HAND_FORCE:
            raise ValueError(f"the Franka Hand's `force` is at most {_MAX_HAND_FORCE} N")
        return self


# What selects the joints that give the gripper's width. None selects `DEFAULT_FINGER_JOINTS`.
WidthSource = GripperJoint | GripperModel | None


class ToolConfig(ConfigSection):
    """Both are along the axes of the point between the fingertips, z pointing out of the hand."""

    offset: tuple[float, float, float] = (0, 0, 0)  # to the tool centre point
    shapes: dict[str, Box] = Field(default_factory=dict, max_length=8)  # collision boxes

    @model_validator(mode="after")
    def _check_extent(self) -> Self:
        corners = [x for box in self.shapes.values() for x in box.min + box.max]
        if max(map(abs, [*self.offset, *corners])) > 0.5:
            raise ValueError("this reaches over 0.5 m from the fingertips; give it in metres")
        return self

    @property
    def pose(self) -> Pose:
        return make_pose(self.offset)


class SensorsConfig(ConfigSection):
    """The part of a rig that a recording needs."""

    base_frame: str
    joint_states: tuple[RosName, ...] = Field(min_length=1)
    cameras: dict[str, CameraConfig] = Field(min_length=1, max_length=3)
    namespace: RosName | None = None
    tool: ToolConfig = ToolConfig()
    gripper_model: str | None = None  # None is the arm's own, the Franka Hand
    gripper_joint: GripperJoint | None = None  # replaces the gripper model's joints
    gripper_geometry: GripperGeometry | None = None  # with `gripper_joint`, replaces the model

    @field_validator("gripper_model")
    @classmethod
    def _check_gripper_model(cls, name: str | None) -> str | None:
        return None if name is None else get_gripper_model(name).name

    @field_validator("base_frame")
    @classmethod
    def _check_base_frame(cls, frame: str) -> str:
        if not re.fullmatch(r"(.*[_/])?(link0|base)", frame):
            raise ValueError(
                f"the arm's kinematics start at its link0, such as fr3_link0, not at {frame!r}; "
                "a camera's pose may name another frame as its `parent`"
            )
        return frame

    @field_validator("joint_states", mode="before")
    @classmethod
    def _normalize_joint_topics(cls, topics: Any) -> Any:
        return (topics,) if isinstance(topics, str) else topics

    @model_validator(mode="after")
    def _check_unique_image_topics(self) -> Self:
        images = [
            self.resolve_topic(t) for c in self.cameras.values() for t in (c.color, c.depth) if t
        ]
        if duplicates := {topic for topic in images if images.count(topic) > 1}:
            raise ValueError(f"{', '.join(sorted(duplicates))} is given for two images")
        return self

    @model_validator(mode="after")
    def _check_gripper_geometry(self) -> Self:
        if self.gripper_geometry and (self.gripper_model or not self.gripper_joint):
            raise ValueError("`gripper_geometry` needs `gripper_joint`, and no `gripper_model`")
        return self

    @property
    def robot_model(self) -> RobotModel:
        """The arm, with the rig's gripper."""
        return get_robot_model(DEFAULT_ROBOT_MODEL.name, self._select_gripper())

    @property
    def finger_joint(self) -> FingerJoint:
        """The joint whose position commands the width."""
        if self.gripper_joint:
            return FingerJoint(**self.gripper_joint.model_dump())
        return self.robot_model.gripper.joints[0]

    @property
    def width_source(self) -> WidthSource:
        if self.gripper_joint is None and self.gripper_model:
            return self.robot_model.gripper
        return self.gripper_joint

    @property
    def has_depth(self) -> bool:
        return any(camera.depth for camera in self.cameras.values())

    def _select_gripper(self) -> GripperModel | str | None:
        if self.gripper_geometry and self.gripper_joint:
            return build_gripper_model(self.gripper_geometry, self.gripper_joint)
        return self.gripper_model

    def resolve_topic(self, topic: str) -> str:
        """Resolve a relative topic name in the rig's namespace."""
        if topic.startswith("/"):
            return topic
        return f"/{self.namespace.lstrip('/')}/{topic}" if self.namespace else f"/{topic}"

    def save(self, path: Path) -> None:
        """Write the rig as one file, with its calibration files inlined."""
        content = self.model_dump(mode="json", exclude_none=True)
        path.write_text(yaml.safe_dump(content, sort_keys=False, default_flow_style=None))


class Rig(SensorsConfig):
    version: Literal[1] = 1
    robot: str  # a key of `ROBOT_MODELS`
    controller: ControllerConfig
    gripper: GripperConfig = GripperConfig()
    workspace: Box  # in the base frame; bounds the tool centre point
    keep_out: dict[str, Box] = Field(default_factory=dict, max_length=32)  # no part enters these
    table: float | None = Field(default=None, ge=-2, le=1)  # m; None: see `floor_height`
    home: tuple[float, ...] = ()  # rad; the robot model's if omitted
    wrench: RosName | None = None  # a WrenchStamped topic, or "none"; a real rig needs either
    stop_for_obstacles: bool = True  # that the cameras measure
    max_force: float = Field(default=30, gt=0, le=100)  # N
    max_lag: float = Field(default=0.2, gt=0, le=0.5)  # rad between a joint and its command
    speed: float = Field(default=0.15, gt=0, le=1)  # m/s of the hand
    timeout: float = Field(default=0.2, ge=0.05, le=1)  # s without input that stop the arm
    # The same for a policy's actions. One chunk is followed for up to 3/4 of it.
    action_timeout: float = Field(default=1.6, ge=0.05, le=MAX_ACTION_TIMEOUT)
    clock: Literal["system", "simulated"] = "system"  # "simulated" if omitted when `simulated`
    network: Literal["host", "lan"] = "host"
    simulated: bool = False
    simulator: Literal["mujoco", "gazebo"] = "mujoco"

    @property
    def robot_model(self) -> RobotModel:
        return get_robot_model(self.robot, self._select_gripper())

    @property
    def wrench_topic(self) -> str | None:
        return None if (self.wrench or "none").lower() == "none" else self.wrench

    @property
    def floor_height(self) -> float:
        """The height that no link goes below."""
        return min(0, self.workspace.min[2] - 0.01) if self.table is None else self.table

    @field_validator("robot")
    @classmethod
    def _check_robot(cls, name: str) -> str:
        return get_robot_model(name).name

    @model_validator(mode="before")
    @classmethod
    def _set_default_home(cls, content: Any) -> Any:
        robot = ROBOT_MODELS.get(str(content.get("robot"))) if isinstance(content, dict) else None
        return {"home": robot.home.tolist()} | content if robot else content

    @model_validator(mode="before")
    @classmethod
    def _set_default_clock(cls, content: Any) -> Any:
        is_simulated = isinstance(content, dict) and content.get("simulated") is True
        return {"clock": "simulated"} | content if is_simulated else content

    @model_validator(mode="before")
    @classmethod
    def _normalize_wrench(cls, content: Any) -> Any:
        return _normalize_none(content, "wrench")

    @model_serializer(mode="wrap")
    def _omit_unset_wrench(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """In a file, `wrench: null` declares that the rig has no wrench."""
        fields = serialize(self).items()
        return {key: value for key, value in fields if key != "wrench" or value is not None}

    @model_validator(mode="after")
    def _check_home_limits(self) -> Self:
        limits, joint_count = self.robot_model.limits, self.robot_model.joint_count
        if len(self.home) != joint_count:
            raise ValueError(f"`home` needs {joint_count} joint angles, but has {len(self.home)}")
        if not ((limits.lower < self.home) & (self.home < limits.upper)).all():
            raise ValueError("`home` is past a joint's limit; give it in radians")
        return self

    @model_validator(mode="after")
    def _check_gripper_description(self) -> Self:
        if self.gripper.type.endswith("gripper_command") and self._select_gripper() is None:
            raise ValueError(
                f"`gripper.type: {self.gripper.type}` needs `gripper_joint` and "
                "`gripper_geometry`, or a `gripper_model`"
            )
        return self

    @model_validator(mode="after")
    def _check_simulation_isolation(self) -> Self:
        """A simulated rig enables itself, so its topics must be isolated from a real arm's."""
        controller = self.controller
        topics = [
            controller.topic,
            controller.manager,
            controller.recovery,
            self.gripper.topic,
            *self.joint_states,
        ]
        for camera in self.cameras.values():
            topics += filter(None, (camera.color, camera.depth, camera.info, camera.depth_info))
        is_namespaced = self.namespace and not any(topic.startswith("/") for topic in topics)
        if self.simulated and not (is_namespaced and self.network == "host"):
            raise ValueError(
                "a simulated rig needs a namespace, `network: host`, "
                "and topics without a leading slash"
            )
        if self.simulator == "gazebo" and not (self.simulated and self.clock == "simulated"):
            raise ValueError("Gazebo needs `simulated: true` and `clock: simulated`")
        return self


def load_rig(path: Path | None = None) -> Rig:
    """The rig in a file, or the simulated one."""
    path = path or get_resource_path("launch/rigs/sim.yaml")
    content = parse_yaml(read_file(path, MAX_USER_FILE_BYTES), path, {"wrench": "none"})
    return validate_config(content, Rig, str(path), path.parent)
