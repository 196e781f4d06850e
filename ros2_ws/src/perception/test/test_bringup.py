"""bringup.launch.py under the real launch system. `colcon test` runs this."""

import os
import time
import unittest
from pathlib import Path

import pytest

pytest.importorskip("launch_testing", reason="launch_testing is not installed")

import launch_testing.actions
import launch_testing.asserts
import rclpy
from ament_index_python.packages import get_package_share_directory
from launch.actions import IncludeLaunchDescription
from std_msgs.msg import Bool

from launch import LaunchDescription


@pytest.mark.launch_test
@launch_testing.parametrize("split", ["false", "true"])
def generate_test_description(split):
    launch = Path(get_package_share_directory("perception"), "launch")
    os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(launch / "dds/host.xml")
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "SYSTEM_DEFAULT"
    bringup = IncludeLaunchDescription(
        str(launch / "bringup.launch.py"), launch_arguments={"split": split}.items()
    )
    return LaunchDescription([bringup, launch_testing.actions.ReadyToTest()])


class TestRunning(unittest.TestCase):
    def test_bringup_completes_place_task(self):
        rclpy.init()
        self.addCleanup(rclpy.shutdown)
        node, outcomes = rclpy.create_node("success_monitor"), [False]
        self.addCleanup(node.destroy_node)
        node.create_subscription(
            Bool, "/sim/simulator/success", lambda m: outcomes.append(m.data), 1
        )
        deadline = time.monotonic() + 180
        while not outcomes[-1] and time.monotonic() < deadline:
            rclpy.spin_once(node, timeout_sec=0.1)
        assert outcomes[-1]


@launch_testing.post_shutdown_test()
class TestShutdown(unittest.TestCase):
    def test_processes_exit_with_code_zero(self, proc_info):
        launch_testing.asserts.assertExitCodes(proc_info)
