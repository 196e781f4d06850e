"""The planner's `model.json`."""

from typing import Literal

from pydantic import Field, PositiveInt

from perception.config.parsing import ConfigSection
from perception.policies.config import ModelConfig
from perception.policies.modules.config import PointEncoderConfig


class PlannerHiddenSizes(ConfigSection):
    object_detector: PositiveInt = 40
    push_dynamics: PositiveInt = 40
    cape: PositiveInt = 32
    latent: PositiveInt = 32  # CAPE's scene embedding


class PlannerConfig(ModelConfig):
    version: Literal[2] = 2
    kind: Literal["planner"] = "planner"
    architecture: Literal["mpc"] = "mpc"
    # Each action is a straight move to a position and a yaw in the base frame, at the end of
    # which the gripper is open or closed.
    action_space: Literal["hand-route"] = "hand-route"
    horizon: int = Field(default=8, ge=8)  # actions in a sequence
    has_depth: bool = True  # if False, the model predicts and can be scored, but cannot plan
    point_encoder: PointEncoderConfig = PointEncoderConfig()
    hidden_sizes: PlannerHiddenSizes = PlannerHiddenSizes()
