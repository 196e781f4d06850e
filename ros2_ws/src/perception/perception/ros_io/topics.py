"""The stack's topics that are also read from bags. Each lies in the rig's namespace."""

ACTIONS_TOPIC = "perception/actions"
OPERATOR_ACTIONS_TOPIC = "perception/operator_actions"
CONTROL_SOURCE_TOPIC = "perception/control_source"
ENABLED_TOPIC = "perception/enabled"
