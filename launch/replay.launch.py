"""A bag through the live nodes: ros2 launch perception replay.launch.py bag:=BAG [model:=DIR]"""

from pathlib import Path

from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription

from launch import LaunchDescription


def generate_launch_description():
    bag = DeclareLaunchArgument("bag", description="It plays once, under /replay and with no arm.")
    bringup = IncludeLaunchDescription(str(Path(__file__).with_name("bringup.launch.py")))
    return LaunchDescription([bag, bringup])
