"""The waypoint policy's `model.json`."""

from typing import Literal

from pydantic import Field, PositiveInt

from perception.config.parsing import ConfigSection
from perception.policies.config import PolicyConfig
from perception.policies.modules.config import PointEncoderConfig

MAX_WAYPOINTS = 12


class WaypointHiddenSizes(ConfigSection):
    instruction_parser: PositiveInt = 64
    memory_attention: PositiveInt = 32
    keypoint_query: PositiveInt = 128
    keypoint_votes: PositiveInt = 32
    tracker: PositiveInt = 64
    subgoal_classifier: PositiveInt = 96
    motion_head: PositiveInt = 128
    gripper_head: PositiveInt = 48


class WaypointConfig(PolicyConfig):
    version: Literal[3] = 3
    kind: Literal["policy", "trunk"] = "policy"
    architecture: Literal["waypoint"] = "waypoint"
    # Each step is a translation and a rotation along the base frame's axes, from the hand's pose
    # at the frame's stamp, and whether the gripper is closed.
    action_space: Literal["hand-delta"] = "hand-delta"
    waypoints: int = Field(ge=1, le=MAX_WAYPOINTS)  # in the longest task
    moves_gripper: bool = True  # whether any demonstration did
    point_encoder: PointEncoderConfig = PointEncoderConfig()
    hidden_sizes: WaypointHiddenSizes = WaypointHiddenSizes()
