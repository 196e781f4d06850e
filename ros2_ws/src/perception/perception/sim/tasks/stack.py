"""Cube stacking, with or without a disturbance."""

from collections.abc import Iterator

import numpy as np

from perception.sim.objects import OBJECT_REGION, SHAPES, SceneBuilder, SceneObject
from perception.sim.tasks.base import ExpertWaypoint, Task

_CUBE_SIZE = 2 * SHAPES["cube"].half_size[2]
_TOLERANCE = 0.02  # m in xy
_RELEASE_HEIGHT = 0.005  # m
_DISPLACEMENT = 0.06  # m


class StackTask(Task):
    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        return "stack", [builder.add_object(name) for name in self.sample_colors(2)]

    def is_done(self) -> bool:
        top, base = (self.world.data.body(cube.body).xpos for cube in self.task_objects)
        return bool(
            np.linalg.norm((top - base)[:2]) < _TOLERANCE
            and abs(top[2] - base[2] - _CUBE_SIZE) < 0.003
            and self.is_released_at_rest(self.task_objects[0].body)
        )

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        top, base = self.task_objects
        yield self.compute_grasp(top, rng)
        yield ExpertWaypoint(
            self.world.data.body(base.body).xpos + (0, 0, _CUBE_SIZE + _RELEASE_HEIGHT),
            0.0,
            closed=False,
        )


class DisturbedStackTask(StackTask):
    """With equal probability, the top cube is moved, the base is, or the grasped cube is dropped.

    The trigger is a fraction of the hand's progress, so it fires regardless of the policy's speed.
    """

    supports_gazebo = False
    time_limit = 30.0

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        self._disturbance = ("top", "base", "knock")[self.rng.integers(3)]
        self._trigger_progress = self.rng.random()
        self._approach_distance: float | None = None
        self.was_disturbed = False
        return super().build_scene(builder)

    def update_scene(self) -> None:
        top, base = (self.world.data.body(cube.body).xpos for cube in self.task_objects)
        if self._approach_distance is None:
            self._approach_distance = float(np.linalg.norm(top - self.world.hand))
            self._carry_distance = float(np.linalg.norm((top - base)[:2]))
        approach_progress = (
            1 - (np.linalg.norm(top - self.world.hand) - 0.02) / self._approach_distance
        )
        carry_progress = 1 - (np.linalg.norm((top - base)[:2]) - _TOLERANCE) / self._carry_distance
        is_lifted = top[2] > _CUBE_SIZE
        progress = {
            "top": approach_progress,
            "knock": carry_progress if is_lifted else -1,
            "base": (1 + carry_progress) / 2 if is_lifted else min(approach_progress, 1) / 2,
        }
        if not self.was_disturbed and progress[self._disturbance] >= self._trigger_progress:
            self.was_disturbed = True
            self._displace_body(self.task_objects[self._disturbance == "base"].body)

    def is_done(self) -> bool:
        return self.was_disturbed and super().is_done()

    def _displace_body(self, body: str) -> None:
        """Displace the body in the direction of most clearance, within reach and not into the
        fingers.
        """
        world = self.world
        headings = self.rng.uniform(0, 2 * np.pi, 16)
        if np.linalg.norm(world.data.body(body).xpos - world.hand) < 0.08:
            headings = world.hand_yaw + np.array([0, np.pi])
        positions = (
            world.data.body(body).xpos[:2]
            + _DISPLACEMENT * np.c_[np.cos(headings), np.sin(headings)]
        )
        others = world.data.xpos[
            [index for name, index in world.free_bodies.items() if name != body], :2
        ]
        clearance = np.linalg.norm(positions[:, None] - others, axis=2).min(1).clip(max=0.13)
        overshoot = np.linalg.norm(positions - positions.clip(*OBJECT_REGION), axis=1)
        world.data.joint(body).qpos[:2] = positions[np.argmax(clearance - overshoot / 2)]
