"""Encodes one frame's tokens into the world model's state, as one network."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from perception.engines.network import Tensors
from perception.policies.modules.layers import compute_argmax
from perception.policies.mpc.cape import Cape, CapeContext
from perception.policies.mpc.object_detector import HandDetection, ObjectDetector
from perception.vision.scene import Scene
from perception.vision.tokens import Tokens


class StateEncoding(NamedTuple):
    objects: Tensor  # [V, K, fields], packed `ObjectDetections`
    heatmap: Tensor  # [V, N·G], the probability that a point marks an object
    keys: Tensor  # with `values`, the first camera's context
    values: Tensor

    @property
    def context(self) -> CapeContext:
        return CapeContext(self.keys, self.values)


def tokens_to_scene(tokens: Tokens) -> Scene:
    camera_positions = np.pad(tokens.camera_poses[:, :3, 3], ((0, 0), (0, 1))).astype("f4")
    camera_tensor = torch.from_numpy(camera_positions).to(tokens.points.device, non_blocking=True)
    return Scene(tokens.features, tokens.points, tokens.valid, tokens.colors, camera_tensor)


class StateEncoder(nn.Module):
    def __init__(self, detector: ObjectDetector, cape: Cape) -> None:
        super().__init__()
        self.object_detector, self.cape = detector, cape

    def forward(self, *fields: Tensor) -> Tensors:
        scene, detector = Scene(*fields), self.object_detector
        features = detector.extract_features(scene)
        objects = torch.cat(detector.detect_objects(features, detector.find_peaks(features)), dim=2)
        context = self.cape.encode_context(Scene(*(field[:1] for field in scene)))
        return (
            objects,
            detector.to_patch_order(features.logits[:, 0].clamp(min=-30).sigmoid()),
            *context,
        )

    def detect_hand(self, scene: Scene) -> HandDetection:
        """Returns the least uncertain view's detection. Live frames use joint states instead."""
        features = self.object_detector.extract_features(scene)
        detections = self.object_detector.detect_hand(
            features, compute_argmax(features.logits[:, 1:])
        )
        best_view = (detections.uncertainty + (detections.presence < 0)).argmin()
        return HandDetection(*(field[best_view] for field in detections))
