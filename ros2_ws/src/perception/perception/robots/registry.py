"""The arms and grippers that a rig file can name."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TypeVar

from perception.robots.franka import FR3, FRANKA_HAND, PANDA
from perception.robots.gripper_model import GripperModel
from perception.robots.robot_model import RobotModel
from perception.robots.robotiq import ROBOTIQ_2F85

T = TypeVar("T")

ROBOT_MODELS = {model.name: model for model in (FR3, PANDA)}
GRIPPER_MODELS = {model.name: model for model in (FRANKA_HAND, ROBOTIQ_2F85)}

DEFAULT_ROBOT_MODEL = FR3  # for data whose rig is unknown or has no `robot`

# The joints that give the width if a rig has neither `gripper_model` nor `gripper_joint`.
DEFAULT_FINGER_JOINTS = (*FRANKA_HAND.joints, *ROBOTIQ_2F85.joints)


def get_gripper_model(name: str) -> GripperModel:
    """Raises ValueError for an unknown name."""
    return _get_model(GRIPPER_MODELS, name, "gripper")


def get_robot_model(name: str, gripper: GripperModel | str | None = None) -> RobotModel:
    """The arm with `gripper`, or with its own. Raises ValueError for an unknown name."""
    robot = _get_model(ROBOT_MODELS, name, "robot")
    gripper = get_gripper_model(gripper) if isinstance(gripper, str) else gripper
    return _mount_gripper(robot, gripper) if gripper else robot


@cache
def _mount_gripper(robot: RobotModel, gripper: GripperModel) -> RobotModel:
    """Cached, because shape tables and distance fields are built once for each instance."""
    return robot if gripper is robot.gripper else replace(robot, gripper=gripper)


def _get_model(models: Mapping[str, T], name: str, kind: str) -> T:
    if name not in models:
        raise ValueError(f"unknown {kind} model {name!r}; the models are {', '.join(models)}")
    return models[name]
