"""Your own simulated task. Run this from the repository's root:

perception collect --task examples.own_task:MatTask --episodes 5 --out out/mat
"""

from collections.abc import Iterator

import numpy as np

from perception.sim.objects import SceneBuilder, SceneObject
from perception.sim.tasks.base import ExpertWaypoint, Task

MAT_RADIUS = 0.04  # m


class MatTask(Task):
    """Put a dotted cube on a black mat."""

    time_limit = 20.0  # seconds
    supports_gazebo = False

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        self.mat_position = np.append(builder.sample_free_position(clearance=0.07), 0)
        half_size = (MAT_RADIUS, MAT_RADIUS, 0.001)
        builder.add_decal("mat", self.mat_position, half_size, yaw=0, rgba=(0, 0, 0, 1))
        self.cube = builder.add_object(self.sample_colors(1)[0], "cube", pattern="dotted")
        return "put the {0} on the mat", [self.cube]

    def is_done(self) -> bool:
        offset = self.world.data.body(self.cube.body).xpos - self.mat_position
        is_on_mat = bool(np.linalg.norm(offset[:2]) < MAT_RADIUS and offset[2] < 0.023)
        return is_on_mat and self.is_released_at_rest(self.cube.body)

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        yield self.compute_grasp(self.cube, rng)
        yield ExpertWaypoint(self.mat_position + (0, 0, 0.025), yaw=0, closed=False)
