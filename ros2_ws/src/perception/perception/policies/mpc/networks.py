"""The planner's two networks, with the sample inputs and parity checks for their engines."""

import torch

from perception.engines.network import Network, Tensors
from perception.policies.mpc.cem import BATCH_SIZE
from perception.policies.mpc.cost import (
    HAND_WEIGHT,
    OBJECT_COUNT,
    TARGET_OBJECT_WEIGHT,
    CostFunction,
    CostWeights,
    PlanningProblem,
)
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.object_detector import ObjectDetections
from perception.policies.mpc.state_encoder import StateEncoder, StateEncoding, tokens_to_scene
from perception.vision.encoder import compute_sample_tokens

_HEATMAP_TOLERANCE, _POSITION_TOLERANCE, _COST_TOLERANCE = 0.03, 0.002, 0.005


def build_state_encoder_network(model: WorldModel, camera_count: int) -> Network:
    config, network = model.config, model.network
    samples: list[Tensors] = [
        tuple(tokens_to_scene(tokens))
        for tokens in compute_sample_tokens(config.encoder, config.memory, camera_count)
    ]
    return Network(
        "sight",  # names the file that `perception build --out` writes
        StateEncoder(network.object_detector, network.cape),
        samples,
        _check_encoding_parity,
    )


def build_cost_network(
    model: WorldModel, weights: CostWeights, horizon: int | None = None
) -> Network:
    """The sample inputs are random action sequences among `OBJECT_COUNT` objects."""
    network, generator = model.network, torch.Generator().manual_seed(0)
    mean_action, samples = torch.tensor([0.5, 0, 0.03, 0, 0.7]), list[Tensors]()
    for tokens in compute_sample_tokens(model.config.encoder, model.config.memory, 1)[:3]:
        noise = torch.randn(BATCH_SIZE, horizon or model.config.horizon, 5, generator=generator)
        actions = mean_action + noise * torch.tensor([0.06, 0.06, 0.01, 0.2, 0.2])
        objects, object_goals = mean_action[:3] + 0.05 * torch.randn(
            2, OBJECT_COUNT, 3, generator=generator
        )
        objects[:, 2], context = 0.04, network.cape.encode_context(tokens_to_scene(tokens))
        object_attributes = torch.tensor([[0.04, 0]] * OBJECT_COUNT)
        hand_fields = actions[0, 0].clone(), actions[1, 0].clone(), torch.tensor([HAND_WEIGHT])
        goal_fields = (
            object_goals,
            torch.full((OBJECT_COUNT,), TARGET_OBJECT_WEIGHT),
            network.cape.encode_state(context)[0],
        )
        problem = PlanningProblem(
            *hand_fields,
            objects,
            object_attributes,
            *goal_fields,
            *(x.contiguous() for x in context),
        )
        samples.append((actions, *problem))
    return Network(
        "cost",
        CostFunction(network.cape, network.push_dynamics, weights),
        samples,
        _check_cost_parity,
    )


def _check_encoding_parity(outputs: Tensors, reference: Tensors) -> str | None:
    actual, expected = StateEncoding(*outputs), StateEncoding(*reference)
    # Ties in the heatmap make a peak arbitrary, so only the median object must agree.
    expected_positions, actual_positions = (
        ObjectDetections.unpack(encoding.objects).position for encoding in (expected, actual)
    )
    position_error = torch.cdist(expected_positions, actual_positions).amin(-1).median()
    heatmap_error = (actual.heatmap - expected.heatmap).abs().max()
    if position_error <= _POSITION_TOLERANCE and heatmap_error <= _HEATMAP_TOLERANCE:
        return None
    return f"positions differ by {position_error * 1e3:.1f} mm, and heatmaps by {heatmap_error:.2f}"


def _check_cost_parity(outputs: Tensors, reference: Tensors) -> str | None:
    cost_error = (outputs[0] - reference[0]).abs().mean()
    return None if cost_error <= _COST_TOLERANCE else f"costs differ by {cost_error:.3f}"
