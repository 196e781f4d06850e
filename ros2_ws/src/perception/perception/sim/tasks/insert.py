"""Horizontal peg insertion."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Pose, make_pose
from perception.sim import textures
from perception.sim.objects import SHAPES, SceneBuilder, SceneObject
from perception.sim.scene import add_body, hsv_to_rgba
from perception.sim.tasks.base import ExpertWaypoint, Task

_PEG_HALF_LENGTH, _PEG_HALF_WIDTH, _ = SHAPES["peg"].half_size
_HOLE_HALF_WIDTH = _PEG_HALF_WIDTH + 0.003
# The socket's frame is at the centre of the hole's entrance, and x points into the hole.
_DEPTH, _HALF_WIDTH, _TOP_THICKNESS = 0.06, 0.05, 0.008
_HOLE_HEIGHTS = (0.035, 0.06)  # m above the table
_MIN_DEPTH, _EXPERT_DEPTH, _STANDOFF = 0.03, 0.04, 0.02  # m of the peg's tip from the entrance
_ENTRANCE_REGION = np.array([[0.48, -0.2], [0.68, 0.2]])


class InsertTask(Task):
    """A square peg goes 3 cm into a horizontal hole that is 3 mm wider on each side.

    The socket's yaw is up to ±75°. A second peg differs only in texture.
    """

    supports_gazebo, time_limit = False, 25.0

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        rng, spec = self.rng, builder.spec
        entrance, height = rng.uniform(*_ENTRANCE_REGION), rng.uniform(*_HOLE_HEIGHTS)
        yaw = np.radians(rng.uniform(-75, 75))
        for offset, clearance in ((0.03, 0.07), (-0.04, 0.07), (-0.11, 0.07)):
            builder.reserve_area(entrance + offset * np.r_[np.cos(yaw), np.sin(yaw)], clearance)
        socket = add_body(spec, "socket", (*entrance, height), yaw)
        socket_color = hsv_to_rgba(*rng.uniform((0.05, 0.3, 0.4), (0.11, 0.7, 0.9)))
        material = textures.add_material(spec, socket_color, str(rng.choice(textures.PATTERNS)))
        hole, outer = _HOLE_HALF_WIDTH, _HALF_WIDTH
        for y_range, z_range in (
            ((-outer, outer), (-height, -hole)),
            ((-outer, outer), (hole, hole + _TOP_THICKNESS)),
            ((-outer, -hole), (-hole, hole)),
            ((hole, outer), (-hole, hole)),
        ):
            bounds = np.array([(0, _DEPTH), y_range, z_range])
            textures.add_textured_box(spec, socket, material, np.ptp(bounds, 1) / 2, bounds.mean(1))
        (color,) = self.sample_colors(1)
        self.peg, self.other_peg = (
            builder.add_object(color, "peg", pattern=pattern) for pattern in self.sample_patterns(2)
        )
        return "insert", [self.peg]

    def is_done(self) -> bool:
        peg = self._get_peg_in_socket_frame()
        tip = peg[:3, 3] + _PEG_HALF_LENGTH * np.sign(peg[0, 0]) * peg[:3, 0]
        return bool(
            tip[0] >= _MIN_DEPTH
            and peg[0, 3] < _DEPTH
            and np.abs(tip[1:]).max() < _HOLE_HALF_WIDTH
            and self.is_released_at_rest(self.peg.body)
        )

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        yield self.compute_grasp(self.peg, rng)._replace(tilt=(0, 0))
        standoff = self._compute_aligned_pose(-_STANDOFF)
        yield ExpertWaypoint.from_pose(standoff, closed=True, tolerance=0.008)
        for depth, closed in ((-_STANDOFF / 2, True), (_EXPERT_DEPTH, False)):
            pose = self._compute_aligned_pose(depth)
            yield ExpertWaypoint.from_pose(pose, closed, straight=True, tolerance=0.002)

    def _get_peg_in_socket_frame(self) -> Pose:
        socket, peg = map(self.world.get_body_pose, ("socket", self.peg.body))
        return np.linalg.inv(socket) @ peg

    def _compute_aligned_pose(self, depth: float) -> Pose:
        """Return the TCP pose that puts the held peg on the hole's axis, with its tip at `depth`.

        The end of the peg that points along the hand's x axis goes in.
        """
        is_reversed = (
            self.world.get_body_pose(self.peg.body)[:3, 0] @ self.world.hand_pose[:3, 0] < 0
        )
        peg = make_pose(
            (depth - _PEG_HALF_LENGTH, 0, 0), Rotation.from_euler("z", np.pi * is_reversed)
        )
        return self.compute_hand_pose(self.peg.body, self.world.get_body_pose("socket") @ peg)
