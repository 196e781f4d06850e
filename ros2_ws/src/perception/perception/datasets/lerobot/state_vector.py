"""The layout of `observation.state` and `action` in an exported data set."""

import numpy as np

from perception.geometry import Array, Pose, make_pose

# The position, the first two columns of the rotation matrix, and the gripper's width.
POSE_NAMES = ("tcp.x", "tcp.y", "tcp.z", *(f"tcp.r{number}" for number in range(1, 7)))
STATE_NAMES = (*POSE_NAMES, "gripper.width")


def encode_states(poses: Pose, widths: float | Array) -> Array:
    """[..., 10] float32, from [..., 4, 4] poses and [...] widths."""
    columns = [poses[..., :3, 3], poses[..., :3, 0], poses[..., :3, 1]]
    return np.concatenate([*columns, np.asarray(widths)[..., None]], axis=-1, dtype=np.float32)


def decode_states(vectors: Array) -> tuple[Pose, Array]:
    """Poses and widths. See `orthonormalize_columns` for the rotations."""
    poses = make_pose(vectors[..., :3])
    poses[..., :3, :3] = orthonormalize_columns(vectors[..., 3:9])
    return poses, vectors[..., 9].astype(float)


def orthonormalize_columns(columns: Array) -> Array:
    """Rotation matrices from [..., 6], by Gram-Schmidt. Zero or parallel columns give NaN."""
    x, y = np.split(columns.astype(float), 2, axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        x = x / np.linalg.norm(x, axis=-1, keepdims=True)
        z = np.cross(x, y)
        z /= np.linalg.norm(z, axis=-1, keepdims=True)
    return np.stack([x, np.cross(z, x), z], axis=-1)
