"""The planner's stored model."""

import torch
from torch import Tensor, nn

from perception.policies.checkpoint import Model
from perception.policies.mpc.cape import Cape
from perception.policies.mpc.config import PlannerConfig
from perception.policies.mpc.object_detector import ObjectDetector
from perception.policies.mpc.push_dynamics import PushDynamicsModel


class WorldNetwork(nn.Module):
    bounds: Tensor
    tilt: Tensor

    def __init__(self, config: PlannerConfig) -> None:
        super().__init__()
        self.object_detector = ObjectDetector(config)
        self.push_dynamics = PushDynamicsModel(config.hidden_sizes.push_dynamics)
        self.cape = Cape(config)
        # From the recordings: the lower and upper limits of height and yaw, and the hand's mean
        # orientation without its yaw.
        self.register_buffer("bounds", torch.zeros(2, 2))
        self.register_buffer("tilt", torch.eye(3))


class WorldModel(Model[PlannerConfig, WorldNetwork]):
    config_class, network_class = PlannerConfig, WorldNetwork
