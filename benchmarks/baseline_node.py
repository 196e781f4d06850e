"""The baseline node: one callback, from the newest images to an action.

python -m benchmarks.baseline_node RIG
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import rclpy
from rclpy.executors import ExternalShutdownException
from sensor_msgs.msg import CameraInfo, Image, JointState
from trajectory_msgs.msg import MultiDOFJointTrajectory

from benchmarks.baselines import build_baseline_pipeline, build_eager_encoder
from perception.config.rig import get_info_topic, load_rig
from perception.control.conversions import build_chunk_message
from perception.policies.waypoint.model import WaypointModel
from perception.robots.franka import FR3
from perception.ros_io.camera_info import from_message
from perception.ros_io.messages import get_stamp_ns, serialize_message
from perception.types import EndEffectorState, Frame, Observation
from perception.vision.samples import load_sample_observations


def main(rig):
    pipeline, (camera,), latest_messages = (
        build_baseline_pipeline(WaypointModel.load(), build_eager_encoder),
        rig.cameras.values(),
        {},
    )
    for observation in load_sample_observations(1):
        pipeline(observation)

    def on_color(image):
        if len(latest_messages) < 3:
            return
        color = np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3)
        depth = np.frombuffer(latest_messages["depth"].data, np.uint16).reshape(color.shape[:2])
        intrinsics = from_message(latest_messages["info"], False)
        q = np.array(latest_messages["joints"].position)
        frame = Frame(depth, 0.001, intrinsics, camera.pose.pose, color, get_stamp_ns(image))
        chunk = pipeline(
            Observation(
                frame.stamp_ns,
                (frame,),
                EndEffectorState(FR3.forward_kinematics(q[:7]), q[7:].sum(), 0),
            )
        )
        actions.publish(serialize_message(build_chunk_message(chunk, rig.base_frame)))

    rclpy.init()
    node = rclpy.create_node("textbook", namespace=rig.namespace)
    actions = node.create_publisher(MultiDOFJointTrajectory, "perception/actions", 10)
    # Queue depth 1: the node is slower than the camera, so deeper queues only add latency.
    node.create_subscription(
        JointState, rig.joint_states[0], lambda m: latest_messages.update(joints=m), 1
    )
    node.create_subscription(
        CameraInfo, get_info_topic(camera.color), lambda m: latest_messages.update(info=m), 1
    )
    node.create_subscription(Image, camera.depth, lambda m: latest_messages.update(depth=m), 1)
    node.create_subscription(Image, camera.color, on_color, 1)
    with suppress(ExternalShutdownException):
        rclpy.spin(node)
    node.destroy_node()


if __name__ == "__main__":
    main(load_rig(Path(sys.argv[1])))
