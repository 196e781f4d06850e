"""The waypoint network's inputs for each frame, and its samples and parity check."""

import numpy as np
import torch
from torch import Tensor

from perception.engines.cuda_stream import CudaStream
from perception.engines.network import Network, Tensors
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instructions import InstructionEncoding
from perception.policies.waypoint.keypoint_detector import KeypointDetection
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.network import PolicyOutputs
from perception.policies.waypoint.state import PolicyState
from perception.types import SECOND
from perception.vision.encoder import compute_sample_tokens
from perception.vision.memory_bank import EMPTY_STAMP_NS, append_stamp
from perception.vision.scene import get_camera_viewpoints, make_hand_vector
from perception.vision.tokens import Tokens

_POSITION_TOLERANCE = 0.002  # m between an engine's outputs and the reference's
_HEATMAP_TOLERANCE = 0.02


class InputBuilder:
    """Builds the network's inputs, and stores its state for the frames in the memory bank."""

    def __init__(self, config: WaypointConfig, camera_count: int, steps: Tensor) -> None:
        device = steps.device
        self.stream, self._steps = CudaStream(device), steps
        self._window_ns = round(config.memory.window * SECOND)
        self._target_colors = torch.zeros(config.waypoints, 3, device=device)
        self._empty_stamps = torch.full(
            (config.memory.past_frames + 1,), EMPTY_STAMP_NS, device=device
        )
        self._empty_state = PolicyState.create_empty(config, camera_count, device)
        self.clear()

    def clear(self) -> None:
        self.policy_state, self._stamps = self._empty_state, self._empty_stamps
        self._newest_ns = EMPTY_STAMP_NS

    def set_instruction(self, encoding: InstructionEncoding) -> None:
        """Clears all state except the frame summaries, which do not depend on the instruction."""
        self._steps = encoding.steps.to(self._steps.device)
        self._target_colors = encoding.target_colors.to(self._steps.device)
        self.policy_state = self._empty_state._replace(summaries=self.policy_state.summaries)

    def build_inputs(self, tokens: Tokens) -> Tensors:
        if tokens.stamp_ns - self._newest_ns > self._window_ns:
            self.clear()
        hand, past_stamps_ns = tokens.hand, tokens.memory.past_stamps_ns
        fields = [
            make_hand_vector(hand.pose, hand.width, hand.width_rate),
            get_camera_viewpoints(tokens).ravel(),
        ]
        with self.stream.activate():
            state = self.stream.upload_array("state", np.concatenate(fields))
        self.stream.join_main(state)
        is_match = (past_stamps_ns[:, None] == self._stamps) & (self._stamps > EMPTY_STAMP_NS)
        return (
            *(tokens.features, tokens.points, tokens.valid, tokens.colors),
            *(state, self._steps, self._target_colors),
            (tokens.stamp_ns - past_stamps_ns) / SECOND,
            (tokens.stamp_ns - self._stamps[-1:]) / SECOND,
            is_match.float(),
            *self.policy_state,
        )

    def store_state(self, tokens: Tokens, state: PolicyState) -> None:
        if tokens.memory.is_inserted:
            self._stamps = append_stamp(tokens.memory.past_stamps_ns, tokens.stamp_ns)
            self.policy_state, self._newest_ns = state, tokens.stamp_ns


def build_policy_network(model: WaypointModel, camera_count: int) -> Network:
    config, samples = model.config, []
    inputs = InputBuilder(config, camera_count, model.network.example_steps.clone())
    for tokens in compute_sample_tokens(config.encoder, config.memory, camera_count):
        samples.append(inputs.build_inputs(tokens))
        inputs.store_state(tokens, PolicyOutputs.from_tensors(model.network(*samples[-1])).state)
        # The sample images lack the model's objects. Confident detections exercise later layers.
        position, confidence, *_ = KeypointDetection.from_packed(
            inputs.policy_state.detections[-1, :, :, 0]
        )
        position[:] = torch.tensor([[0.5, 0.1 * k - 0.2, 0] for k in range(config.waypoints)])
        confidence[:] = 2
    return Network("policy", model.network, samples, _check_parity)


def _check_parity(outputs: Tensors, reference: Tensors) -> str | None:
    actual, expected = PolicyOutputs.from_tensors(outputs), PolicyOutputs.from_tensors(reference)
    detections, expected_detections = (
        KeypointDetection.from_packed(x.state.detections[-1]) for x in (actual, expected)
    )
    # Ties in the heatmap make a peak arbitrary, so only the median candidate must agree.
    distances = torch.cdist(expected_detections.position, detections.position).amin(-1)
    confidence = expected_detections.confidence
    detection_error = distances[confidence[..., 0] >= confidence.amax(-2)].median()
    is_target_found = actual.actions[0, 7] * expected.actions[0, 7]
    action_error = (actual.actions - expected.actions)[0, :3].abs().max() * is_target_found
    position_error = max(detection_error, action_error)
    heatmap_error = (actual.heatmap - expected.heatmap).abs().max()
    if position_error <= _POSITION_TOLERANCE and heatmap_error <= _HEATMAP_TOLERANCE:
        return None
    return f"positions differ by {position_error * 1e3:.1f} mm, and heatmaps by {heatmap_error:.2f}"
