"""franka_ros2's recovery action and three of controller_manager's services. Commands are logged.

The controller starts inactive. With `ignore-switch` it stays so, and SIGUSR1 deactivates it.
"""

import signal
import sys
from contextlib import suppress

import rclpy
from controller_manager_msgs.msg import ControllerState
from controller_manager_msgs.srv import ListControllers, SetHardwareComponentState, SwitchController
from franka_msgs.action import ErrorRecovery
from rclpy.action import ActionServer
from rclpy.executors import ExternalShutdownException


def on_error_recovery(goal):
    print("error_recovery", flush=True)
    goal.succeed()
    return ErrorRecovery.Result()


def create_logging_service(service_type, name, get_fields):
    def on_request(request, response):
        print(name, *get_fields(request), flush=True)
        if service_type is SwitchController and "ignore-switch" not in sys.argv:
            controller.state = "active"
        response.ok = True
        return response

    node.create_service(service_type, f"controller_manager/{name}", on_request)


def list_controllers(request, response):
    response.controller = [controller]
    return response


controller = ControllerState(name="fr3_arm_controller", state="inactive")
signal.signal(signal.SIGUSR1, lambda *_: setattr(controller, "state", "inactive"))
rclpy.init()
node = rclpy.create_node("driver", namespace=sys.argv[1])
server = ActionServer(node, ErrorRecovery, "action_server/error_recovery", on_error_recovery)
create_logging_service(
    SetHardwareComponentState, "set_hardware_component_state", lambda r: (r.name, r.target_state.id)
)
create_logging_service(SwitchController, "switch_controller", lambda r: r.activate_controllers[-1:])
node.create_service(ListControllers, "controller_manager/list_controllers", list_controllers)
with suppress(ExternalShutdownException):
    rclpy.spin(node)
node.destroy_node()
