"""Predicts an action chunk from the displacement to the active waypoint."""

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import (
    TRAITS,
    compute_finger_features,
    compute_norm,
    compute_proximity_features,
    invert_heading,
    make_mlp,
    make_trait_encoder,
    rotate_about_z,
)
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE, Steps
from perception.vision.scene import unpack_hand


class ActionHead(nn.Module):
    """Works in the frame of the waypoint's yaw, so it is equivariant to the waypoint's pose."""

    action_scale: Tensor

    def __init__(self, config: WaypointConfig) -> None:
        super().__init__()
        motion, gripper = config.hidden_sizes.motion_head, config.hidden_sizes.gripper_head
        self.embed_step = make_trait_encoder(EMBEDDING_SIZE)
        self.motion_head = make_mlp(24 + TRAITS, motion, motion, motion, config.horizon * 8)
        # With a grasped object, its inputs are only proximities, so it cannot release far from the
        # waypoint.
        self.gripper_head = make_mlp(12, gripper, gripper, config.horizon)
        # The RMS translation and rotation of each step in the demonstrations.
        self.register_buffer("action_scale", torch.ones(config.horizon, 6))

    def forward(self, step: Steps, goal: Tensor, heading: Tensor, hand: Tensor) -> Tensor:
        """[B, H, 7]: translation, rotation vector, and the logit that the gripper is closed."""
        rotation, position, fingers = unpack_hand(hand)
        inverse_heading = invert_heading(heading)
        displacement = rotate_about_z(goal - position, inverse_heading)
        xy_distance, proximity = (
            compute_norm(displacement[:, :2]),
            compute_proximity_features(displacement),
        )
        rotation_error = step.tilt.unflatten(1, (3, 3)) @ rotate_about_z(
            rotation.transpose(1, 2), inverse_heading[:, None]
        )
        skew = rotation_error - rotation_error.transpose(1, 2)
        axis = torch.stack([skew[:, 2, 1], skew[:, 0, 2], skew[:, 1, 0]], dim=1) / 2
        misalignment = (
            3 - rotation_error[:, 0, :1] - rotation_error[:, 1, 1:2] - rotation_error[:, 2, 2:]
        ) / 2
        state = compute_finger_features(fingers)
        common = [step.role[:, 1:], 2 * proximity, state * step.is_grasp]
        inputs = [
            *common,
            self.embed_step(step.embedding),
            torch.tanh(displacement / 0.15),
            displacement / (compute_norm(displacement) + 0.01),
            displacement[:, :2] / (xy_distance + 0.02),
            torch.tanh(displacement[:, 2:] / 0.05),
            torch.tanh(xy_distance / 0.015),
            axis * 3,
            misalignment,
        ]
        residuals, gains = (
            self.motion_head(torch.cat(inputs, dim=1)).unflatten(1, (-1, 8)).split([6, 2], 2)
        )
        # A term proportional to the remaining error removes the steady-state error.
        remaining = torch.stack(
            [displacement / (1 + compute_norm(displacement) / 0.1), axis], dim=1
        )
        motions = (residuals * self.action_scale).unflatten(2, (2, 3))
        motions = motions + gains.sigmoid()[..., None] * remaining[:, None]
        # The width's rate keeps the fingers moving even if the waypoint's estimate shifts.
        near_inputs = torch.cat([misalignment, state[:, -1:]], dim=1) * proximity[:, 1:2]
        closed = self.gripper_head(torch.cat([*common, near_inputs], dim=1))
        motions = rotate_about_z(motions, heading[:, None, None]).flatten(2)
        return torch.cat([motions, 3 * closed[..., None]], dim=2)
