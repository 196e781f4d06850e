"""A drawer whose handle needs the wrist to be aligned with it."""

from collections.abc import Iterator

import mujoco
import numpy as np

from perception.geometry import Array
from perception.sim.objects import SceneBuilder, SceneObject
from perception.sim.scene import GEOM, add_body, hsv_to_rgba
from perception.sim.tasks.base import ExpertWaypoint, Task

# In the cabinet's frame the drawer's front is at x = 0, and it opens towards -x.
_DEPTH, _HALF_WIDTH, _HEIGHT = 0.16, 0.08, 0.07
_GRASP_POINT = np.array([-0.045, 0, 0.05])
_TRAVEL, _PULL_DISTANCE = 0.135, 0.115
_PUSH_OVERSHOOT = 0.009  # m past the closed position, as in human demonstrations
_OPEN_THRESHOLD, _CLOSED_THRESHOLD = 0.09, 0.01
_FRONT_REGION = np.array([[0.52, -0.16], [0.64, 0.16]])


class DrawerTask(Task):
    """The cabinet's yaw is ±30° to ±75°. Open is 9 cm or more, and closed 1 cm or less."""

    supports_gazebo = False

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        rng = self.rng
        self._should_open = self.has_fixed_wording or rng.random() < 0.5
        self._yaw = rng.choice([-1, 1]) * np.radians(rng.uniform(30, 75))
        self._inward = np.array([np.cos(self._yaw), np.sin(self._yaw), 0])
        self._initial_opening = (
            rng.uniform(0, 0.03) if self._should_open else rng.uniform(0.07, 0.115)
        )
        front = rng.uniform(*_FRONT_REGION)
        for offset, clearance in ((0.08, 0.12), (-0.05, 0.09), (-0.15, 0.08)):
            builder.reserve_area(front + offset * self._inward[:2], clearance)

        cabinet_color = hsv_to_rgba(*rng.uniform((0.05, 0.3, 0.4), (0.11, 0.7, 0.9)))
        cabinet = add_body(builder.spec, "cabinet", (*front, 0), self._yaw)
        half_size = np.array([_DEPTH / 2, _HALF_WIDTH, _HEIGHT / 2])
        cabinet.add_geom(
            type=GEOM.mjGEOM_BOX, size=half_size, pos=half_size * (1, 0, 1), rgba=cabinet_color
        )
        drawer = cabinet.add_body(name="drawer", pos=(-self._initial_opening, 0, 0))
        drawer.add_joint(
            name="drawer",
            type=mujoco.mjtJoint.mjJNT_SLIDE,
            axis=(-1, 0, 0),
            range=(-self._initial_opening, _TRAVEL - self._initial_opening),
            frictionloss=2,
            damping=10,
        )
        builder.spec.add_exclude(bodyname1="cabinet", bodyname2="drawer")
        drawer_color = hsv_to_rgba(*rng.uniform((0.05, 0.05, 0.7), (0.15, 0.35, 1)))
        for size, position, rgba in [
            ((0.072, 0.07, 0.003), (0.074, 0, 0.01), drawer_color),
            ((0.072, 0.003, 0.026), (0.074, 0.07, 0.034), drawer_color),
            ((0.072, 0.003, 0.026), (0.074, -0.07, 0.034), drawer_color),
            ((0.004, 0.078, 0.031), (-0.004, 0, 0.036), cabinet_color),
            ((0.028, 0.007, 0.014), (-0.036, 0, 0.05), hsv_to_rgba(0, 0, rng.uniform(0.05, 0.25))),
        ]:
            drawer.add_geom(type=GEOM.mjGEOM_BOX, size=size, pos=position, rgba=rgba, density=400)
        return "open" if self._should_open else "close", []

    @property
    def opening(self) -> float:
        return float(self.world.data.joint("drawer").qpos[0] + self._initial_opening)

    def is_done(self) -> bool:
        is_at_target = (
            self.opening >= _OPEN_THRESHOLD
            if self._should_open
            else self.opening <= _CLOSED_THRESHOLD
        )
        return (
            is_at_target
            and self.is_released_at_rest("drawer")
            and self.is_clear_of(self._get_handle_position())
        )

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        yield ExpertWaypoint(self._get_handle_position(), self._yaw, closed=True)
        displacement = self.opening - (_PULL_DISTANCE if self._should_open else -_PUSH_OVERSHOOT)
        yield ExpertWaypoint(
            self._get_handle_position() + displacement * self._inward,
            self._yaw,
            closed=False,
            straight=True,
        )

    def _get_handle_position(self) -> Array:
        drawer = self.world.data.body("drawer")
        return np.asarray(drawer.xpos + drawer.xmat.reshape(3, 3) @ _GRASP_POINT)
