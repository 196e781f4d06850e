"""Augmentation of training batches. B is the batch."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional as F

from perception.policies.dense.keypoints import Keypoints, LocalPoints
from perception.vision.config import EncoderConfig
from perception.vision.scene import Scene

_CHANNEL_DROPOUT, _FEATURE_DROPOUT = 0.4, 0.2
_GAIN_JITTER, _CHANNEL_GAIN_JITTER = 0.2, 0.08


class RigidTransform(NamedTuple):
    rotation: Tensor  # [B, 3, 3]
    translation: Tensor  # [B, 3]

    @classmethod
    def sample_planar(
        cls, pivots: Tensor, max_yaw: float, max_shift: float, rng: np.random.Generator
    ) -> "RigidTransform":
        """A yaw about each of `pivots` [B, 3], and a horizontal shift."""
        yaws = rng.uniform(-max_yaw, max_yaw, (len(pivots), 1))
        rotation = torch.from_numpy(Rotation.from_euler("z", yaws).as_matrix()).to(pivots)
        shift = torch.from_numpy(rng.uniform(-1, 1, pivots.shape) * (max_shift, max_shift, 0))
        return cls(rotation, pivots - (rotation @ pivots[..., None])[..., 0] + shift.to(pivots))

    def invert(self) -> "RigidTransform":
        return RigidTransform(self.rotation.mT, -(self.translation[:, None] @ self.rotation)[:, 0])

    def rotate_vectors(self, vectors: Tensor) -> Tensor:
        """[B, ..., 3]."""
        return (vectors.reshape(len(vectors), -1, 3) @ self.rotation.mT).view(vectors.shape)

    def transform_points(self, points: Tensor) -> Tensor:
        translation = self.translation.view(len(points), *[1] * (points.ndim - 2), 3)
        return self.rotate_vectors(points) + translation

    def transform_hands(self, hands: Tensor) -> Tensor:
        """[B, ..., fields] hand vectors."""
        columns = hands[..., :12].unflatten(-1, (3, 4)).mT
        axes, position = columns[..., :3, :], columns[..., 3:, :]
        columns = torch.cat([self.rotate_vectors(axes), self.transform_points(position)], dim=-2)
        return torch.cat([columns.mT.flatten(-2), hands[..., 12:]], dim=-1)

    def transform_scene(self, scene: Scene) -> Scene:
        camera = self.transform_points(scene.viewpoint[:, :3])
        return scene._replace(
            points=self.transform_points(scene.points) * scene.usable[..., None],
            viewpoint=torch.cat([camera, scene.viewpoint[:, 3:]], dim=1),
        )

    def transform_keypoints(self, keypoints: Keypoints) -> Keypoints:
        return keypoints._replace(
            position=self.transform_points(keypoints.position),
            y_axis=self.rotate_vectors(keypoints.y_axis),
            z_axis=self.rotate_vectors(keypoints.z_axis),
        )

    def transform_local_points(self, local: LocalPoints) -> LocalPoints:
        return local._replace(position=self.transform_points(local.position))


def augment_appearance(scene: Scene, feature_mean: Tensor, encoder: EncoderConfig) -> Scene:
    """Feature dropout, colour jitter, and mirrored images. Each point keeps its 3D position."""
    count, colors = len(scene.features), scene.colors
    scales = F.dropout(colors.new_ones(count, 1, len(feature_mean)), _CHANNEL_DROPOUT)
    scales = scales * (torch.rand_like(scales[..., :1]) > _FEATURE_DROPOUT)
    noise = 2 * torch.rand_like(colors[:, :2, :1]) - 1
    gains = 1 + _GAIN_JITTER * noise[:, :1, :, :1] + _CHANNEL_GAIN_JITTER * noise[:, 1:]
    features, half = torch.lerp(feature_mean, scene.features, scales), count // 2
    features[half:] = features[half:].unflatten(1, (encoder.rows, -1)).flip(2).flatten(1, 2)

    def mirror_second_half(values: Tensor) -> Tensor:
        shape = (count - half, encoder.rows, encoder.columns, encoder.grid, encoder.grid, -1)
        return torch.cat(
            [values[:half], values[half:].reshape(shape).flip(2, 4).view_as(values[half:])]
        )

    points, usable, colors = map(mirror_second_half, (scene.points, scene.usable, colors * gains))
    return Scene(features, points, usable, colors.clamp(max=1), scene.viewpoint)


def displace_hands(hands: Tensor, translations: Tensor, rotation_vectors: Tensor) -> Tensor:
    """Moves hand vectors [..., fields], and rotates each about its own origin."""
    rotations = Rotation.from_rotvec(rotation_vectors.cpu().flatten(0, -2).numpy()).as_matrix()
    pose = hands[..., :12].unflatten(-1, (3, 4))
    axes = torch.from_numpy(rotations).to(hands).view(*rotation_vectors.shape, 3) @ pose[..., :3]
    pose = torch.cat([axes, pose[..., 3:] + translations[..., None]], dim=-1)
    return torch.cat([pose.flatten(-2), hands[..., 12:]], dim=-1)
