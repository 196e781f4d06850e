"""A goal image as the world model encodes it, without any robot state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from perception.engines.runtime import Runtime
from perception.errors import PerceptionError
from perception.geometry import Array
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.state_encoder import StateEncoder, StateEncoding, tokens_to_scene
from perception.policies.mpc.tracking import ObjectTracks
from perception.robots.franka import FRANKA_HAND
from perception.types import EndEffectorState, Frame, Observation
from perception.vision.config import EncoderConfig, MemoryConfig
from perception.vision.pipeline import VisionPipeline
from perception.vision.point_clouds import PointCloud
from perception.vision.scene import Scene
from perception.vision.tokens import Tokens

_PLACEHOLDER_HAND = EndEffectorState(
    np.eye(4), FRANKA_HAND.max_width, 0.0
)  # the vision stages only forward it
_GRASP_RADIUS = 0.015  # m from the fingertip midpoint, horizontally
_MAX_HAND_UNCERTAINTY = 0.03  # m; above it, the hand counts as not detected


@dataclass(frozen=True)
class Goal:
    # [5], an action with the probability of a closed gripper; None if not detected
    hand: Array | None
    objects: ObjectTracks
    scene: Scene
    latent: Tensor
    clouds: Sequence[PointCloud]  # against which the final scene is verified

    @property
    def has_grasped_object(self) -> bool:
        """Whether the detector found an object between closed fingers, and not just beside them."""
        if self.hand is None or self.hand[4] < 0.5:
            return False
        offsets = (
            self.objects.positions[self.objects.get_in_hand_mask(self.hand), :2] - self.hand[:2]
        )
        return bool((np.linalg.norm(offsets, axis=1) < _GRASP_RADIUS).any())


@cache
def _build_vision_pipeline(
    encoder: EncoderConfig, memory: MemoryConfig, camera_count: int
) -> VisionPipeline:
    """Separate from the live pipeline, whose thread and memory bank a goal must not affect."""
    return VisionPipeline(encoder, memory, camera_count, Runtime("pytorch", torch.device("cpu")))


def get_goal_vision_pipeline(model: WorldModel, camera_count: int) -> VisionPipeline:
    return _build_vision_pipeline(model.config.encoder, model.config.memory, camera_count)


def build_goal_from_frames(model: WorldModel, frames: Sequence[Frame]) -> Goal:
    """Raises PerceptionError if `frames` have no depth, or show neither hand nor object."""
    vision = get_goal_vision_pipeline(model, len(frames))
    goal = build_goal_from_tokens(model, vision(Observation(0, tuple(frames), _PLACEHOLDER_HAND)))
    clouds = [PointCloud.from_frame(frame) for frame in frames if frame.depth is not None]
    return replace(goal, clouds=clouds)


def build_goal_from_tokens(model: WorldModel, tokens: Tokens) -> Goal:
    network = model.network
    scene = Scene(*(field.cpu() for field in tokens_to_scene(tokens)))
    if not scene.usable.any():
        raise PerceptionError("the image has no depth")
    state_encoder = StateEncoder(network.object_detector, network.cape)
    encoding, hand_detection = (
        StateEncoding(*state_encoder(*scene)),
        state_encoder.detect_hand(scene),
    )
    objects, hand = ObjectTracks.from_detections(encoding.objects.numpy()), None
    if hand_detection.presence > 0 and hand_detection.uncertainty < _MAX_HAND_UNCERTAINTY:
        yaw = torch.atan2(hand_detection.double_yaw[1:], hand_detection.double_yaw[:1]) / 2
        hand = torch.cat([hand_detection.position, yaw, hand_detection.closed.sigmoid()]).numpy()
    elif not len(objects):
        raise PerceptionError("neither the hand nor an object was detected; check the camera pose")
    latent = network.cape.encode_state(encoding.context)[0]
    return Goal(hand, objects, scene, latent, PointCloud.list_from_tokens(tokens))
