"""Checks a rig's live topics, for `perception doctor`. Nothing is published."""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
from rclpy.node import Node

from perception.calibration.diagnosis import check_camera_poses
from perception.config.rig import Rig
from perception.control.safety_supervisor import find_wrench_fault
from perception.nodes.base import get_node_options
from perception.nodes.controller_state import ControllerStateMonitor
from perception.nodes.sensors import SensorSubscriber
from perception.nodes.session import open_ros_session
from perception.nodes.transport import create_steady_timer
from perception.ros_io.messages import JOINT_STATE, Message, get_stamp_ns
from perception.sensors.clock import AGE_RANGE, CLOCK_HINT
from perception.sensors.frame_checks import check_frame
from perception.types import SECOND, Observation
from perception.utils.findings import Finding

_DISCOVERY_TIMEOUT, _MEASUREMENT_DURATION = 6.0, 3.0  # seconds


def check_rig(rig: Rig) -> Iterator[Finding]:
    arrivals: dict[str, list[tuple[int, int]]] = defaultdict(list)  # each with its stamp
    recent: deque[Observation] = deque(maxlen=8)

    def on_message(message: Message) -> None:
        if message.topic in sensors.synchronizer.required_topics:
            arrivals[message.topic].append((message.received_ns, get_stamp_ns(message.decode())))

    with open_ros_session(rig) as session:
        node = session.add_node(Node("doctor", **get_node_options(rig)))
        sensors = SensorSubscriber(node, rig, recent.append, on_message=on_message)
        controller_state = ControllerStateMonitor(node, rig)
        create_steady_timer(node, 0.1, controller_state.poll)
        session.spin_until(sensors.is_receiving_observations, _DISCOVERY_TIMEOUT)
        arrivals.clear()
        session.spin_until(lambda: False, _MEASUREMENT_DURATION)
        if rig.clock == "simulated":  # which may be slow
            session.spin_until(lambda: len(recent) == recent.maxlen, _DISCOVERY_TIMEOUT)

        for topic in sensors.synchronizer.required_topics:
            if len(arrivals[topic]) < 2:
                yield Finding("FAIL", f"{sensors.inputs.diagnose_missing_messages(topic)}.")
            else:
                yield _check_timing(topic, np.array(arrivals[topic]), sensors, rig)
        if all(arrivals[topic] for topic in sensors.synchronizer.required_topics) and (
            sensor_fault := sensors.find_fault()
        ):
            yield Finding("FAIL", sensor_fault)
        if (
            finding := sensors.synchronizer.stamp_monitor.check_clocks()
        ) and finding.level == "warn":
            yield finding  # `find_fault` has reported a failure
        controller = rig.resolve_topic(rig.controller.topic)
        if not node.count_subscribers(controller):
            yield Finding("warn", f"Nothing listens on {controller}. Start the arm's controller.")
        for fault in filter(None, (controller_state.find_fault(), find_wrench_fault(rig))):
            yield Finding("FAIL", f"The arm cannot be enabled: {fault}.")
    if recent:
        yield from _check_frames(rig, recent[-1], sensors)
        yield from check_camera_poses(rig, list(recent))


def _check_timing(topic: str, arrivals: np.ndarray, sensors: SensorSubscriber, rig: Rig) -> Finding:
    received, stamps = arrivals.T
    rate = (len(received) - 1) * SECOND / (received[-1] - received[0])
    age = np.median(received - stamps) / SECOND
    gap = np.diff(received).max() / SECOND
    summary = (
        f"{topic}: {rate:.0f} Hz, {sensors.inputs.get_reliability(topic)}, {age * 1e3:.0f} ms old."
    )
    if not AGE_RANGE[0] < age < AGE_RANGE[1]:
        return Finding("FAIL", f"{summary} Its clock is not this machine's. {CLOCK_HINT}")
    if gap > rig.timeout:
        is_image = sensors.synchronizer.topics[topic] != JOINT_STATE
        hint = ", or start its driver with the DDS profile in launch/dds" if is_image else ""
        return Finding(
            "warn", f"{summary} A gap of {gap:.2f} s would stop the arm. Raise its rate{hint}."
        )
    return Finding("ok", summary)


def _check_frames(
    rig: Rig, observation: Observation, sensors: SensorSubscriber
) -> Iterator[Finding]:
    for name, frame in zip(rig.cameras, observation.frames, strict=True):
        skew = sensors.synchronizer.get_statistics()[name]["max_skew_ms"]
        yield Finding("ok", f"Camera {name} is linked to {rig.base_frame}; skew {skew:.1f} ms.")
        yield from check_frame(name, frame)
