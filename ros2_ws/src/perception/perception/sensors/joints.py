"""Selecting the rig's arm and gripper from JointState messages, on live topics and in bags."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perception.config.rig import GripperJoint, SensorsConfig, WidthSource
from perception.errors import InputError
from perception.geometry import Array
from perception.robots.gripper_model import MAX_SUPPORTED_WIDTH, FingerJoint, GripperModel
from perception.robots.names import get_name_prefix, rank_prefix
from perception.robots.registry import DEFAULT_FINGER_JOINTS, DEFAULT_ROBOT_MODEL, ROBOT_MODELS
from perception.ros_io.errors import ConfigurationError
from perception.ros_io.messages import format_names, get_stamp_ns
from perception.utils.interleaving import InterleavingDetector

GRIPPER_JOINT_HINT = (
    "Describe the gripper in the rig: "
    "`gripper_joint: {name: JOINT, open: POSITION, closed: POSITION, max_width: METRES}`."
)

# A bag is read without a rig, so every robot model has the default one's joint names.
_ARM = DEFAULT_ROBOT_MODEL
# Any model's range, with a margin. A range below 0 stays so, and all zeros are then outside it.
_LOWER = np.min([robot.limits.lower for robot in ROBOT_MODELS.values()], axis=0) - 0.2
_UPPER = np.max([robot.limits.upper for robot in ROBOT_MODELS.values()], axis=0)
_UPPER = np.where(_UPPER < 0, np.minimum(_UPPER + 0.2, -0.01), _UPPER + 0.2)
_WIDTH_RANGE = (-0.02, MAX_SUPPORTED_WIDTH + 0.02)  # m


class JointLayout(NamedTuple):
    """The indices of each arm's and gripper's joints in a message, by name prefix."""

    arms: dict[str, list[int]]
    grippers: dict[str, list[tuple[int, FingerJoint]]]


@lru_cache(maxsize=64)
def find_layout(names: tuple[str, ...], source: WidthSource = None) -> JointLayout:
    indices = {name: index for index, name in enumerate(names)}
    layout = JointLayout({}, {})
    joints = source.joints if isinstance(source, GripperModel) else DEFAULT_FINGER_JOINTS
    for index, name in enumerate(names):
        if match := re.fullmatch(f"(.*[_/]|){_ARM.joint_names[0]}", name):
            arm = _ARM.get_joint_names(match[1])
            if all(names.count(joint) == 1 for joint in arm):
                layout.arms[match[1]] = [indices[joint] for joint in arm]
        for joint in () if isinstance(source, GripperJoint) else joints:
            if match := re.fullmatch(f"(.*[_/]|){re.escape(joint.name)}", name):
                layout.grippers.setdefault(match[1], []).append((index, joint))
    if isinstance(source, GripperJoint) and source.name in indices:
        layout.grippers[""] = [(indices[source.name], FingerJoint(**source.model_dump()))]
    return layout


def read_angles(state: Any, indices: list[int] | None) -> Array | None:
    """None if the message has no such positions, or NaN. Raises InputError for implausible ones."""
    if indices is None or not _has_positions(state, max(indices)):
        return None
    q: Array = state.position[indices]
    if ((q > _LOWER) & (q < _UPPER)).all():
        return q
    if np.isfinite(q).all():
        raise InputError(
            f"the positions of {state.name[indices[0]]} to {state.name[indices[-1]]} are outside "
            "a Franka's joint limits; use the topic of its measured positions, in radians"
        )
    return None


def read_width(state: Any, joints: list[tuple[int, FingerJoint]] | None) -> float | None:
    """None if the message has no such positions, or NaN. Raises InputError for implausible ones."""
    if not joints or not _has_positions(state, joints[-1][0]):
        return None
    width = sum(joint.compute_width(float(state.position[i])) for i, joint in joints) / len(joints)
    if not math.isfinite(width):
        return None
    if not _WIDTH_RANGE[0] < width < _WIDTH_RANGE[1]:
        raise InputError(
            f"the position of {state.name[joints[0][0]]} gives a width outside "
            f"0 to {MAX_SUPPORTED_WIDTH} m. " + GRIPPER_JOINT_HINT.removesuffix(".")
        )
    return width


def _has_positions(state: Any, last_index: int) -> bool:
    name_count, position_count = len(state.name), len(state.position)
    if position_count in (0, name_count):
        return position_count > 0
    # A driver with no hand fitted may still name the fingers after the arm's joints.
    if position_count == _ARM.joint_count and find_layout(tuple(state.name[:position_count])).arms:
        return last_index < position_count
    raise InputError(f"the message has {name_count} names but {position_count} positions")


def select_prefixes(prefixes: Iterable[str], expected: str) -> list[str]:
    """Those that match an arm's prefix best. More than one is ambiguous."""
    ranks = {prefix: rank_prefix(prefix, expected) for prefix in prefixes}
    best = min((rank for rank in ranks.values() if rank is not None), default=-1)
    return sorted(prefix for prefix, rank in ranks.items() if rank == best)


def select_gripper_prefixes(grippers: Iterable[str], arm: str, arms: Iterable[str]) -> list[str]:
    """Like `select_prefixes`, without the grippers that match another of `arms` better."""
    arms = {arm, *arms}
    return select_prefixes((x for x in grippers if arm in select_prefixes(arms, x)), arm)


class _JointSources:
    """The topics that carry one group of joints. One is read, and all must agree."""

    def __init__(self, group: str, topics: list[str], tolerance: float, max_speed: float) -> None:
        self._group, self._rig_topics, self._tolerance = group, topics, tolerance
        self._detector = InterleavingDetector(max_speed)
        self.topics: list[str] = []  # in the rig's order

    def add_topic(self, topic: str) -> None:
        if topic not in self.topics:
            self.topics = [name for name in self._rig_topics if name in (topic, *self.topics)]

    def accept_sample(self, topic: str, stamp_ns: int, value: list[float]) -> bool:
        """Returns whether the sample comes from the topic that is read."""
        self.add_topic(topic)
        # A second topic may republish the first with a delay.
        tolerance = self._tolerance * (5 if len(self.topics) > 1 else 1)
        if self._detector.add_sample(stamp_ns, value, tolerance):
            raise ConfigurationError(
                f"Two sources publish different positions of {self._group} on "
                f"{' and '.join(self.topics)}. Stop one publisher, such as joint_state_publisher, "
                "or list only the measured state under `joint_states` in the rig."
            )
        return topic == self.topics[0]


class JointReader:
    """Reads the arm that `base_frame` names, and its gripper, from the rig's joint topics."""

    def __init__(self, sensors: SensorsConfig) -> None:
        self._base_frame, self._width_source = sensors.base_frame, sensors.width_source
        self._robot = sensors.robot_model
        topics = list(dict.fromkeys(map(sensors.resolve_topic, sensors.joint_states)))
        self._arm_sources = _JointSources("the arm's joints", topics, tolerance=0.02, max_speed=2.0)
        self._gripper_sources = _JointSources(
            "the finger joints", topics, tolerance=0.004, max_speed=0.3
        )
        self._layouts: dict[tuple[str, ...], JointLayout] = {}
        self._arms: list[str] = []  # the selected prefix; several are ambiguous
        self._grippers: list[str] = []
        self.arm_names: list[str] = []  # empty until the arm has been received

    def read_state(self, topic: str, state: Any) -> tuple[Array | None, float | None]:
        """The arm's angles and the gripper's width, each None unless this message supplies it.

        Raises InputError for implausible positions, and ConfigurationError for as long as two
        sources disagree.
        """
        q, width = self.register_state(topic, state)
        stamp_ns = get_stamp_ns(state)
        if q is not None and not self._arm_sources.accept_sample(topic, stamp_ns, q.tolist()):
            q = None
        grippers = self._gripper_sources
        if width is None or not grippers.topics:
            return q, width
        is_read = topic in grippers.topics and grippers.accept_sample(topic, stamp_ns, [width])
        return q, width if is_read else None

    def register_state(self, topic: str, state: Any) -> tuple[Array | None, float | None]:
        """Updates the selection of joints and topics. A bag can do so before it is streamed."""
        names = tuple(state.name)
        layout = self._layouts.get(names) or self._add_layout(names)
        if len(self._arms) > 1 or len(self._grippers) > 1:
            raise self._make_ambiguity_error()
        try:
            q = read_angles(state, layout.arms.get(self._arms[0])) if self._arms else None
            gripper = layout.grippers.get(self._grippers[0]) if self._grippers else None
            width = read_width(state, gripper)
        except InputError as error:
            raise InputError(f"{topic}: {error}.") from error
        if q is not None:
            self._arm_sources.add_topic(topic)
        # A width that has only ever been exactly 0 is joint_state_publisher's default. It is
        # read only while no topic has any other.
        if width:
            self._gripper_sources.add_topic(topic)
        return q, width

    def describe_missing_arm(self) -> str | None:
        """Why the messages so far do not contain the rig's arm, if they do not."""
        if self._arms or not self._layouts:
            return None
        expected = self._robot.get_joint_names(get_name_prefix(self._base_frame))
        names = format_names(name for names in self._layouts for name in names)
        return (
            f"`base_frame: {self._base_frame}` needs the joints {expected[0]} to {expected[-1]}, "
            f"but the joint states have {names}"
        )

    def list_unread_joints(self) -> list[str]:
        """If no gripper was found: the joints that belong to no arm or known gripper."""
        unread = []
        for names, layout in () if self._grippers else self._layouts.items():
            known = {index for indices in layout.arms.values() for index in indices}
            known |= {index for joints in layout.grippers.values() for index, _ in joints}
            unread += [name for index, name in enumerate(names) if index not in known]
        return unread

    def _add_layout(self, names: tuple[str, ...]) -> JointLayout:
        self._layouts[names] = layout = find_layout(names, self._width_source)
        arms = {prefix for known in self._layouts.values() for prefix in known.arms}
        grippers = {prefix for known in self._layouts.values() for prefix in known.grippers}
        expected = get_name_prefix(self._base_frame)
        self._arms = select_prefixes(arms, expected)
        arm = self._arms[0] if self._arms else expected
        self._grippers = (
            list(grippers)
            if isinstance(self._width_source, GripperJoint)
            else select_gripper_prefixes(grippers, arm, arms)
        )
        self.arm_names = self._robot.get_joint_names(arm) if len(self._arms) == 1 else []
        return layout

    def _make_ambiguity_error(self) -> ConfigurationError:
        if len(self._arms) > 1:
            frames = " or ".join(f"{prefix}link0" for prefix in self._arms)
            return ConfigurationError(
                f"`base_frame: {self._base_frame}` matches several arms. Set it to {frames}."
            )
        return ConfigurationError(
            f"The joint states have several grippers, with the prefixes {self._grippers}. "
            + GRIPPER_JOINT_HINT
        )
