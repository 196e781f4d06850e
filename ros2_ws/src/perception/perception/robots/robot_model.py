"""The description of an arm with its gripper: joints, limits, kinematics and shape, in SI units.

The arm is a serial chain of revolute joints. Its parts are the base (0), one link for each joint,
and the gripper's body (`hand_part_index`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perception.geometry import Array, Pose, compute_rotation_vector, make_pose
from perception.robots.gripper_model import GripperModel
from perception.robots.shapes import PartShape

# The frames that move with the last joint: its link, the flange, the gripper's origin and the TCP.
WRIST_LINKS = ("link7", "link8", "hand", "hand_tcp")


@dataclass(frozen=True)
class JointLimits:
    lower: Array
    upper: Array
    velocity: Array
    acceleration: Array
    jerk: Array
    # Rows k, o, lower and upper bound: at s from a bound, speed towards it is below √(k·s) - o.
    velocity_taper: Array | None = None

    def compute_max_speed(self, q: Array, direction: Array) -> Array:
        """Each joint's speed limit at `q`, when moving with the sign of `direction`."""
        if self.velocity_taper is None:
            return np.broadcast_to(self.velocity, q.shape)
        k, o, lower, upper = self.velocity_taper
        margin = np.where(direction > 0, upper - q, q - lower).clip(min=0)
        return np.asarray(np.clip(np.sqrt(k * margin) - o, 0, self.velocity))


class CollisionGroups(NamedTuple):
    """Part indices. Parts that are closer in the chain than these pairs cannot collide."""

    fixed_part_count: int  # the first parts never leave their own volume, and may touch the table
    base_parts: tuple[int, ...]  # checked against `wrist_parts`
    wrist_parts: tuple[int, ...]
    forearm_parts: tuple[int, ...]  # checked against the fingers and the tool
    # Below this angle of this joint the hand can hit the link before it, which the spheres miss.
    wrist_joint_index: int
    min_wrist_angle: float


@dataclass(frozen=True, eq=False, kw_only=True)
class RobotModel:
    name: str  # the rig's `robot`
    joint_names: tuple[str, ...]  # each follows the arm's name prefix
    limits: JointLimits
    home: Array
    joint_origins: Pose  # [J, 4, 4]: each link in its parent at angle 0; it rotates about its z
    flange_pose: Pose  # in the last link
    max_reach: float  # m from `shoulder_position`, with a gripper and a tool
    collision_groups: CollisionGroups
    load_link_shapes: Callable[[], Sequence[PartShape]]  # the base first; called on first use
    gripper: GripperModel

    @property
    def joint_count(self) -> int:
        return len(self.joint_names)

    @property
    def hand_part_index(self) -> int:
        return self.joint_count + 1

    @property
    def shoulder_position(self) -> Array:
        return self.joint_origins[0, :3, 3]

    def get_joint_names(self, prefix: str) -> list[str]:
        return [prefix + name for name in self.joint_names]

    def compute_link_poses(self, q: Array) -> Pose:
        """The moving links in the base frame, [..., J, 4, 4], for joint angles [..., J]."""
        origins, cos, sin = self.joint_origins, np.cos(q)[..., None], np.sin(q)[..., None]
        poses = np.broadcast_to(origins, (*q.shape, 4, 4)).copy()
        poses[..., 0] = origins[..., 0] * cos + origins[..., 1] * sin
        poses[..., 1] = origins[..., 1] * cos - origins[..., 0] * sin
        for joint in range(1, len(origins)):
            poses[..., joint, :, :] = poses[..., joint - 1, :, :] @ poses[..., joint, :, :]
        return poses

    def forward_kinematics(self, q: Array, link: str = "hand_tcp") -> Pose:
        """The pose of one of `WRIST_LINKS` in the base frame."""
        return np.asarray(self.compute_link_poses(q)[..., -1, :, :] @ self._wrist_poses[link])

    def compute_jacobian(self, q: Array) -> tuple[Pose, Array]:
        """The TCP's pose and its [..., 6, J] Jacobian, linear rows first."""
        links = self.compute_link_poses(q)
        tcp = links[..., -1, :, :] @ self._wrist_poses["hand_tcp"]
        axes, lever_arms = links[..., :3, 2], tcp[..., None, :3, 3] - links[..., :3, 3]
        return tcp, np.concatenate([np.cross(axes, lever_arms), axes], axis=-1).swapaxes(-1, -2)

    def inverse_kinematics(
        self, target: Pose, seed: Array, iterations: int = 3, joint_margin: float = 0.0
    ) -> Array:
        """Joint angles near `seed`, `joint_margin` inside the limits, that bring the TCP closest
        to `target`.

        Damped least squares: near a singularity a pose error remains, and joint speeds stay low.
        The redundant degree of freedom moves towards `home`.
        """
        q, lower, upper = seed, self.limits.lower + joint_margin, self.limits.upper - joint_margin
        for _ in range(iterations):
            tcp, J = self.compute_jacobian(q)
            error = np.concatenate(
                [target[:3, 3] - tcp[:3, 3], compute_rotation_vector(tcp, target)]
            )
            # The null-space step scales with the error, so the elbow is still when the hand is.
            null_space_step = min(0.05, float(np.linalg.norm(error))) * (self.home - q)
            step = (
                J.T @ np.linalg.solve(J @ J.T + 1e-3 * np.eye(6), error - J @ null_space_step)
                + null_space_step
            )
            q = np.clip(q + step, lower, upper)
        return q

    def compute_part_poses(self, q: Array) -> Pose:
        """[..., J + 2, 4, 4] in the base frame."""
        links = self.compute_link_poses(q)
        base = np.broadcast_to(np.eye(4), links[..., :1, :, :].shape)
        hand = links[..., -1:, :, :] @ self._wrist_poses["hand"]
        return np.concatenate([base, links, hand], axis=-3)

    def get_collision_spheres(self) -> tuple[Array, Array]:
        """[S, 4] centres and radii, each in its part's frame, and [S] parts."""
        return self._shape_tables["spheres"]

    def get_hull_samples(self) -> tuple[Array, Array]:
        """[P, 6] points and outward normals, each in its part's frame, and [P] parts."""
        return self._shape_tables["hulls"]

    def compute_sphere_centres(self, q: Array) -> Array:
        """[S, 3] in the base frame."""
        rows, parts = self.get_collision_spheres()
        poses = self.compute_part_poses(q)[parts]
        return np.asarray((poses[:, :3, :3] @ rows[:, :3, None])[..., 0] + poses[:, :3, 3])

    def compute_surface_points(
        self, q: Array, uses_hulls: bool, stride: int = 1
    ) -> tuple[Array, Array]:
        """Points and outward normals in the base frame, 6 mm apart. The simulator renders hulls."""
        rows, parts = (
            x[::stride] for x in self._shape_tables["hulls" if uses_hulls else "detailed"]
        )
        pieces = np.split(rows, np.searchsorted(parts, np.arange(1, self.hand_part_index + 1)))
        pairs = list(zip(pieces, self.compute_part_poses(q), strict=True))
        points = [piece[:, :3] @ pose[:3, :3].T + pose[:3, 3] for piece, pose in pairs]
        normals = [piece[:, 3:] @ pose[:3, :3].T for piece, pose in pairs]
        return np.concatenate(points), np.concatenate(normals)

    @cached_property
    def _wrist_poses(self) -> dict[str, Pose]:
        """Each of `WRIST_LINKS` in the last link."""
        hand = self.flange_pose @ self.gripper.mount_pose
        tcp = hand @ make_pose((0, 0, self.gripper.tcp_offset))
        return dict(zip(WRIST_LINKS, (np.eye(4), self.flange_pose, hand, tcp), strict=True))

    @cached_property
    def _shape_tables(self) -> dict[str, tuple[Array, Array]]:
        """For each field of `PartShape`: the rows of all parts, and each row's part index."""
        shapes = [*self.load_link_shapes(), self.gripper.load_body_shape()]
        return {
            name: (np.concatenate(rows), np.repeat(np.arange(len(rows)), [len(x) for x in rows]))
            for name, *rows in zip(PartShape._fields, *shapes, strict=True)
        }
