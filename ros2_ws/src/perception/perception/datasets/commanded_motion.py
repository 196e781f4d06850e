"""Commanded motion in bags: the topics that are stored, and the trajectory that they give."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from perception.config.rig import Rig, SensorsConfig
from perception.control import conversions
from perception.control.gripper_filter import GripperCommandFilter
from perception.control.motion_planner import LOOKAHEAD
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.errors import InputError
from perception.geometry import Array, Pose, resample_poses
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import BOOL, FLOAT, POSE, Message, build_message, pack_message
from perception.ros_io.topics import ACTIONS_TOPIC, ENABLED_TOPIC, OPERATOR_ACTIONS_TOPIC
from perception.ros_io.transforms import read_pose
from perception.sensors.arm_state import find_arm_joint_names
from perception.types import SECOND, ActionChunk

# Commands are stored under this prefix, so that `ros2 bag play` does not send them to a robot.
_TOPIC_PREFIX = "/commanded"
_JOINT_SAMPLE_PERIOD_NS = SECOND // 50
_MAX_TRAJECTORY_NS = 600 * SECOND  # bounds the sample count of one joint trajectory
_ACTION_TOPIC_TYPES = {
    ACTIONS_TOPIC: conversions.ACTIONS,
    OPERATOR_ACTIONS_TOPIC: conversions.ACTIONS,
    ENABLED_TOPIC: BOOL,
}


class ActionTarget(NamedTuple):
    """What the safety supervisor servos to for one chunk. Both values are None for a hold."""

    stamp_ns: int
    pose: Pose | None = None  # `LOOKAHEAD` after the stamp
    width: float | None = None  # also None if the chunk leaves the gripper as it is


def get_command_topics(rig: Rig) -> dict[str, str]:
    """The message type of each live topic on which the arm or the gripper can be commanded."""
    types = {
        **_ACTION_TOPIC_TYPES,
        rig.controller.topic: conversions.get_command_type(rig.controller),
        **({rig.gripper.topic: FLOAT} if rig.gripper.type == "topic" else {}),
    }
    return {rig.resolve_topic(topic): message_type for topic, message_type in types.items()}


def remap_command(message: Message) -> Message:
    """Moves a message from one of `get_command_topics` to its topic in a bag."""
    return message._replace(topic=_TOPIC_PREFIX + message.topic)


def make_action_messages(chunk: ActionChunk, rig: Rig) -> list[Message]:
    """The bag messages for a chunk that the safety supervisor executes."""
    contents = {
        ENABLED_TOPIC: build_message(BOOL, True),
        ACTIONS_TOPIC: conversions.build_chunk_message(chunk, rig.base_frame),
    }
    return [
        remap_command(pack_message(rig.resolve_topic(topic), content, chunk.stamp_ns))
        for topic, content in contents.items()
    ]


def read_commanded_trajectory(
    bag: Bag, sensors: SensorsConfig, measured: EndEffectorTrajectory
) -> EndEffectorTrajectory | None:
    """Returns the targets in effect at `measured.times`, or None if no arm command is recorded.

    Executed action chunks take precedence over the controller's topic, which only a full `Rig`
    names. A target applies until the next. Without one, the measured value is used. Invalid
    messages are skipped, as they are by their receivers.
    """
    poses, widths = _read_action_topic(bag, sensors)
    if isinstance(sensors, Rig):
        if not _has_target(poses):
            poses = _read_controller_topic(bag, sensors)
        widths = widths or _read_gripper_topic(bag, sensors)
    if not _has_target(poses):
        return None
    stamps_ns = measured.start_ns + np.round(measured.times * SECOND).astype(np.int64)
    commanded = replace(measured, poses=measured.poses.copy(), widths=measured.widths.copy())
    _apply_targets(commanded.poses, stamps_ns, poses)
    _apply_targets(commanded.widths, stamps_ns, widths)
    return commanded


def read_action_target(message: Message, sensors: SensorsConfig) -> ActionTarget:
    """Raises InputError or ValueError if `message` is not a valid action chunk."""
    chunk = conversions.read_action_chunk(message.decode(), sensors)
    if not len(chunk.times):
        return ActionTarget(chunk.stamp_ns)
    if not all(np.isfinite(x).all() for x in (chunk.times, chunk.poses, chunk.widths)):
        raise InputError("its times, poses or widths are not finite")
    pose = resample_poses(chunk.times, chunk.poses, LOOKAHEAD)
    width = float(chunk.widths[0])
    if chunk.is_width_continuous:
        return ActionTarget(chunk.stamp_ns, pose, width)
    gripper_filter = GripperCommandFilter(sensors.robot_model.gripper.max_width)
    return ActionTarget(chunk.stamp_ns, pose, gripper_filter.update(width, False, 0))


def read_controller_targets(
    message: Message, sensors: SensorsConfig, until_ns: int | None = None
) -> dict[int, Pose]:
    """Tool poses by stamp. A joint trajectory is sampled from its arrival to `until_ns` or its end.

    Raises InputError or ValueError if `message` is not a valid target pose or joint trajectory.
    """
    content, now_ns, tool = message.decode(), message.received_ns, sensors.tool.pose
    if message.type == POSE:
        if (frame := content.header.frame_id) not in ("", sensors.base_frame):
            raise InputError(f"its frame is {frame!r}, not {sensors.base_frame!r}")
        return {now_ns: read_pose(content) @ tool}
    names = find_arm_joint_names(content.joint_names)
    trajectory = conversions.read_trajectory(content, names, now_ns)
    end_ns = min(trajectory.end_ns, now_ns + _MAX_TRAJECTORY_NS)
    end_ns = end_ns if until_ns is None else min(end_ns, until_ns)
    stamps_ns = np.r_[np.arange(now_ns, end_ns, _JOINT_SAMPLE_PERIOD_NS), end_ns]
    poses = sensors.robot_model.forward_kinematics(trajectory.sample(stamps_ns)) @ tool
    return dict(zip(stamps_ns.tolist(), poses, strict=True))


def _has_target(poses: dict[int, Pose | None]) -> bool:
    return any(pose is not None for pose in poses.values())


def _apply_targets(values: Array, stamps_ns: Array, targets: Mapping[int, Any]) -> None:
    """Zero-order hold, in place. A target of None leaves `values` unchanged until the next."""
    target_stamps = sorted(targets)
    boundaries = [*np.searchsorted(stamps_ns, target_stamps), len(values)]
    for stamp_ns, (start, stop) in zip(target_stamps, pairwise(boundaries), strict=True):
        if targets[stamp_ns] is not None:
            values[start:stop] = targets[stamp_ns]


def _read_messages(bag: Bag, sensors: SensorsConfig, types: dict[str, str]) -> Iterator[Message]:
    """Incident bags and `ros2 bag record` store the topics in `types` without the prefix."""
    topics = [
        name
        for topic, message_type in types.items()
        for name in (sensors.resolve_topic(topic), _TOPIC_PREFIX + sensors.resolve_topic(topic))
        if name in bag.list_topics(message_type)
    ]
    return bag.read_messages(topics) if topics else iter(())


def _read_action_topic(
    bag: Bag, sensors: SensorsConfig
) -> tuple[dict[int, Pose | None], dict[int, float]]:
    """Poses and widths by stamp. The pose is None during a hold, and while the arm is disabled.

    As in the safety supervisor, a policy's chunks are ignored while an operator has control.
    """
    poses: dict[int, Pose | None] = {}
    widths: dict[int, float] = {}
    is_enabled = has_operator = False
    for message in _read_messages(bag, sensors, _ACTION_TOPIC_TYPES):
        with suppress(InputError, ValueError):
            if message.type == BOOL:
                if not (is_enabled := message.decode().data):
                    poses[message.received_ns], has_operator = None, False
                continue
            if is_operator := message.topic.endswith(OPERATOR_ACTIONS_TOPIC):
                had_operator = has_operator
                has_operator = not conversions.is_hand_back_message(message.decode())
                if not (had_operator or has_operator):
                    continue  # a repeated hand-back
            if is_enabled and (is_operator or not has_operator):
                target = read_action_target(message, sensors)
                poses[target.stamp_ns] = target.pose
                if target.width is not None:
                    widths[target.stamp_ns] = target.width
    return poses, widths


def _read_controller_topic(bag: Bag, rig: Rig) -> dict[int, Pose | None]:
    """Tool poses by stamp. A joint trajectory is sampled until the next message replaces it."""
    poses: dict[int, Pose | None] = {}
    types = {rig.controller.topic: conversions.get_command_type(rig.controller)}
    messages = list(_read_messages(bag, rig, types))
    for message, next_message in zip_longest(messages, messages[1:]):
        with suppress(InputError, ValueError):
            until_ns = next_message.received_ns if next_message else None
            poses |= read_controller_targets(message, rig, until_ns)
    return poses


def _read_gripper_topic(bag: Bag, rig: Rig) -> dict[int, float]:
    widths = {}
    for message in _read_messages(bag, rig, {rig.gripper.topic: FLOAT}):
        with suppress(InputError):
            if np.isfinite(width := message.decode().data):
                widths[message.received_ns] = width
    return widths
