"""Receives a rig's observations, for `perception goal` and `calibrate`. Nothing is published."""

from collections.abc import Callable

from rclpy.node import Node

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.nodes.base import get_node_options
from perception.nodes.sensors import SensorSubscriber
from perception.nodes.session import open_ros_session
from perception.nodes.tools.keyboard import is_key_pressed
from perception.types import Frame, Observation

_START_TIMEOUT = 10.0  # seconds


def receive_observations(
    rig: Rig,
    on_observation: Callable[[Observation], None],
    until: Callable[[], bool] = is_key_pressed,
) -> None:
    with open_ros_session(rig) as session:
        node = session.add_node(Node("listener", **get_node_options(rig)))
        sensors = SensorSubscriber(node, rig, on_observation)
        if not session.spin_until(sensors.is_receiving_observations, _START_TIMEOUT):
            raise PerceptionError(str(sensors.find_fault()))
        session.spin_until(until)


def capture_frames(rig: Rig) -> dict[str, Frame]:
    observations: list[Observation] = []
    receive_observations(rig, observations.append, lambda: True)
    return dict(zip(rig.cameras, observations[-1].frames, strict=True))
