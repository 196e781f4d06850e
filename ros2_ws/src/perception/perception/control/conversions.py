"""Action chunks, obstacles and joint trajectories as ROS 2 messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perception.config.rig import ControllerConfig, SensorsConfig
from perception.control.obstacle_map import Obstacles
from perception.control.trajectory import JointTrajectory
from perception.errors import InputError
from perception.geometry import Array, get_rotation
from perception.robots.names import get_name_prefix
from perception.ros_io.messages import (
    POSE,
    build_message,
    format_names,
    get_stamp_ns,
    make_header,
    to_nanoseconds,
)
from perception.ros_io.point_clouds import build_point_cloud, read_point_cloud
from perception.ros_io.transforms import convert_transforms, make_transform_message
from perception.sensors.arm_state import find_arm_joint_names
from perception.types import SECOND, ActionChunk

ACTIONS = "trajectory_msgs/msg/MultiDOFJointTrajectory"
JOINT_TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
TIME_REFERENCE = "sensor_msgs/msg/TimeReference"

_OBSTACLE_FIELDS = {"x": 1, "y": 1, "z": 1, "intruder": 1}
_MAX_STEPS = 500  # reading a longer chunk would delay the watchdog
_TCP, _HAND_BACK = "tcp", "hand_back"
_GRIPPER_NAMES = {False: "gripper", True: "gripper_width"}  # by `is_width_continuous`


def get_command_type(controller: ControllerConfig) -> str:
    return POSE if controller.type == "crisp" else JOINT_TRAJECTORY


def _build_duration(span_ns: int) -> Any:
    return build_message("builtin_interfaces/msg/Duration", *divmod(span_ns, SECOND))


def make_joint_chunk(
    sensors: SensorsConfig, stamp_ns: int, times: Array, joints: Array, widths: Array | None
) -> ActionChunk:
    """A joint-space chunk with continuous `widths`. None leaves the gripper as it is."""
    poses = _compute_poses(sensors, joints)
    if widths is None:
        return ActionChunk(stamp_ns, times, poses, make_neutral_widths(sensors, len(times)), joints)
    return ActionChunk(stamp_ns, times, poses, widths, joints, is_width_continuous=True)


def make_neutral_widths(sensors: SensorsConfig, step_count: int) -> Array:
    """Widths that leave the gripper as it is, unless `is_width_continuous` is set."""
    return np.full(step_count, sensors.robot_model.gripper.max_width / 2)


def build_chunk_message(chunk: ActionChunk, base_frame: str) -> Any:
    """A joint angle or a width is the `translation.x` of its transform."""
    if chunk.joints is None:
        names = [_TCP]
        quaternions = get_rotation(chunk.poses).as_quat().tolist() if len(chunk.times) else []
        poses = zip(chunk.poses[:, :3, 3].tolist(), quaternions, strict=True)
        rows = [[make_transform_message(*pose)] for pose in poses]
    else:
        prefix = get_name_prefix(base_frame)
        names = [f"{prefix}joint{index + 1}" for index in range(chunk.joints.shape[1])]
        rows = [[_build_scalar(angle) for angle in q] for q in chunk.joints.tolist()]
    points = [
        build_message(
            f"{ACTIONS}Point",
            [*row, _build_scalar(width)],
            [],
            [],
            _build_duration(round(time * SECOND)),
        )
        for time, row, width in zip(chunk.times, rows, chunk.widths, strict=True)
    ]
    names.append(_GRIPPER_NAMES[chunk.is_width_continuous])
    return build_message(ACTIONS, make_header(chunk.stamp_ns, base_frame), names, points)


def read_action_chunk(message: Any, sensors: SensorsConfig) -> ActionChunk:
    """Raises InputError if `message` is not a valid action chunk, of poses or of joint angles."""
    names, points, base_frame = message.joint_names, message.points, sensors.base_frame
    if not points:
        return ActionChunk.make_hold(get_stamp_ns(message))
    if len(points) > _MAX_STEPS:
        raise InputError(f"it has more than {_MAX_STEPS} points")
    arm_names = [_TCP] if _TCP in names else find_arm_joint_names(names, base_frame)
    gripper_names = [name for name in names if name in _GRIPPER_NAMES.values()][:1]
    if not arm_names or len(arm_names + gripper_names) != len(names):
        expected = sensors.robot_model.get_joint_names(get_name_prefix(base_frame))
        raise InputError(
            f"its joints are {format_names(names)}; it needs tcp, or {expected[0]} to "
            f"{expected[-1]}, and at most one of gripper and gripper_width"
        )
    if any(len(point.transforms) != len(names) for point in points):
        raise InputError("each point needs one transform for each of `joint_names`")
    scalars = np.array([[x.translation.x for x in point.transforms] for point in points])
    if _TCP in names:
        joints, poses = None, _read_poses(message, base_frame)
    else:
        joints = scalars[:, [names.index(name) for name in arm_names]]
        poses = _compute_poses(sensors, joints)
    widths = (
        scalars[:, names.index(gripper_names[0])]
        if gripper_names
        else make_neutral_widths(sensors, len(points))
    )
    times = np.array([to_nanoseconds(point.time_from_start) / SECOND for point in points])
    is_continuous = _GRIPPER_NAMES[True] in names
    return ActionChunk(get_stamp_ns(message), times, poses, widths, joints, is_continuous)


def build_hand_back_message(stamp_ns: int) -> Any:
    """The operator's message that returns control to the policy. It reads as a hold."""
    return build_message(ACTIONS, make_header(stamp_ns), [_HAND_BACK], [])


def is_hand_back_message(message: Any) -> bool:
    return list(message.joint_names) == [_HAND_BACK] and not message.points


def _build_scalar(value: float) -> Any:
    return make_transform_message((value, 0, 0), (0, 0, 0, 1))


def _compute_poses(sensors: SensorsConfig, joints: Array) -> Array:
    with np.errstate(invalid="ignore"):  # the supervisor reports infinite angles
        return np.asarray(sensors.robot_model.forward_kinematics(joints) @ sensors.tool.pose)


def _read_poses(message: Any, base_frame: str) -> Array:
    if message.header.frame_id != base_frame:
        raise InputError(f"its frame is {message.header.frame_id!r}, not {base_frame!r}")
    index = message.joint_names.index(_TCP)
    try:
        return convert_transforms(*(point.transforms[index] for point in message.points))
    except ValueError as error:
        raise InputError(f"a pose is invalid: {error}") from error


def build_obstacle_message(obstacles: Obstacles, base_frame: str) -> Any:
    rows = np.c_[obstacles.points, obstacles.is_intruder]
    return build_point_cloud(make_header(obstacles.stamp_ns, base_frame), _OBSTACLE_FIELDS, rows)


def read_obstacles(message: Any, base_frame: str) -> Obstacles:
    """Raises InputError for a cloud that `build_obstacle_message` would not give."""
    rows = read_point_cloud(message, _OBSTACLE_FIELDS)
    if message.header.frame_id != base_frame or not np.isfinite(rows).all():
        raise InputError(f"its points are not finite positions in {base_frame!r}")
    return Obstacles(get_stamp_ns(message), rows[:, :3], rows[:, 3] > 0)


def build_trajectory_message(trajectory: JointTrajectory, joint_names: Sequence[str]) -> Any:
    start_ns = int(trajectory.stamps_ns[0])
    points = [
        build_message(
            f"{JOINT_TRAJECTORY}Point", *state, np.empty(0), _build_duration(stamp_ns - start_ns)
        )
        for stamp_ns, state in zip(trajectory.stamps_ns.tolist(), trajectory.states, strict=True)
    ]
    return build_message(JOINT_TRAJECTORY, make_header(start_ns), list(joint_names), points)


def read_trajectory(message: Any, joint_names: Sequence[str], now_ns: int) -> JointTrajectory:
    """Raises InputError for what `joint_trajectory_controller` would drop."""
    if sorted(message.joint_names) != sorted(joint_names):
        raise InputError("its joints are not the controller's")
    rows = [(p.positions, p.velocities, p.accelerations) for p in message.points]
    sizes = np.array([[len(values) for values in row] for row in rows]).reshape(-1, 3)
    if not rows or not sizes[:, 0].all() or not np.isin(sizes, (0, len(joint_names))).all():
        raise InputError("it needs points, each with a position for every joint")
    orders, zeros = int(sizes.all(0).cumprod().sum()), np.zeros(len(joint_names))
    rows = [(*row[:orders], *[zeros] * (3 - orders)) for row in rows]
    offsets = np.array([to_nanoseconds(point.time_from_start) for point in message.points])
    stamps = (get_stamp_ns(message) or now_ns) + offsets
    states = np.array(rows)[..., [message.joint_names.index(name) for name in joint_names]]
    if (np.diff(stamps) <= 0).any():
        raise InputError("its times are not strictly increasing")
    if stamps[-1] < now_ns:
        raise InputError("its last point is in the past")
    if (np.abs(states[-1, 1]) > np.finfo(np.float32).eps).any():
        raise InputError("its last point has a nonzero velocity")
    return JointTrajectory(stamps, states, orders)
