"""The planner's cost function as one network: the predicted distance from the goal.

N is action sequences, H the horizon, and K the simulated objects. Costs are roughly in metres.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import compute_norm
from perception.policies.mpc.cape import Cape, CapeContext
from perception.policies.mpc.push_dynamics import PushDynamicsModel

OBJECT_COUNT = 3
HAND_WEIGHT, TARGET_OBJECT_WEIGHT, STATIC_OBJECT_WEIGHT = (
    0.25,
    2.0,
    1.0,
)  # objects outweigh the hand

_POSITION_TOLERANCE = 0.004  # m


class PlanningProblem(NamedTuple):
    """The inputs that all action sequences of one plan share."""

    start: Tensor  # [5], the hand's state
    hand_goal: Tensor  # [5]; the last field is the probability of a closed gripper
    hand_weight: Tensor  # [1]
    objects: Tensor  # [K, 3] positions
    object_attributes: Tensor  # [K, 2], see `PushDynamicsModel.forward`
    object_goals: Tensor  # [K, 3]
    object_weights: Tensor  # [K]
    latent_goal: Tensor
    keys: Tensor
    values: Tensor


class CostWeights(NamedTuple):
    """Weights of the cost terms."""

    embedding: float = 0.005  # per unit of cosine distance
    # of the mean distance over the horizon; without it, a plan defers progress
    running: float = 0.1
    travel: float = 0.04
    gripper: float = 0.02  # per state change; a wrong final state costs twice this
    infeasibility: float = 0.03  # per unit of logit, beyond the margin that a near miss reaches
    keypoints: float = 1.0


class CostFunction(nn.Module):
    def __init__(self, cape: Cape, dynamics: PushDynamicsModel, weights: CostWeights) -> None:
        super().__init__()
        self.cape, self.push_dynamics, self.weights = cape, dynamics, weights

    def extra_repr(self) -> str:
        return repr(self.weights)

    def forward(self, actions: Tensor, *problem_fields: Tensor) -> tuple[Tensor]:
        problem, weights, sample_count = (
            PlanningProblem(*problem_fields),
            self.weights,
            len(actions),
        )
        actions = torch.cat([actions[..., :4], (actions[..., 4:] > 0.5).float()], dim=2)
        start = problem.start.expand(sample_count, 1, -1)
        prediction = self.push_dynamics(
            start.repeat(OBJECT_COUNT, 1, 1),
            actions.repeat(OBJECT_COUNT, 1, 1),
            *(
                x[:, None, None].expand(-1, sample_count, 1, -1).flatten(0, 1)
                for x in (problem.objects, problem.object_attributes)
            ),
        )
        object_errors = (
            prediction.displacements[-1].unflatten(0, (OBJECT_COUNT, -1))
            + (problem.objects - problem.object_goals)[:, None, None]
        )
        object_cost = (
            (compute_norm(object_errors)[..., 0] - _POSITION_TOLERANCE).relu()
            * problem.object_weights[:, None, None]
        ).sum(0)
        yaw_error = (actions[..., 3] - problem.hand_goal[3]).abs()
        distance = object_cost + problem.hand_weight * (
            compute_norm(actions[..., :3] - problem.hand_goal[:3])[..., 0] + yaw_error / 30
        )

        deltas = actions - torch.cat([start, actions[:, :-1]], dim=1)
        has_wrong_gripper_state = ((actions[:, -1, 4] - problem.hand_goal[4]).abs() > 0.9).float()
        infeasibility = (
            ((-prediction.feasibility - 2).relu() * prediction.proximity)
            .view(OBJECT_COUNT, sample_count, -1)
            .sum((0, 2))
        )
        latents = self.cape(CapeContext(problem.keys, problem.values), start, actions)
        cosine_distance = 1 - (latents * problem.latent_goal).sum(2)
        distance = weights.keypoints * distance + weights.embedding * cosine_distance
        return (
            distance[:, -1]
            + weights.running * distance.mean(1)
            + weights.travel
            * (compute_norm(deltas[..., :3])[..., 0] + deltas[..., 3].abs() / 30).sum(1)
            + weights.gripper * (deltas[..., 4].abs().sum(1) + 2 * has_wrong_gripper_state)
            + weights.infeasibility * infeasibility,
        )
