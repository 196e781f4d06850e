"""A hinged door, whose handle moves along an arc."""

from collections.abc import Iterator

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Array, make_pose, transform_points
from perception.sim import textures
from perception.sim.objects import SceneBuilder, SceneObject
from perception.sim.scene import GEOM, add_body, hsv_to_rgba
from perception.sim.tasks.base import ExpertWaypoint, Task

# In the cabinet's frame the closed door's centre is at x = y = 0, and it opens towards -x.
_DEPTH, _HALF_WIDTH, _HEIGHT, _HALF_THICKNESS = 0.1, 0.09, 0.085, 0.004
_HANDLE_RADIUS, _HANDLE_HEIGHT = 0.15, 0.07  # m from the hinge, and above the table
_GRASP_OFFSET = -0.045  # m along the door's x axis
_OPEN_THRESHOLD, _EXPERT_ANGLE, _MAX_ANGLE = np.radians([60, 72, 110])
_LEAD_ANGLE = np.radians(11)  # by which the expert's target is ahead of the door
_FRONT_REGION = np.array([[0.53, -0.16], [0.66, 0.16]])


class DoorTask(Task):
    """The hinge is on either side, and the door starts up to 10° ajar. Open is past 60°."""

    supports_gazebo = False

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        rng, spec = self.rng, builder.spec
        self._side = side = int(rng.choice([-1, 1]))  # +1: hinge at +y, and opening lowers the yaw
        # Biased against the opening direction, so that joint 7 can follow the whole arc.
        self._yaw = side * np.radians(rng.uniform(-15, 55))
        self._initial_angle = np.radians(rng.uniform(0, 10))
        front = (*rng.uniform(*_FRONT_REGION), 0)
        cabinet_pose = make_pose(front, Rotation.from_euler("z", self._yaw))
        for x, y, clearance in ((0.05, 0, 0.12), (-0.06, -0.06, 0.1), (-0.13, 0.06, 0.11)):
            centre = transform_points(cabinet_pose, np.array([x, side * y, 0]))
            builder.reserve_area(centre[:2], clearance)

        cabinet_material, door_material = (
            textures.add_material(
                spec, hsv_to_rgba(*rng.uniform((0, 0.3, 0.4), (1, 0.7, 0.9))), str(pattern)
            )
            for pattern in rng.choice(textures.PATTERNS, 2)
        )
        cabinet = add_body(spec, "cabinet", front, self._yaw)
        for half_size, position in _list_cabinet_panels():
            textures.add_textured_box(spec, cabinet, cabinet_material, half_size, position)
        ajar = Rotation.from_euler("z", -side * self._initial_angle).as_quat(scalar_first=True)
        door = cabinet.add_body(name="door", pos=(0, side * _HALF_WIDTH, 0), quat=ajar)
        limits = np.array([0, _MAX_ANGLE]) - self._initial_angle
        door.add_joint(
            name="door",
            type=mujoco.mjtJoint.mjJNT_HINGE,
            axis=(0, 0, -side),
            range=np.degrees(limits) if spec.compiler.degree else limits,
            frictionloss=0.1,
            damping=0.1,
            armature=0.002,
        )
        spec.add_exclude(bodyname1="cabinet", bodyname2="door")
        textures.add_textured_box(
            spec,
            door,
            door_material,
            (_HALF_THICKNESS, _HALF_WIDTH, _HEIGHT / 2 - 0.002),
            (0, -side * _HALF_WIDTH, _HEIGHT / 2 + 0.002),
        )
        door.add_geom(
            type=GEOM.mjGEOM_BOX,
            size=(0.03, 0.007, 0.012),
            pos=(-0.034, -side * _HANDLE_RADIUS, _HANDLE_HEIGHT),
            rgba=hsv_to_rgba(0, 0, rng.uniform(0.05, 0.25)),
            density=400,
        )
        return "door", []

    @property
    def angle(self) -> float:
        return float(self.world.data.joint("door").qpos[0] + self._initial_angle)

    def is_done(self) -> bool:
        return (
            self.angle > _OPEN_THRESHOLD
            and self.is_released_at_rest("door")
            and self.is_clear_of(self._compute_handle_waypoint(self.angle).position)
        )

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        yield self._compute_handle_waypoint(self.angle)
        while (angle := self.angle + _LEAD_ANGLE) < _EXPERT_ANGLE:
            yield self._compute_handle_waypoint(angle)._replace(straight=True, tolerance=np.inf)
        yield self._compute_handle_waypoint(_EXPERT_ANGLE)._replace(closed=False, straight=True)

    def _compute_handle_waypoint(self, angle: float) -> ExpertWaypoint:
        """Return the grasp of the handle when the door is open by `angle`."""
        yaw = self._yaw - self._side * angle
        offset = (_GRASP_OFFSET, -self._side * _HANDLE_RADIUS, _HANDLE_HEIGHT)
        position = self.world.data.body("door").xpos + Rotation.from_euler("z", yaw).apply(offset)
        return ExpertWaypoint(position, yaw, closed=True, tilt=(0, 0))


def _list_cabinet_panels() -> Iterator[tuple[Array, Array]]:
    """Yield the half-size and position of the top, back and side panels."""
    half_size = np.array([_DEPTH / 2, _HALF_WIDTH, _HEIGHT / 2])
    centre = half_size * (1, 0, 1) + (_HALF_THICKNESS, 0, 0)
    for axis, sign in ((2, 1), (0, 1), (1, 1), (1, -1)):
        inset = np.eye(3)[axis] * (half_size - _HALF_THICKNESS)
        yield half_size - inset, centre + sign * inset
