"""Task-agnostic play data, from which the planner learns the push dynamics."""

from collections.abc import Iterator

import numpy as np

from perception.geometry import Array
from perception.sim.objects import HUES, OBJECT_REGION, SceneBuilder, SceneObject
from perception.sim.tasks.base import ExpertWaypoint, Task

_WORKSPACE = OBJECT_REGION + [[-0.06], [0.06]]
_MIN_CLEARANCE = 0.047  # m from an object's centre at which the closed fingers can descend


class PlayTask(Task):
    """The hand pushes objects from any side, on or off centre, grazes them, and carries some."""

    start_width = 0.0

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        return "", [builder.add_object(str(name)) for name in self.rng.permutation(list(HUES))[:3]]

    def is_done(self) -> bool:
        return self.elapsed > self.time_limit - 1.5

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        while True:
            sample = self.rng.random()
            yield from (
                self._generate_push()
                if sample < 0.8
                else self._generate_carry()
                if sample < 0.88
                else self._generate_free_motion()
            )

    def _generate_push(self) -> Iterator[ExpertWaypoint]:
        rng, world = self.rng, self.world
        bodies = (
            [scene_object.body for scene_object in self.task_objects]
            if rng.random() < 0.8
            else list(world.free_bodies)
        )
        body, yaw = world.data.body(str(rng.choice(bodies))), rng.uniform(-0.6, 0.6)
        direction, lateral = _compute_axes(rng.uniform(-np.pi, np.pi))
        lateral_offset = rng.normal(0, 0.007 if rng.random() < 0.6 else 0.025)
        start = body.xpos - rng.uniform(0.045, 0.075) * direction + lateral_offset * lateral
        start[2] = rng.uniform(0.014, 0.03 if rng.random() < 0.85 else 0.08)
        end = start + rng.uniform(0.05, 0.24) * direction
        if not (self._is_free(start) and _is_in_workspace(end)):
            return
        yield ExpertWaypoint(start, yaw, closed=True)
        yield ExpertWaypoint(end, yaw, closed=True, straight=True)
        while rng.random() < 0.45:  # continue through its centre, or in a random direction
            displacement = (body.xpos - world.hand)[:2]
            heading_std = 0.3 if rng.random() < 0.5 else 2.0
            direction = _compute_axes(
                np.arctan2(displacement[1], displacement[0]) + rng.normal(0, heading_std)
            )[0]
            if _is_in_workspace(end := end + rng.uniform(0.02, 0.09) * direction):
                yield ExpertWaypoint(end, yaw, closed=True, straight=True)

    def _generate_carry(self) -> Iterator[ExpertWaypoint]:
        rng, scene_object = self.rng, self.task_objects[self.rng.integers(3)]
        grasp = self.compute_grasp(scene_object, rng)
        if not (
            _is_in_workspace(grasp.position)
            and self._is_free(grasp.position, scene_object.body, 0.085)
        ):
            return
        yield ExpertWaypoint(
            self.world.hand + (0, 0, 0.06), self.world.hand_yaw, False, straight=True
        )
        yield grasp
        for _ in range(rng.integers(1, 3)):
            yield ExpertWaypoint(
                self._sample_position(0.1, 0.25), rng.uniform(-0.6, 0.6), closed=True
            )
        while not self._is_free(
            position := self._sample_position(0.024, 0.03), scene_object.body, 0.085
        ):
            pass
        yield ExpertWaypoint(position, rng.uniform(-0.6, 0.6), closed=False)
        yield ExpertWaypoint(
            position + (0, 0, 0.1), self.world.hand_yaw, closed=True, straight=True
        )

    def _generate_free_motion(self) -> Iterator[ExpertWaypoint]:
        rng, closed = self.rng, bool(self.rng.random() < 0.3)
        yield ExpertWaypoint(self._sample_position(0.1, 0.26), rng.uniform(-0.7, 0.7), closed)
        if self._is_free(low := self._sample_position(0.03, 0.12), clearance=0.09):
            yield ExpertWaypoint(low, rng.uniform(-0.7, 0.7), closed)
        yield ExpertWaypoint(self._sample_position(0.1, 0.26), rng.uniform(-0.7, 0.7), closed=True)

    def _sample_position(self, low: float, high: float) -> Array:
        return np.asarray(self.rng.uniform((*OBJECT_REGION[0], low), (*OBJECT_REGION[1], high)))

    def _is_free(
        self, position: Array, ignored_body: str = "", clearance: float = _MIN_CLEARANCE
    ) -> bool:
        others = [index for name, index in self.world.free_bodies.items() if name != ignored_body]
        distances = np.linalg.norm(self.world.data.xpos[others, :2] - position[:2], axis=1)
        return _is_in_workspace(position) and bool(distances.min() > clearance)


def _compute_axes(heading: float) -> tuple[Array, Array]:
    cos, sin = np.cos(heading), np.sin(heading)
    return np.array([cos, sin, 0]), np.array([-sin, cos, 0])


def _is_in_workspace(position: Array) -> bool:
    return bool((position[:2] == position[:2].clip(*_WORKSPACE)).all())
