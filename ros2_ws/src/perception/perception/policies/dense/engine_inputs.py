"""The dense network's inputs for each frame, and its samples and parity check."""

import numpy as np
import torch
from torch import Tensor

from perception.engines.cuda_stream import CudaStream
from perception.engines.network import Network, Tensors
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.hand_trail import HandTrail
from perception.policies.dense.keypoints import Keypoints
from perception.policies.dense.model import DenseModel
from perception.policies.dense.network import DenseInputs, DenseOutputs, FrameSummary
from perception.types import SECOND
from perception.vision.encoder import compute_sample_tokens
from perception.vision.memory_bank import EMPTY_STAMP_NS, append_stamp
from perception.vision.scene import get_camera_viewpoints, make_hand_vector
from perception.vision.tokens import Tokens

_POSITION_TOLERANCE = 0.002  # m between an engine's outputs and the reference's
_HEATMAP_TOLERANCE = 0.02


class InputBuilder:
    """Builds the network's inputs, and stores a summary of each frame in the memory bank."""

    def __init__(self, config: DenseConfig, camera_count: int, device: torch.device) -> None:
        self.stream, self._config, self._device = CudaStream(device), config, device
        self._summary_size = sum(FrameSummary.list_sizes(camera_count))
        self.clear()

    def clear(self) -> None:
        self._trail = HandTrail(self._config.trail_lags)
        self.clear_summaries()

    def clear_summaries(self) -> None:
        frame_count = self._config.memory.past_frames + 1
        self._stamps = torch.full((frame_count,), EMPTY_STAMP_NS, device=self._device)
        self._summaries = torch.zeros(frame_count, self._summary_size, device=self._device)

    def build_inputs(self, tokens: Tokens, instruction: Tensor) -> DenseInputs:
        hand = make_hand_vector(tokens.hand.pose, tokens.hand.width, tokens.hand.width_rate)
        trail = self._trail.update(hand).ravel()
        fields = [
            hand,
            np.array([self._trail.finger_travel]),
            trail,
            get_camera_viewpoints(tokens).ravel(),
        ]
        with self.stream.activate():
            state = self.stream.upload_array("state", np.concatenate(fields, dtype="f4"))
        self.stream.join_main(state)
        # A frame that this policy never saw has no summary, and counts as expired.
        past_stamps_ns = tokens.memory.past_stamps_ns
        is_stored, indices = (past_stamps_ns[:, None] == self._stamps).max(1)
        self._past_stamps_ns = torch.where(is_stored, past_stamps_ns, EMPTY_STAMP_NS)
        ages = ((tokens.stamp_ns - self._past_stamps_ns) / SECOND).clamp(
            max=2 * self._config.memory.window
        )
        view = tokens.features, tokens.points, tokens.valid, tokens.colors
        return DenseInputs(*view, state, instruction, self._summaries[indices], ages)

    def store_summary(self, tokens: Tokens, inputs: DenseInputs, summary: Tensor) -> None:
        if tokens.memory.is_inserted:
            self._stamps = append_stamp(self._past_stamps_ns, tokens.stamp_ns)
            self._summaries = torch.cat([inputs.past_summaries, summary[None]])


def build_policy_network(model: DenseModel, camera_count: int) -> Network:
    config, samples = model.config, list[Tensors]()
    builder = InputBuilder(config, camera_count, torch.device("cpu"))
    for tokens in compute_sample_tokens(config.encoder, config.memory, camera_count):
        inputs = builder.build_inputs(tokens, model.network.example_embedding.clone())
        builder.store_summary(tokens, inputs, DenseOutputs(*model.network(*inputs)).summary)
        samples.append(tuple(inputs))
    return Network("policy", model.network, samples, _check_parity)


def _check_parity(outputs: Tensors, reference: Tensors) -> str | None:
    actual, expected = DenseOutputs(*outputs), DenseOutputs(*reference)
    positions, expected_positions = (
        Keypoints.unpack(FrameSummary.unpack(x.summary, len(x.heatmap)).keypoints).position
        for x in (actual, expected)
    )
    errors = (positions - expected_positions).norm(dim=-1)
    position_error = errors.median()
    # A tie in a heatmap makes its peak arbitrary, and the actions then differ legitimately.
    if errors.max() <= _POSITION_TOLERANCE:
        position_error = (actual.steps - expected.steps)[:, :3].abs().max()
    heatmap_error = (actual.heatmap - expected.heatmap).abs().max()
    if position_error <= _POSITION_TOLERANCE and heatmap_error <= _HEATMAP_TOLERANCE:
        return None
    return f"positions differ by {position_error * 1e3:.1f} mm, and heatmaps by {heatmap_error:.2f}"
