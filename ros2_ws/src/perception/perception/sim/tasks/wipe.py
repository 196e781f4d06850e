"""A task in which the gripper stays closed."""

from collections.abc import Iterator

import numpy as np

from perception.sim.objects import OBJECT_REGION, LayoutError, SceneBuilder, SceneObject
from perception.sim.scene import hsv_to_rgba
from perception.sim.tasks.base import ExpertWaypoint, Task

_SEGMENT_COUNT = 16
_ERASE_RADIUS, _ERASE_HEIGHT = 0.015, 0.022  # m in xy and z within which the TCP erases a segment
_WIPE_HEIGHT = 0.015  # of the TCP; at 8 mm the fingertips would jam on the table


class WipeTask(Task):
    """Erase all of a black line, 15 to 22 cm long and 12 mm wide."""

    supports_gazebo = False
    start_width = 0.0

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        self._ends = self.rng.uniform(OBJECT_REGION[0], OBJECT_REGION[1], (2, 2))
        line = self._ends[1] - self._ends[0]
        if not 0.15 < np.linalg.norm(line) < 0.22:
            raise LayoutError
        half_size = (np.linalg.norm(line) / _SEGMENT_COUNT / 2, 0.006, 0.0003)
        line_color = hsv_to_rgba(0, 0, self.rng.uniform(0, 0.1))
        self._segments = {
            f"ink{i}": self._ends[0] + line * (i + 0.5) / _SEGMENT_COUNT
            for i in range(_SEGMENT_COUNT)
        }
        for name, position in self._segments.items():
            builder.add_decal(
                name, (*position, 0), half_size, np.arctan2(line[1], line[0]), line_color
            )
            builder.reserve_area(position, 0.06)
        return "wipe", []

    def update_scene(self) -> None:
        hand = self.world.hand
        for name, position in list(self._segments.items()) if hand[2] < _ERASE_HEIGHT else ():
            if np.linalg.norm(position - hand[:2]) < _ERASE_RADIUS:
                self.world.hide_decal(name)
                del self._segments[name]

    def is_done(self) -> bool:
        return not self._segments and self.is_clear_of(self.world.hand * (1, 1, 0))

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        """The direction is arbitrary: both ends are sampled from the same distribution."""
        for index, end in enumerate(self._ends):
            yield ExpertWaypoint(
                np.array([*end, _WIPE_HEIGHT]), 0.0, closed=True, straight=index > 0
            )
