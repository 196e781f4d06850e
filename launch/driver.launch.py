"""Another package's launch file, with the DDS settings of a rig's `network`.

ros2 launch perception driver.launch.py driver_package:=NAME driver_file:=FILE [its arguments]
"""

from pathlib import Path

from ament_index_python.packages import get_package_share_directory
from launch.actions import (
    DeclareLaunchArgument,
    GroupAction,
    IncludeLaunchDescription,
    OpaqueFunction,
    SetEnvironmentVariable,
)
from launch.substitutions import LaunchConfiguration

from launch import LaunchDescription
from perception.nodes.dds import get_network_environment


def include_driver(context):
    package, file, network = (
        LaunchConfiguration(name).perform(context)
        for name in ("driver_package", "driver_file", "network")
    )
    environment = get_network_environment(network)
    path = Path(get_package_share_directory(package), "launch", file)
    if not path.is_file():
        available = ", ".join(sorted(other.name for other in path.parent.glob("*launch*")))
        raise RuntimeError(f"{package} has no launch file {file}. It has: {available}.")
    variables = [SetEnvironmentVariable(name, value) for name, value in environment.items()]
    # An included file's required arguments must be passed explicitly.
    arguments = [(k, v) for k, v in context.launch_configurations.items() if isinstance(v, str)]
    driver = IncludeLaunchDescription(str(path), launch_arguments=arguments)
    # The group restores the environment for a launch file that includes this one.
    return [GroupAction([*variables, driver])]


def generate_launch_description():
    return LaunchDescription(
        [
            DeclareLaunchArgument("driver_package", description="Such as franka_bringup."),
            DeclareLaunchArgument("driver_file", description="Such as franka.launch.py."),
            DeclareLaunchArgument(
                "network", default_value="host", description="host or lan, as in the rig file."
            ),
            OpaqueFunction(function=include_driver),
        ]
    )
