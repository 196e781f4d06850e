"""Startup checks for unsupported ROS 2 installations, middleware and arm drivers.

setup.py imports this module under any distribution, so it needs only Python 3.10's standard
library.
"""

import logging
import os
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING

from perception.errors import PerceptionError
from perception.nodes.dds import check_rmw, get_configured_rmw

if TYPE_CHECKING:
    from perception.config.rig import Rig

_log = logging.getLogger(__name__)


def check_ros_distribution() -> None:
    """The wheels, which set no ROS_DISTRO, are pinned to Jazzy."""
    distribution = os.environ.get("ROS_DISTRO") or "jazzy"
    if distribution != "jazzy":
        raise PerceptionError(
            f"ROS 2 {distribution} is unsupported (ROS_DISTRO={distribution}). Source ROS 2 Jazzy "
            "in a new shell, or use the Docker image. The drivers must run Jazzy too: Jazzy nodes "
            "can crash Humble nodes that have the same ROS_DOMAIN_ID."
        )


def check_ros_installation() -> None:
    """Locates rclpy without importing it."""
    check_ros_distribution()
    if (rclpy := find_spec("rclpy")) is None:
        raise ModuleNotFoundError(name="rclpy")
    if PathFinder.find_spec("experimental", rclpy.submodule_search_locations or []) is None:
        raise PerceptionError(
            f"The rclpy at {rclpy.origin} has no rclpy.experimental. Upgrade ROS 2 Jazzy to "
            "rclpy 7.1.4 or later: sudo apt update && sudo apt upgrade"
        )


def get_driver_warning(rig: "Rig") -> str | None:
    """Not an error, since the rig does not say which driver runs the arm."""
    if rig.robot != "panda" or rig.simulated:
        return None
    return (
        "`robot: panda` is unsupported under franka_ros2, which needs a newer libfranka than the "
        "Panda's last, 0.9.2. Run a Jazzy ros2_control driver built on 0.9.2, and set the rig's "
        "`base_frame`, `joint_states`, `wrench`, `controller` and `gripper` to its names."
    )


def check_compatibility(rig: "Rig") -> None:
    """Logs the driver warning, so only the supervisor's process calls this."""
    check_ros_installation()
    check_rmw(rig.network, get_configured_rmw())
    if warning := get_driver_warning(rig):
        _log.warning(warning)
