"""Selecting the JointState topics of a bag that carry an arm's and its gripper's measured state."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from perception.config.rig import GripperJoint, WidthSource
from perception.datasets.camera_discovery import make_ambiguity_error
from perception.errors import InputError, PerceptionError
from perception.geometry import Array
from perception.robots.names import get_name_prefix
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import JOINT_STATE, format_names, get_stamp_ns
from perception.sensors import joints
from perception.types import SECOND

HEAD_LENGTH = 200  # messages of a topic in which all its joints appear; devices may take turns

_COMMAND_TOPIC = re.compile(r"(desired|command|cmd|target|setpoint|goal)[^/]*$")
_GRIPPER_JOINT = re.compile(r"finger|knuckle|grip|jaw|claw", re.IGNORECASE)
_SAMPLE_PERIOD_NS = SECOND // 250
_ARM_TOLERANCE, _WIDTH_TOLERANCE = 0.002, 0.001  # rad, m
_MIN_AGREEMENT = 0.95  # of the samples

_StateReader = Callable[[Any], Array | float | None]


class JointTopicIndex:
    """The arms and grippers on a bag's JointState topics. Topics of commands are left out."""

    def __init__(self, bag: Bag, width_source: WidthSource = None) -> None:
        self._bag, self._width_source = bag, width_source
        self.arms: dict[str, list[str]] = defaultdict(list)  # topics, by name prefix
        self._grippers: dict[str, list[str]] = defaultdict(list)
        self._names: dict[str, str] = {}  # a topic of each joint
        self._errors: dict[str, str] = {}  # by topic
        for topic in bag.list_topics(JOINT_STATE):
            if not _COMMAND_TOPIC.search(topic):
                for state in bag.read_first_messages([topic], HEAD_LENGTH):
                    self._add_state(topic, state)
        if not self.arms:
            errors = "".join(f" {topic}: {error}." for topic, error in self._errors.items())
            raise PerceptionError(
                f"{bag.path} lacks the joint states of a Franka, PREFIX_joint1 to PREFIX_joint7. "
                f"Its joints: {format_names(self._names)}.{errors} {bag.describe_contents()}"
            )

    def select_arm(self, base_frame: str) -> str:
        """The name prefix of the arm with this base."""
        prefixes = joints.select_prefixes(self.arms, get_name_prefix(base_frame))
        if len(prefixes) != 1:
            frames = format_names(f"{prefix}link0" for prefix in self.arms)
            raise PerceptionError(
                f"`base_frame: {base_frame}` selects no single arm in {self._bag.path}. "
                f"The bases of its arms: {frames}."
            )
        return prefixes[0]

    def select_arm_topic(self, arm: str) -> str:
        def read_arm_angles(state: Any) -> Array | None:
            return joints.read_angles(state, self._find_layout(state).arms.get(arm))

        group = f"{arm}joint1 to {arm}joint7"
        return self._select_topic(group, self.arms[arm], read_arm_angles, _ARM_TOLERANCE)

    def select_gripper_topic(self, arm: str, arm_topic: str) -> str | None:
        prefixes = joints.select_gripper_prefixes(self._grippers, arm, self.arms)
        if isinstance(self._width_source, GripperJoint):  # it has no prefix to match
            prefixes = list(self._grippers)
        if not prefixes:
            return None
        if len(prefixes) > 1:
            topics = [topic for prefix in prefixes for topic in self._grippers[prefix]]
            raise make_ambiguity_error(self._bag, f"the gripper, among {prefixes}", topics)

        def read_gripper_width(state: Any) -> float | None:
            return joints.read_width(state, self._find_layout(state).grippers.get(prefixes[0]))

        topics = self._grippers[prefixes[0]]
        return self._select_topic(
            "the finger joints", topics, read_gripper_width, _WIDTH_TOLERANCE, arm_topic
        )

    def reject_unknown_gripper(self) -> None:
        """Call if no gripper was selected: training would take an unknown one to be open."""
        known = tuple(prefix for prefix in self._grippers if prefix in self.arms)
        unread = [
            f"{name} on {topic}"
            for name, topic in self._names.items()
            if _GRIPPER_JOINT.search(name) and not name.startswith(known)
        ]
        if unread:
            raise PerceptionError(
                f"{self._bag.path} has gripper joints that are not read: {format_names(unread)}. "
                f"{joints.GRIPPER_JOINT_HINT} Pass the rig with --rig."
            )

    def _find_layout(self, state: Any) -> joints.JointLayout:
        return joints.find_layout(tuple(state.name), self._width_source)

    def _add_state(self, topic: str, state: Any) -> None:
        layout = self._find_layout(state)
        self._names |= dict.fromkeys(state.name[: len(state.position)], topic)
        for prefix in layout.arms.keys() | layout.grippers.keys():
            try:
                q = joints.read_angles(state, layout.arms.get(prefix))
                if q is not None and topic not in self.arms[prefix]:
                    self.arms[prefix].append(topic)
                width = joints.read_width(state, layout.grippers.get(prefix))
                if width is not None and topic not in self._grippers[prefix]:
                    self._grippers[prefix].append(topic)
            except InputError as error:
                self._errors[topic] = str(error)

    def _select_topic(
        self,
        group: str,
        topics: list[str],
        read: _StateReader,
        tolerance: float,
        preferred: str = "",
    ) -> str:
        """Several topics must agree, except for one that only has default positions."""
        if len(topics) == 1:
            return topics[0]
        series = self._read_series(topics, read)
        series = {name: x for name, x in series.items() if not _is_default(x)} or series
        # The longest and then the densest series loses the least of the motion.
        best = max(series, key=lambda name: (round(np.ptp(series[name][:, 0])), len(series[name])))
        if not all(_check_agreement(series[best], other, tolerance) for other in series.values()):
            raise make_ambiguity_error(self._bag, f"{group}, whose sources disagree", series)
        return preferred if preferred in series else best

    def _read_series(self, topics: Iterable[str], read: _StateReader) -> dict[str, Array]:
        """For each topic, rows of a stamp in seconds and the values."""
        rows: dict[str, list[Array]] = {topic: [] for topic in topics}
        last_ns = dict.fromkeys(rows, -_SAMPLE_PERIOD_NS)
        for message in self._bag.read_messages(rows):
            if message.received_ns - last_ns[message.topic] >= _SAMPLE_PERIOD_NS:
                with suppress(InputError):
                    if (value := read(state := message.decode())) is not None:
                        rows[message.topic].append(np.append(get_stamp_ns(state) / SECOND, value))
                        last_ns[message.topic] = message.received_ns
        series = {topic: np.array(samples) for topic, samples in rows.items()}
        return {topic: x[x[:, 0].argsort(kind="stable")] for topic, x in series.items()}


def _is_default(series: Array) -> bool:
    """joint_state_publisher holds a joint without a source at 0, or mid-range if 0 is invalid."""
    values = series[:, 1:]
    return bool((values == values[0]).all() and (values[0] == 0).mean() > 0.7)


def _check_agreement(first: Array, second: Array, tolerance: float) -> bool:
    """Whether two series are one signal. A republisher delays it by up to a period of each."""
    start, end = max(first[0, 0], second[0, 0]), min(first[-1, 0], second[-1, 0])
    delay = 0.005 + sum(np.median(np.diff(x[:, 0])) for x in (first, second) if len(x) > 1)
    second = second[(second[:, 0] >= start - delay) & (second[:, 0] <= end + delay)]
    times = second[:, 0] + np.linspace(-delay, delay, 5)[:, None]
    nearby = np.stack([np.interp(times, first[:, 0], x) for x in first[:, 1:].T], axis=-1)
    values = second[:, 1:]
    agrees = (values >= nearby.min(0) - tolerance) & (values <= nearby.max(0) + tolerance)
    return len(second) > 0 and bool(agrees.all(1).mean() >= _MIN_AGREEMENT)
