"""A control_msgs gripper action that logs each goal's position and effort to standard output.

As ros2_control does by default, it aborts a goal that stalls, here one past 0.7 rad. It aborts one
under 0.01 rad without a stall, as a faulty gripper would.
"""

import sys
from contextlib import suppress

import numpy as np
import rclpy
from control_msgs import action
from rclpy.action import ActionServer
from rclpy.executors import ExternalShutdownException

action_type = getattr(action, sys.argv[2])


def execute_goal(goal):
    command = goal.request.command
    effort = command.effort[0] if hasattr(command, "effort") else command.max_effort
    position = np.ravel(command.position)[0].item()
    print(round(position, 3), effort, flush=True)
    is_reached = 0.01 < position < 0.7
    goal.succeed() if is_reached else goal.abort()
    return action_type.Result(stalled=position > 0.7, reached_goal=is_reached)


rclpy.init()
node = rclpy.create_node("gripper", namespace=sys.argv[1])
ActionServer(node, action_type, "gripper_cmd", execute_goal)
with suppress(ExternalShutdownException):
    rclpy.spin(node)
node.destroy_node()
