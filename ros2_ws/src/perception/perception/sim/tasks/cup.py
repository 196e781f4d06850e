"""Tasks that rotate a cup about a horizontal axis."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Array, Pose, displace_pose, transform_points
from perception.sim import textures
from perception.sim.objects import CLUTTER_REGION, OBJECT_REGION, SHAPES, SceneBuilder, SceneObject
from perception.sim.scene import GEOM, add_body, hsv_to_rgba
from perception.sim.tasks.base import ExpertWaypoint, Task

_CUP_RADIUS, _, _CUP_HALF_HEIGHT = SHAPES["cup"].half_size
_GRASP_POINT = np.array([0, 0, _CUP_HALF_HEIGHT - 0.014])  # in the cup's frame; the palm is clear
_MAX_STANDING_TILT = np.radians(5)
_RELEASE_HEIGHT = 0.003  # m
# Large tilts are made along y. Along x they exceed the reach, or approach a wrist singularity.
_LATERAL_YAW = np.pi / 2

_BOWL_RADII, _BOWL_HALF_HEIGHT = (0.05, 0.075), 0.02
_MIN_POUR_TILT, _EXPERT_POUR_TILT = np.radians([60, 78])
_MAX_POUR_HEIGHT = 0.2  # m of the cup's lip above the table
# The expert always pours towards +y. It grasps with the wrist on the other side, so that the hand
# stays clear of the cup's opening and within 45° of vertical.
_POUR_GRASP_PITCH = np.radians(-35)
_POUR_OFFSET, _SET_DOWN_OFFSET = (
    np.array([0, -0.02, 0.1]),
    np.array([0, -0.125, 0]),
)  # from the bowl
_WRIST_OFFSET = np.array([0, -0.08])  # from a grasped cup to the area under the tilted hand

_UPRIGHT_GRASP_PITCHES = np.radians([16, 30])  # with the opening towards the base, and otherwise
_MIN_GRASP_YAW = np.radians(-30)  # grasps span 180° from here, within joint 7's range
_UPRIGHT_REGION = OBJECT_REGION + [[0.1, 0], [0, 0]]  # nearer, an inward tilt is singular
_UPRIGHT_WRIST_DISTANCE = 0.18  # m from the standing cup to the wrist
_UPRIGHT_HEIGHT = 0.09  # m of the TCP while the cup rotates


class _CupTask(Task):
    supports_gazebo = False
    cup: SceneObject

    @property
    def cup_pose(self) -> Pose:
        return self.world.get_body_pose(self.cup.body)

    @property
    def cup_tilt(self) -> float:
        """The angle between the cup's axis and the vertical."""
        return float(np.arccos(self.cup_pose[2, 2].clip(-1, 1)))

    def is_done(self) -> bool:
        """Return whether the cup stands on the table with its opening up, released."""
        return bool(
            self.cup_tilt < _MAX_STANDING_TILT
            and self.cup_pose[2, 3] < _CUP_HALF_HEIGHT + 0.002
            and self.is_released_at_rest(self.cup.body)
        )

    def _compute_standing_pose(self, xy: Array, height: float = _RELEASE_HEIGHT) -> Pose:
        """Return the TCP pose at which the held cup is vertical, `height` above `xy`."""
        cup = self.cup_pose
        rotation = Rotation.align_vectors([(0, 0, 1)], [cup[:3, 2]])[0]
        translation = np.array([*xy, _CUP_HALF_HEIGHT + height]) - cup[:3, 3]
        target = displace_pose(cup, translation, rotation.as_rotvec())
        return self.compute_hand_pose(self.cup.body, target)


class PourTask(_CupTask):
    """The contents leave the cup when it first tilts by 60°, and must land in the bowl.

    A second cup differs only in texture, and must keep its contents.
    """

    time_limit = 25.0

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        rng, spec = self.rng, builder.spec
        (color,), patterns = self.sample_colors(1), self.sample_patterns(2)
        centre = builder.sample_free_position(0.11, OBJECT_REGION + [[0.02, 0.04], [0, 0]])
        builder.reserve_area(centre + _SET_DOWN_OFFSET[:2], 0.07)
        bowl = add_body(spec, "bowl", (*centre, _BOWL_HALF_HEIGHT), 0)
        bowl_color = hsv_to_rgba(*rng.uniform((0, 0, 0.5), (1, 0.3, 0.9)))
        material = textures.add_material(spec, bowl_color, str(rng.choice(textures.PATTERNS)))
        textures.add_vessel_mesh(spec, bowl, material, _BOWL_RADII, _BOWL_HALF_HEIGHT)
        textures.add_vessel_collision(bowl, _BOWL_RADII, _BOWL_HALF_HEIGHT)
        _add_contents(bowl, sum(_BOWL_RADII) / 2 - 0.003, 0, is_visible=False)

        self.cup = builder.add_object(color, "cup", pattern=patterns[0])
        for position in (spec.body(self.cup.body).pos[:2], centre + _SET_DOWN_OFFSET[:2]):
            builder.reserve_area(position + _WRIST_OFFSET, 0.06)
        self.other_cup = builder.add_object(color, "cup", pattern=patterns[1])
        self._full_cups = {self.cup.body, self.other_cup.body}
        for body in sorted(self._full_cups):
            _add_contents(spec.body(body), _CUP_RADIUS - 0.003, _CUP_HALF_HEIGHT - 0.012)
        self._is_poured = False
        return "pour", [self.cup]

    def update_scene(self) -> None:
        for body in sorted(self._full_cups):
            pose = self.world.get_body_pose(body)
            if pose[2, 2] <= np.cos(_MIN_POUR_TILT):
                self._full_cups.remove(body)
                self.world.hide_decal(f"contents of {body}")
                if self._is_lip_over_bowl(pose):
                    self.world.show_decal("contents of bowl")
                    self._is_poured |= body == self.cup.body

    def is_done(self) -> bool:
        return self._is_poured and self.other_cup.body in self._full_cups and super().is_done()

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        grasp_position, bowl = transform_points(self.cup_pose, _GRASP_POINT), self._bowl_position
        yaw = _LATERAL_YAW + (rng.normal(0, 0.1) if rng else 0)
        yield ExpertWaypoint(grasp_position, yaw, closed=True, tilt=(0, _POUR_GRASP_PITCH))
        level = ExpertWaypoint(
            bowl + _POUR_OFFSET, yaw, closed=True, tilt=(0, _POUR_GRASP_PITCH), tolerance=0.02
        )
        yield level
        pitch = _POUR_GRASP_PITCH + _EXPERT_POUR_TILT
        yield level._replace(straight=True, tilt=(0, pitch), tolerance=0.012)
        yield level._replace(straight=True, tolerance=0.04)
        set_down_pose = self._compute_standing_pose((bowl + _SET_DOWN_OFFSET)[:2])
        yield ExpertWaypoint.from_pose(set_down_pose, closed=False)

    @property
    def _bowl_position(self) -> Array:
        return np.array(self.world.data.body("bowl").xpos)

    def _is_lip_over_bowl(self, cup_pose: Pose) -> bool:
        """The lip is the lowest point of the cup's rim."""
        downhill = -cup_pose[2, :2] / (np.linalg.norm(cup_pose[2, :2]) + 1e-9)
        lip = transform_points(cup_pose, np.array([*_CUP_RADIUS * downhill, _CUP_HALF_HEIGHT]))
        distance = np.linalg.norm((lip - self._bowl_position)[:2])
        return bool(distance < _BOWL_RADII[1] - 0.005 and lip[2] < _MAX_POUR_HEIGHT)


def _add_contents(body: Any, radius: float, height: float, is_visible: bool = True) -> None:
    """Add a visual-only disc of coffee, so that images show whether the cup was poured."""
    body.add_geom(
        name=f"contents of {body.name}",
        type=GEOM.mjGEOM_CYLINDER,
        size=(radius, 0.001, 0),
        pos=(0, 0, height),
        rgba=(0.25, 0.13, 0.05, float(is_visible)),
        contype=0,
        conaffinity=0,
        density=0,
    )


class UprightTask(_CupTask):
    """A cup lies on its side, at any yaw. A standing cylinder differs from it only in shape."""

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        (color,), (pattern,) = self.sample_colors(1), self.sample_patterns(1)
        self.cup = builder.add_object(color, "cup", _UPRIGHT_REGION, pattern, clearance=0.12)
        body = builder.spec.body(self.cup.body)
        lying = Rotation.from_quat(body.quat, scalar_first=True) * Rotation.from_euler(
            "y", np.pi / 2
        )
        body.pos[2], body.quat = _CUP_RADIUS, lying.as_quat(scalar_first=True)
        wrist_side = -_compute_grasp_axes(lying.apply((0, 0, 1)))[1]
        builder.reserve_area(body.pos[:2] + (0, wrist_side * _UPRIGHT_WRIST_DISTANCE), 0.08)
        builder.add_object(color, "cylinder", CLUTTER_REGION, pattern)
        return "upright", [self.cup]

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        """Grasp with the wrist towards the opening, turn the cup along y, and pitch by 90°."""
        yaw, sign = _compute_grasp_axes(self.cup_pose[:3, 2])
        position = transform_points(self.cup_pose, _GRASP_POINT)
        # Tilting at the start pose could swing the wrist across joint 1's axis.
        yield ExpertWaypoint(position + (0, 0, 0.1), yaw, closed=False, tilt=(0, 0), tolerance=0.16)
        pitch = sign * float(np.interp(self.cup_pose[0, 2], (-1, 0), _UPRIGHT_GRASP_PITCHES))
        raised = np.array([*position[:2], _UPRIGHT_HEIGHT])
        grasp = ExpertWaypoint(position, yaw, closed=True, tilt=(0, pitch))
        # Near the wrist singularity a fast descent deviates sideways, so align above the cup first.
        yield grasp._replace(position=position + (0, 0, 0.045), closed=False, tolerance=0.008)
        yield grasp._replace(straight=True)
        lift = ExpertWaypoint(raised, _LATERAL_YAW, True, True, (0, pitch), tolerance=0.04)
        yield lift
        yield lift._replace(tilt=(0, pitch - sign * np.pi / 2), tolerance=0.015)
        standing_pose = self._compute_standing_pose(position[:2])
        yield ExpertWaypoint.from_pose(standing_pose, closed=False, straight=True)


def _compute_grasp_axes(cup_axis: Array) -> tuple[float, float]:
    """Return the hand's yaw along a lying cup, and +1 or -1 as that yaw points to its opening."""
    heading = np.arctan2(cup_axis[1], cup_axis[0])
    yaw = (heading - _MIN_GRASP_YAW) % np.pi + _MIN_GRASP_YAW
    return yaw, np.sign(np.cos(heading - yaw))
