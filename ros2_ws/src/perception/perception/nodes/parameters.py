"""Declares a node's options as read-only ROS parameters."""

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from perception.nodes.options import OPTIONS, ParameterValue
from perception.nodes.overrides import USE_SIM_TIME

_TYPES = {
    str: Parameter.Type.STRING,
    int: Parameter.Type.INTEGER,
    list: Parameter.Type.STRING_ARRAY,
}


def declare_read_only_parameters(node: Node, values: dict[str, ParameterValue]) -> None:
    """`values` already include the overrides, validated and converted to the declared types."""
    for name, value in values.items():
        # Declared by type, since rclpy would infer a byte array from an empty list.
        node.declare_parameter(name, _TYPES[type(value)], ignore_override=True)
        node.set_parameters([Parameter(name, _TYPES[type(value)], value)])
        _make_read_only(node, name, OPTIONS[name].description)
    # Switching the clock would invalidate the supervisor's age checks and its trajectory.
    _make_read_only(node, USE_SIM_TIME, "whether the rig's `clock` is simulated")


def _make_read_only(node: Node, name: str, description: str) -> None:
    descriptor = ParameterDescriptor(
        type=node.get_parameter(name).type_.value, description=description, read_only=True
    )
    node.set_descriptor(name, descriptor)
