"""Decides which step of the instruction is active."""

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import (
    TRAITS,
    compute_finger_features,
    compute_proximity_features,
    make_mlp,
    make_trait_encoder,
)
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE, Steps
from perception.policies.waypoint.tracker import Waypoints
from perception.vision.scene import unpack_hand


class SubgoalClassifier(nn.Module):
    """Classifies each step as complete or not. The first incomplete one is active.

    The previous active step is only an input, so a missed grasp or a fallen object is retried, and
    a run may start at any step.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.embed_step = make_trait_encoder(EMBEDDING_SIZE)
        self.layers = make_mlp(35 + TRAITS, hidden_size, hidden_size, 1)

    def forward(
        self, steps: Steps, goals: Waypoints, previous_step: Tensor, hand: Tensor
    ) -> Tensor:
        """Logits [B, S, 1] that each step is done.

        Args:
            goals: One for each step, from `expand_to_steps`.
            previous_step: [B, 1], the index of the last step active, or -1 if there was none.
        """
        _, position, fingers = unpack_hand(hand)
        step_count, is_visible = steps.role.shape[1], goals.is_visible
        step_offsets = (
            previous_step - torch.arange(step_count, device=previous_step.device)
        ).clamp(-1, 3)[..., None]
        history = (step_offsets == torch.arange(-1, 4, device=previous_step.device)) & (
            previous_step >= 0
        )[..., None]
        to_hand = compute_proximity_features(goals.position - position[:, None]) * is_visible
        next_displacement = goals.position.roll(-1, 1) - goals.position
        to_next = torch.cat(
            [
                compute_proximity_features(next_displacement),
                (next_displacement[..., 2:] / 0.04).tanh(),
            ],
            dim=2,
        )
        to_next = to_next * is_visible * is_visible.roll(-1, 1)
        recency = torch.cat([is_visible, is_visible * (-goals.age / 0.5).exp()], dim=2)
        inputs = [
            steps.role[..., 1:],
            steps.role[..., 1:].roll(-1, 1),
            history.float(),
            compute_finger_features(fingers)[:, None].expand(-1, step_count, -1),
            2 * torch.cat([to_hand, to_hand.roll(-1, 1), to_next, to_next.roll(1, 1)], dim=2),
            recency,
            recency.roll(-1, 1),
            recency.roll(1, 1),
            self.embed_step(steps.embedding),
        ]
        logits: Tensor = self.layers(torch.cat(inputs, dim=2))
        return logits


def expand_to_steps(waypoints: Waypoints, steps: Steps) -> Waypoints:
    """Pads waypoints to one for each step. The retreat step gets the last waypoint."""
    exists, is_retreat = steps.role[..., :1], steps.role[..., 1:2]
    padded = (torch.cat([x, x[:, :1], x[:, :1]], dim=1) for x in waypoints)
    return Waypoints(*(exists * torch.where(is_retreat > 0, x.roll(1, 1), x) for x in padded))


def select_active_step(logits: Tensor, steps: Steps) -> Tensor:
    """[B, S, 1], one-hot. It is the first step that does not exist once all are done."""
    is_pending = 1 - (logits > 0) * steps.role[..., :1]
    return is_pending * (is_pending.cumsum(1) < 1.5)
