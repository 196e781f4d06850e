"""The standard baseline: an MLP on three frames' class tokens, depth and the end-effector state."""

from collections import deque
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.meta_world.agents import Agent
from benchmarks.meta_world.conversions import ACTION_REPEAT
from perception.engines.runtime import choose_runtime
from perception.vision.config import EncoderConfig
from perception.vision.encoder import build_encoder_network
from perception.vision.preprocessing import resize_image

FLAT_STEPS = 3000

_ENCODER = EncoderConfig(blocks=12)
_HISTORY_LENGTH, _BATCH_SIZE = 3, 256
# Unweighted, the many image features would dominate the 4 state values.
_IMAGE_WEIGHT, _STATE_WEIGHT = 0.2, 3.0
_HEIGHT_MAP_SIZE = (32, 24)
_HEIGHT_RANGE = (-0.1, 0.4)  # m
_MIN_STD, _MIN_HEIGHT_STD = 1e-3, 0.01  # the latter in m, since most cells never change


class FlatPolicy(Agent):
    def __init__(
        self, demonstrations, trainer, steps, encoder=_ENCODER, engine="openvino", uses_depth=True
    ):
        self._encoder = encoder.model_copy(update={"descriptor": "token"})
        self._encode = choose_runtime(engine).load(build_encoder_network(self._encoder, 1))
        self._uses_depth = uses_depth
        inputs, actions = [], []
        for demonstration in demonstrations:
            episode = replace(demonstration, frame_interval=ACTION_REPEAT)
            self.reset(episode.task)
            inputs += map(self._build_inputs, episode.open_reader().observations)
            actions += list(episode.read_actions().reshape(-1, ACTION_REPEAT, 4).mean(1))
        tokens, heights, states = map(torch.stack, zip(*inputs, strict=True))
        inputs = torch.cat([tokens, heights, states], dim=1)
        actions = torch.tensor(np.array(actions)).float()
        self._mean = inputs.mean(0)
        self._scale = torch.cat(
            [
                _IMAGE_WEIGHT / (tokens.std(0) + _MIN_STD),
                _IMAGE_WEIGHT / (heights.std(0) + _MIN_HEIGHT_STD),
                _STATE_WEIGHT / (states.std(0) + _MIN_STD),
            ]
        )
        torch.manual_seed(trainer.seed)
        hidden = [part for _ in range(2) for part in (nn.Linear(256, 256), nn.ReLU())]
        self._mlp = nn.Sequential(
            nn.Linear(inputs.shape[1], 256), nn.ReLU(), *hidden, nn.Linear(256, 4)
        )

        def compute_loss(rng):
            indices = rng.integers(len(inputs), size=_BATCH_SIZE)
            return F.mse_loss(self._predict_action(inputs[indices]), actions[indices])

        trainer.fit("flat baseline", self._mlp, compute_loss, steps, learning_rate=1e-3)

    def reset(self, task):
        self._tokens = deque(maxlen=_HISTORY_LENGTH)

    @torch.no_grad()
    def select_action(self, observation, state):
        return self._predict_action(torch.cat(self._build_inputs(observation))).tolist()

    def _predict_action(self, inputs):
        return self._mlp(self._scale * (inputs - self._mean))

    def _build_inputs(self, observation):
        frame, hand = observation.frames[0], observation.hand
        _, token = self._encode(resize_image(torch.from_numpy(frame.color), self._encoder))
        self._tokens.extend([token.flatten().clone()] * (1 if self._tokens else _HISTORY_LENGTH))
        heights = compute_height_map(frame).ravel() if self._uses_depth else np.zeros(1)
        return (
            torch.cat(list(self._tokens)),
            torch.from_numpy(heights).float(),
            torch.tensor([*hand.pose[:3, 3], hand.width]).float(),
        )


def compute_height_map(frame):
    """The mean z in the base frame of each cell of the depth image."""
    v, u = np.indices(frame.depth.shape)
    slopes = frame.intrinsics.compute_rays(u, v) @ frame.pose[2, :3]
    heights = (frame.pose[2, 3] + slopes * frame.depth * frame.depth_scale).clip(*_HEIGHT_RANGE)
    return cv2.resize(heights, _HEIGHT_MAP_SIZE, interpolation=cv2.INTER_AREA)
