"""Your own policy between the tokens and the safety supervisor. It needs only rclpy and NumPy.

ros2 launch perception bringup.launch.py mode:=external    # or: perception up --mode external
python examples/own_policy.py --ros-args -r __ns:=/sim
"""

from contextlib import suppress

import numpy as np
import rclpy
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Quaternion, Transform, Vector3
from rclpy.executors import ExternalShutdownException
from sensor_msgs.msg import PointCloud2
from trajectory_msgs.msg import MultiDOFJointTrajectory, MultiDOFJointTrajectoryPoint

DOWN = Quaternion(x=1.0, w=0.0)


def policy(points, features):
    """Returns the target position, or None to hold. Hovers over the most central object.

    Args:
        points: [N, 16, 3] for each patch, in the base frame, and NaN where there is no depth.
        features: [N, D]
    """
    x, y, z = points.reshape(-1, 3).T
    distance = np.where((z > 0.02) & (z < 0.08), np.hypot(x - 0.5, y), np.inf)
    nearest = distance.argmin()
    return (float(x[nearest]), float(y[nearest]), 0.25) if distance[nearest] < 0.25 else None


def build_action_message(cloud):
    rows = np.frombuffer(cloud.data, np.float32).reshape(cloud.width, -1)
    fields = {x.name: rows[:, x.offset // 4 :][:, : x.count] for x in cloud.fields}
    # The tokens' header has the stamp and the frame_id that the safety supervisor requires.
    chunk = MultiDOFJointTrajectory(header=cloud.header, joint_names=["tcp", "gripper"])
    if target := policy(fields["grid"].reshape(len(rows), -1, 3), fields["features"]):
        end_effector = Transform(
            translation=Vector3(x=target[0], y=target[1], z=target[2]), rotation=DOWN
        )
        gripper = Transform(translation=Vector3(x=0.08))
        point = MultiDOFJointTrajectoryPoint(
            transforms=[end_effector, gripper], time_from_start=Duration(sec=1)
        )
        chunk.points = [point]
    return chunk


if __name__ == "__main__":
    rclpy.init()
    node = rclpy.create_node("own_policy")
    actions = node.create_publisher(MultiDOFJointTrajectory, "perception/actions", 1)
    node.create_subscription(
        PointCloud2, "perception/tokens", lambda x: actions.publish(build_action_message(x)), 1
    )
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)
