"""A lab's own launch file, here on the simulated rig: ros2 launch examples/lab.launch.py"""

from launch.substitutions import PathJoinSubstitution
from launch_ros.actions import Node
from launch_ros.substitutions import FindPackageShare

from launch import LaunchDescription


def generate_launch_description():
    # On a real arm: your rig file, a `model`, and your drivers instead of the simulator.
    rig = {"rig": PathJoinSubstitution([FindPackageShare("perception"), "launch/rigs/sim.yaml"])}
    return LaunchDescription(
        [
            Node(
                package="perception",
                executable="stack_node",
                parameters=[rig, {"mode": "policy", "engine": "auto"}],
                remappings=[("tokens", "/lab/tokens")],
            ),
            Node(package="perception", executable="franka_node", name="arm", parameters=[rig]),
            Node(package="perception", executable="blackbox_node", parameters=[rig]),
            Node(
                package="perception",
                executable="simulator_node",
                parameters=[rig, {"task": "place"}],
            ),
        ]
    )
