"""The whole stack: ros2 launch perception bringup.launch.py [rig:=FILE] [mode:=M] [model:=DIR]"""

import json
import shlex
import subprocess

from launch.actions import DeclareLaunchArgument, LogInfo, OpaqueFunction, Shutdown, TimerAction
from launch.conditions import IfCondition
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.substitutions import ExecutableInPackage

from launch import LaunchDescription
from perception.nodes.options import EXECUTABLE_SUFFIX, MACHINE_HELP, OPTIONS, SPLIT_HELP, get_flag

LIST_OPTIONS = {name for name, option in OPTIONS.items() if option.is_list}
ARGUMENTS = {
    name: option.description + ("; separated by spaces" if option.is_list else "")
    for name, option in OPTIONS.items()
} | {"machine": MACHINE_HELP}


def create_nodes(context):
    # `ros2 launch` runs in the system's Python, which lacks the stack's dependencies. So the
    # installed command validates the arguments and returns each process's parameters.
    command = [ExecutableInPackage("perception", "perception").perform(context), "up", "--describe"]
    for name in ARGUMENTS:
        if value := LaunchConfiguration(name).perform(context):
            values = shlex.split(value) if name in LIST_OPTIONS else [value]
            command += [f"{get_flag(name)}={x}" for x in values]
    if IfCondition(LaunchConfiguration("split")).evaluate(context):
        command.append("--split")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr.strip())
    warnings = [LogInfo(msg=line) for line in result.stderr.splitlines()]
    return warnings + [
        Node(
            package="perception",
            executable=name + EXECUTABLE_SUFFIX,
            exec_name=name,
            # launch_ros rejects an empty list.
            parameters=[{key: value for key, value in parameters.items() if value != []}],
            output="screen",
            # In that second the supervisor stops the arm and reports the reason.
            on_exit=TimerAction(period=1.0, actions=[Shutdown(reason=f"{name} has stopped")]),
        )
        for name, parameters in json.loads(result.stdout).items()
    ]


def generate_launch_description():
    return LaunchDescription(
        [
            *(
                DeclareLaunchArgument(name, default_value="", description=description)
                for name, description in ARGUMENTS.items()
            ),
            DeclareLaunchArgument("split", default_value="false", description=SPLIT_HELP),
            OpaqueFunction(function=create_nodes),
        ]
    )
