"""Publishes TF with the generated type: two latched halves, and a moving link 0.25 m up."""

import sys
from contextlib import suppress

import rclpy
from geometry_msgs.msg import TransformStamped
from rclpy.executors import ExternalShutdownException
from rclpy.qos import DurabilityPolicy, QoSProfile
from tf2_msgs.msg import TFMessage


def build_tf_message(parent, child, z, stamp=None):
    transform = TransformStamped(child_frame_id=child)
    transform.header.frame_id, transform.transform.translation.z = parent, z
    transform.header.stamp = stamp or transform.header.stamp
    return TFMessage(transforms=[transform])


rclpy.init()
node = rclpy.create_node("tf", namespace=sys.argv[1])
latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
for static in (build_tf_message("mount", "body", 0.04), build_tf_message("body", "optical", 0.06)):
    node.create_publisher(TFMessage, "tf_static", latched).publish(static)
moving = node.create_publisher(TFMessage, "tf", 100)
node.create_timer(
    0.02,
    lambda: moving.publish(
        build_tf_message("fr3_link0", "mount", 0.25, node.get_clock().now().to_msg())
    ),
)
with suppress(ExternalShutdownException):
    rclpy.spin(node)
node.destroy_node()
