"""Predicts one object's displacement at every step of an action sequence, in one pass.

N is pairs of an action sequence and an object, and H the horizon.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import make_mlp
from perception.vision.vit import TransformerBlock

_CONTACT_DISTANCE = 0.03  # m between the fingertip midpoint and a small object's centre, at contact


class PushPrediction(NamedTuple):
    # [N, H, 3] from the initial position, for each pass; the last is the most accurate
    displacements: list[Tensor]
    # [N, H], the logit that this hand motion is physically possible next to the object
    feasibility: Tensor
    proximity: Tensor  # [N, H], from 0 to 1


class _RefinementPass(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = make_mlp(24, width, width)
        self.causal = TransformerBlock(width, 1, width, 1e-5)
        self.to_effect = make_mlp(width, 7)


class PushDynamicsModel(nn.Module):
    """Expresses each step in a frame aligned with its heading, so the model is yaw-equivariant.

    The second pass takes each step relative to the object position that the first predicts.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.passes = nn.ModuleList([_RefinementPass(width), _RefinementPass(width)])

    def forward(
        self, start: Tensor, actions: Tensor, object_position: Tensor, object_attributes: Tensor
    ) -> PushPrediction:
        """
        Args:
            start: [N, 1, 5], the hand's state as an action.
            object_position: [N, 1, 3].
            object_attributes: [N, 1, 2]: its height above the table, and 1 if the gripper holds any
                object.
        """
        # Channels first: engines are slow at slicing and concatenating along the last axis.
        step_starts = torch.cat([start, actions[:, :-1]], dim=1).permute(2, 0, 1)
        step_ends, position = actions.permute(2, 0, 1), object_position.permute(2, 0, 1)
        delta = step_ends[:3] - step_starts[:3]
        heading = delta[:2] + 0.002 * (position - step_starts[:3])[:2] + 1e-7
        cos, sin = heading / heading.square().sum(0).sqrt()
        xy_distance, z_delta = (delta[0].square() + delta[1].square() + 1e-10).sqrt(), delta[2]
        yaw_cos = (step_starts[3] + step_ends[3]).cos()
        yaw_sin = (step_starts[3] + step_ends[3]).sin()
        double_cos, double_sin = cos * cos - sin * sin, 2 * cos * sin
        height, is_grasping = object_attributes.permute(2, 0, 1).expand(-1, -1, actions.shape[1])
        shared_inputs = [
            yaw_cos * double_cos + yaw_sin * double_sin,
            yaw_sin * double_cos - yaw_cos * double_sin,
            *(step_starts[4], step_ends[4], is_grasping, (height / 0.08).tanh()),
            *((xy_distance / 0.05).tanh(), (z_delta / 0.05).tanh()),
        ]

        displacements: list[Tensor] = []
        x, prior_displacement = torch.zeros_like(xy_distance)[..., None], torch.zeros_like(delta)
        for layer in self.passes:
            assert isinstance(layer, _RefinementPass)
            dx, dy, start_z = step_starts[:3] - position - prior_displacement
            start_along, lateral = cos * dx + sin * dy, cos * dy - sin * dx
            end_along, end_z = start_along + xy_distance, start_z + z_delta
            penetration = (end_along + _CONTACT_DISTANCE).relu() - (
                start_along + _CONTACT_DISTANCE
            ).relu()
            contact_z = start_z + z_delta * (1 - penetration / (xy_distance + 1e-4))
            squared_xy_distance = (
                lateral.square() + start_along.relu().square() + (-end_along).relu().square()
            )
            proximity = (
                -(squared_xy_distance + torch.minimum(start_z, end_z).relu().square()) / 0.05**2
            ).exp()
            lengths = torch.stack(
                [
                    start_along + _CONTACT_DISTANCE,
                    end_along + _CONTACT_DISTANCE,
                    lateral,
                    start_z,
                    end_z,
                    contact_z,
                    penetration,
                ]
            )
            other_inputs = torch.stack([*shared_inputs, proximity, (lateral.abs() / 0.03).tanh()])
            inputs = torch.cat([(lengths / 0.02).tanh(), (lengths / 0.08).tanh(), other_inputs])
            x = layer.causal(x + layer.embed(2 * inputs.permute(1, 2, 0)), causal=True)
            outputs = layer.to_effect(x).permute(2, 0, 1)
            # Every term scales with the hand's motion, so a stationary hand displaces nothing.
            push_gate, carry_gate = (3 * outputs[:2] - 2).sigmoid()
            forward_delta = (
                push_gate * penetration * (1 + outputs[2] / 2) + carry_gate * xy_distance
            )
            lateral_delta = (
                push_gate * penetration * outputs[3] + carry_gate * xy_distance * outputs[4]
            ) / 2
            vertical_delta = carry_gate * outputs[5].sigmoid() * z_delta
            step_displacement = torch.stack(
                [
                    cos * forward_delta - sin * lateral_delta,
                    sin * forward_delta + cos * lateral_delta,
                    vertical_delta,
                ]
            )
            displacement = step_displacement.cumsum(2)
            displacements.append(displacement.permute(1, 2, 0))
            prior_displacement = (displacement - step_displacement).detach()
        is_moving = ((xy_distance + z_delta.abs()) / 0.01).clamp(max=1)
        return PushPrediction(displacements, 3 * outputs[6], proximity * is_moving)
