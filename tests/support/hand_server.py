"""The Franka Hand's two actions. Each takes a second, and is logged to standard output."""

import sys
import time
from contextlib import suppress

import rclpy
from franka_msgs.action import Grasp, Move
from rclpy.action import ActionServer
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.executors import ExternalShutdownException, MultiThreadedExecutor


def create_action_server(action_type, name, get_fields):
    def execute_goal(goal):
        print(name, *get_fields(goal.request), flush=True)
        time.sleep(1)
        print("done", flush=True)
        goal.succeed()
        return action_type.Result(success=True)

    return ActionServer(
        node, action_type, f"hand/{name}", execute_goal, callback_group=ReentrantCallbackGroup()
    )


rclpy.init()
node = rclpy.create_node("hand", namespace=sys.argv[1])
create_action_server(Grasp, "grasp", lambda goal: (goal.force, goal.epsilon.outer))
create_action_server(Move, "move", lambda goal: (goal.width,))
with suppress(ExternalShutdownException):
    rclpy.spin(node, MultiThreadedExecutor(3))
node.destroy_node()
