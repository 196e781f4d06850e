"""Poses of the simulated cameras."""

from collections.abc import Iterator

import numpy as np

from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import CameraConfig, Rig
from perception.geometry import Pose, displace_pose, make_look_at_pose

# Degrees around the table's centre, 0 being in front of the robot. The two sets alternate over
# 270°, and stay at least 16° apart with their jitter.
_AZIMUTHS = np.linspace(-135, 135, 12)
AZIMUTHS = {"seen": _AZIMUTHS[0::2], "unseen": _AZIMUTHS[1::2]}
_CENTRE = np.array([0.5, 0, 0.02])
_TRANSLATION_STD, _ROTATION_STD = 0.0015, 0.0015  # m and rad per axis: 3.3 mm in total at the table


def place_cameras(rig: Rig, views: str, seed: int, count: int = 1) -> Rig:
    """Return the rig with its first camera moved, a second on the wrist and a third opposite.

    Args:
        views: `seen` or `unseen`, or the azimuth in degrees of one fixed camera.
    """
    rng = np.random.default_rng([seed, 1])
    name, first_camera = next(iter(rig.cameras.items()))
    cameras = {
        name: first_camera.model_copy(
            update={"pose": ExtrinsicsConfig.from_pose(_sample_camera_pose(views, seed, rng))}
        )
    }
    wrist_pose = make_look_at_pose((0.07, 0, 0.02), (0.02, 0, 0.22))
    for name, extrinsics in [
        ("wrist", ExtrinsicsConfig.from_pose(wrist_pose).model_copy(update={"parent": "fr3_hand"})),
        (
            "side",
            ExtrinsicsConfig.from_pose(
                _sample_camera_pose(views, seed + 3, rng, azimuth_offset=120)
            ),
        ),
    ][: count - 1]:
        cameras[name] = CameraConfig(
            color=f"{name}/color/image", depth=f"{name}/depth/image", pose=extrinsics
        )
    return rig.model_copy(update={"cameras": cameras})


def add_calibration_error(rig: Rig, seed: int) -> Rig:
    """Return the rig with the true camera poses: those of `rig` plus a calibration error."""
    rng, cameras = np.random.default_rng([seed, 4]), {}
    for name, camera in rig.cameras.items():
        assert camera.pose is not None
        extrinsics = ExtrinsicsConfig.from_pose(_perturb_pose(camera.pose.pose, rng))
        extrinsics = extrinsics.model_copy(update={"parent": camera.pose.parent})
        cameras[name] = camera.model_copy(update={"pose": extrinsics})
    return rig.model_copy(update={"cameras": cameras})


def sample_other_camera_poses(seed: int) -> Iterator[tuple[Pose, Pose]]:
    """Yield (calibrated, true) poses for the five unseen views other than the seed's own."""
    rng = np.random.default_rng([seed, 5])
    for offset in 1 + rng.permutation(5):
        pose = _sample_camera_pose("unseen", seed + offset, rng)
        yield pose, _perturb_pose(pose, rng)


def _perturb_pose(pose: Pose, rng: np.random.Generator) -> Pose:
    return displace_pose(pose, *rng.normal(0, [[_TRANSLATION_STD], [_ROTATION_STD]], (2, 3)))


def _sample_camera_pose(
    views: str, index: int, rng: np.random.Generator, azimuth_offset: float = 0
) -> Pose:
    if views in AZIMUTHS:
        azimuth = AZIMUTHS[views][index % 6] + rng.uniform(-4, 4)
        elevation, distance = rng.uniform(35, 55), rng.uniform(0.85, 1.05)
        target = _CENTRE + rng.uniform(-0.03, 0.03, 3)
    else:
        azimuth = float(views) - np.copysign(azimuth_offset, float(views))
        elevation, distance, target = 45, 0.95, _CENTRE
    yaw, pitch = np.radians([azimuth, elevation])
    direction = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)])
    return make_look_at_pose(_CENTRE + distance * direction, target)
