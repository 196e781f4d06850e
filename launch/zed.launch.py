"""The ZED driver, with the stack's DDS settings and without its odometry transform.

ros2 launch perception zed.launch.py camera_model:=zed2i [arguments of zed_camera.launch.py]
"""

from pathlib import Path

from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription

from launch import LaunchDescription


def generate_launch_description():
    driver = {"driver_package": "zed_wrapper", "driver_file": "zed_camera.launch.py"}
    return LaunchDescription(
        [
            DeclareLaunchArgument(
                "publish_tf",
                default_value="false",
                description="true makes odom the parent of zed_camera_link, replacing its pose.",
            ),
            IncludeLaunchDescription(
                str(Path(__file__).with_name("driver.launch.py")), launch_arguments=driver.items()
            ),
        ]
    )
