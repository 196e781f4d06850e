import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perception.policies.mpc.cape import CapeContext


@given(st.floats(-np.pi, np.pi))
def test_dynamics_model_predicts_displacement_only_for_push(world_model, heading):
    def predict_displacement(start, end, lateral_offset=0.0, height=0.02):
        along = np.array([np.cos(heading), np.sin(heading)])
        across = np.array([-np.sin(heading), np.cos(heading)])
        actions = torch.tensor(
            [[[*(x * along + lateral_offset * across), height, 0, 1] for x in (start, end)]]
        )
        object_position, object_attributes = (
            torch.tensor([[[0, 0, 0.04]]]),
            torch.tensor([[[0.04, 0]]]),
        )
        prediction = world_model.network.push_dynamics(
            actions[:, :1].float(), actions[:, 1:].float(), object_position, object_attributes
        )
        return prediction.displacements[-1][0, 0, :2].numpy() @ along

    assert predict_displacement(-0.06, 0.03) == pytest.approx(0.06, abs=0.015)
    assert abs(predict_displacement(-0.06, 0.03, lateral_offset=0.07)) < 0.005
    assert abs(predict_displacement(-0.06, 0.03, height=0.1)) < 0.005
    assert abs(predict_displacement(-0.035, -0.1)) < 0.005


def test_world_model_is_causal_in_actions(world_model):
    network, actions = world_model.network, 0.03 * torch.randn(2, 9, 5)
    actions[1, :5] = actions[0, :5]
    context = CapeContext(*torch.randn(2, 1, 8, 32))
    latents = network.cape(context, actions[:, :1], actions[:, 1:])
    prediction = network.push_dynamics(
        actions[:, :1], actions[:, 1:], torch.zeros(2, 1, 3), torch.zeros(2, 1, 2)
    )
    for outputs in (latents, prediction.displacements[-1]):
        torch.testing.assert_close(outputs[0, :4], outputs[1, :4])
        assert not torch.equal(outputs[0, 4:], outputs[1, 4:])
