"""The stack's own topics and services. Each lies in the rig's namespace."""

from perception.ros_io.topics import (
    ACTIONS_TOPIC,
    CONTROL_SOURCE_TOPIC,
    ENABLED_TOPIC,
    OPERATOR_ACTIONS_TOPIC,
)

NODE_NAMESPACE = "perception"

ACTIONS = ACTIONS_TOPIC
OPERATOR_ACTIONS = OPERATOR_ACTIONS_TOPIC
CONTROL_SOURCE = CONTROL_SOURCE_TOPIC
TOKENS = "perception/tokens"
GOALS = "perception/goals"
CAMERA_HEALTH = "perception/camera_health"
CAMERA_FAULT = "perception/camera_fault"
POLICY_FAULT = "perception/policy_fault"
OBSTACLES = "perception/obstacles"
SAFETY_MARKERS = "perception/markers/safety"
ENABLED = ENABLED_TOPIC
STOPS = "perception/stops"
CLOCK = "clock"
DIAGNOSTICS = "/diagnostics"

ENABLE = "perception/enable"
FORGET = "perception/forget"
HOME = "perception/home"
RECOVER = "perception/recover"
SAVE = "perception/save"
ADD_GOAL = "perception/add_goal"

SIM_TIME_LIMIT = "simulator/_time_limit"  # the underscore hides it from `ros2 topic list`
SIM_RESET = "simulator/reset"
SIM_SUCCESS = "simulator/success"
