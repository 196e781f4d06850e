"""The stack against the FR3 in Gazebo: ros2 launch perception gazebo.launch.py [task:=T]"""

from pathlib import Path

from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription

from launch import LaunchDescription


def generate_launch_description():
    launch_directory = Path(__file__).parent
    rig = DeclareLaunchArgument("rig", default_value=str(launch_directory / "rigs/gazebo.yaml"))
    return LaunchDescription(
        [rig, IncludeLaunchDescription(str(launch_directory / "bringup.launch.py"))]
    )
