"""Variants that alter the 3D points or their reference frame."""

from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.ablations.baseline import BaselineVariant
from perception.datasets.feature_cache import EpisodeFeatures
from perception.geometry import make_pose, transform_points
from perception.policies.waypoint.keypoint_detector import KeypointDetector
from perception.policies.waypoint.training.examples import make_example
from perception.sim.camera_poses import place_cameras
from perception.sim.rendering import to_mujoco_camera_pose

_MAX_BASE_SHIFT = 0.5  # m along x and along y
_CAMERA_MOVE_TIME = 1.5  # seconds


class _PointTransformVariant(BaselineVariant):
    def apply_patches(self):
        original_method = KeypointDetector.compute_heatmap

        def compute_heatmap(detector, scene, embedding):
            return original_method(
                detector, scene._replace(points=self.transform_points(scene)), embedding
            )

        return patch.object(KeypointDetector, "compute_heatmap", compute_heatmap)


class TablePlaneVariant(_PointTransformVariant):
    """No depth: each point is the intersection of its camera ray with the table plane."""

    def transform_points(self, scene):
        camera_position = scene.viewpoint[:, None, None, :3]
        ray = scene.points - camera_position
        return camera_position - ray * camera_position[..., 2:] / ray[..., 2:].clamp(max=-0.05)


class PatchMeanVariant(_PointTransformVariant):
    def transform_points(self, scene):
        usable = scene.usable[..., None]
        mean = (scene.points * usable).sum(2, True) / usable.sum(2, True).clamp(min=1)
        return mean.expand_as(scene.points)


@dataclass(frozen=True)
class _TransformedFeatures(EpisodeFeatures):
    base: np.ndarray

    def read_views(self, views, field=None):
        records = super().read_views(views, field)
        if field is None:
            records["points"] = transform_points(self.base, records["points"].astype("f4"))
        return records


@dataclass
class RandomBaseFrameVariant(BaselineVariant):
    """Each training and evaluation episode has a random base frame."""

    degrees: float

    def train(self, config, examples, trainer, steps, output_directory):
        transformed = [
            self._transform_example(episode.features, self._sample_base_pose(seed))
            for seed, episode in enumerate(examples)
        ]
        super().train(config, transformed, trainer, steps, output_directory)

    def start_episode(self, episode, seed):
        super().start_episode(episode, seed)
        self.base = self._sample_base_pose(seed)

    def select_action(self, observation):
        frames = tuple(replace(f, pose=self.base @ f.pose) for f in observation.frames)
        end_effector = replace(observation.hand, pose=self.base @ observation.hand.pose)
        chunk = super().select_action(replace(observation, frames=frames, hand=end_effector))
        return chunk and replace(chunk, poses=np.linalg.inv(self.base) @ chunk.poses)

    def _sample_base_pose(self, seed):
        x, y, yaw_fraction = np.random.default_rng(seed).uniform(-1, 1, 3)
        rotation = Rotation.from_euler("z", yaw_fraction * self.degrees, degrees=True)
        return make_pose((_MAX_BASE_SHIFT * x, _MAX_BASE_SHIFT * y, 0), rotation)

    def _transform_example(self, features, base):
        end_effector_states, camera_positions = (
            features.hand_states.copy(),
            features.camera_positions.copy(),
        )
        poses = base[:3, :3] @ end_effector_states[:, :12].reshape(-1, 3, 4)
        poses[..., 3] += base[:3, 3]
        end_effector_states[:, :12], camera_positions[..., :3] = (
            poses.reshape(-1, 12),
            transform_points(base, camera_positions[..., :3]),
        )
        trajectory = replace(features.trajectory, poses=base @ features.trajectory.poses)
        updates = {
            "hand_states": end_effector_states,
            "camera_positions": camera_positions,
            "trajectory": trajectory,
            "base": base,
        }
        return make_example(_TransformedFeatures(**vars(features) | updates), features.instruction)


class MovedCameraVariant(BaselineVariant):
    """The camera jumps to an unseen view 147° away, and its extrinsics are updated."""

    needs_training = False

    def start_episode(self, episode, seed):
        super().start_episode(episode, seed)
        (self.name, camera), *_ = place_cameras(episode.rig, "unseen", seed + 3).cameras.items()
        self.pose, self.has_moved = camera.pose.pose, False

    def select_action(self, observation):
        if self.has_moved:
            frames = (replace(observation.frames[0], pose=self.pose),)
            observation = replace(observation, frames=frames)
        elif self.episode.task.elapsed >= _CAMERA_MOVE_TIME:
            camera = self.episode.task.world.model.camera(self.name)
            self.has_moved = True
            camera.pos, camera.quat = to_mujoco_camera_pose(self.pose)
        return super().select_action(observation)
