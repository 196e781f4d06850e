"""Initial samples for CEM. Random noise alone would rarely make contact with an object."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from perception.policies.mpc.cost import PlanningProblem

_PUSH_SAMPLE_COUNT = 36
_CLEARANCE = 0.06  # m above an object's top face, or above a waypoint


def build_initial_samples(
    problem: PlanningProblem, waypoints: Tensor, horizon: int, generator: torch.Generator
) -> Tensor:
    """Returns [N, H, 5]: hold position, move to the hand's goal, and follow `waypoints` [W, 5].

    Without waypoints, adds pushes of the object that is furthest from its goal, from all
    directions. The world model decides which of them move it.
    """
    start, goal = problem.start, problem.hand_goal.clone()
    goal[4] = start[4]
    final_action = torch.cat([goal[:4], problem.hand_goal[4:]])
    sequences = [[start], [goal], [goal, final_action], _build_transfer_actions(start, goal)]
    if len(waypoints):
        keyposes = [start, *waypoints[:2]]
        sequences.append([x for a, b in pairwise(keyposes) for x in _build_transfer_actions(a, b)])
    fixed_samples = torch.stack(
        [_pad_to_horizon(torch.stack(sequence), horizon) for sequence in sequences]
    )
    push_samples = (
        []
        if len(waypoints)
        else [_pad_to_horizon(_sample_pushes(problem, goal, generator), horizon)]
    )
    return torch.cat([fixed_samples, *push_samples])


def _sample_pushes(problem: PlanningProblem, goal: Tensor, generator: torch.Generator) -> Tensor:
    start, object_position, object_goal = problem.start, problem.objects[0], problem.object_goals[0]
    phase, angle_noise, approach_noise, height_noise, end_noise = torch.rand(
        5, _PUSH_SAMPLE_COUNT, generator=generator, device=start.device
    )
    angle = (
        2
        * math.pi
        * (
            phase[0]
            + (torch.arange(_PUSH_SAMPLE_COUNT, device=start.device) + angle_noise)
            / _PUSH_SAMPLE_COUNT
        )
    )
    direction = torch.stack([angle.cos(), angle.sin(), 0 * angle], dim=1)
    push_start, push_end = (start.repeat(_PUSH_SAMPLE_COUNT, 1) for _ in range(2))
    push_start[:, :3] = object_position + direction * (0.05 + 0.015 * approach_noise[:, None])
    push_end[:, :3] = object_goal + direction * (0.02 + 0.015 * end_noise[:, None])
    for action in (push_start, push_end):
        action[:, 2] -= problem.object_attributes[0, 0] * (0.4 + 0.2 * height_noise)
        action[:, 4] = 1
    approach = _build_transfer_actions(start.expand_as(push_start), push_start)
    approach[1][:, 4] = 1  # open fingers would descend onto the object
    retreat = _build_transfer_actions(push_end, goal.expand_as(push_end))
    # A quarter of the samples skip the approach, and half skip the retreat.
    for action in approach:
        action[::4] = push_end[::4]
    for action in retreat:
        action[::2] = goal
    return torch.stack([*approach, push_end, *retreat], dim=1)


def _build_transfer_actions(start: Tensor, end: Tensor) -> list[Tensor]:
    """Lift, translate, descend. The gripper state changes at `end`."""
    min_height = torch.minimum(start[..., 2], end[..., 2]) + _CLEARANCE + 0.02
    above_start, above_end = start.clone(), end.clone()
    above_start[..., 2], above_end[..., 2] = (
        start[..., 2].clamp(min=min_height),
        end[..., 2].clamp(min=min_height),
    )
    above_end[..., 4] = start[..., 4]
    return [above_start, above_end, end.clone()]


def _pad_to_horizon(actions: Tensor, horizon: int) -> Tensor:
    indices = torch.arange(horizon, device=actions.device).clamp(max=actions.shape[-2] - 1)
    return actions[..., indices, :]
