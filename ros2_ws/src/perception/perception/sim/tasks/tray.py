"""Tasks that put objects into a tray."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from perception.sim.objects import (
    CLUTTER_REGION,
    NAMED_SHAPES,
    SHAPES,
    TRAY_FLOOR,
    TRAY_WALL,
    SceneBuilder,
    SceneObject,
)
from perception.sim.scene import hsv_to_rgba
from perception.sim.tasks.base import ExpertWaypoint, Task

_SPACING = 0.065  # m between drop positions, along x because the fingers open along y
_GRID_OFFSETS = ((0.028, -0.04), (-0.028, -0.04), (0.028, 0.04), (-0.028, 0.04))  # m
_PEN_GRASP_HEIGHT = 0.01  # m of the TCP, which puts the fingertips below the pen's axis
_RELEASE_HEIGHT = 0.008  # m


class _TrayTask(Task):
    """Success: each target rests on the tray's floor, and no other object is in the tray."""

    tray_half_size: ClassVar[float] = 0.075
    targets: list[SceneObject]

    def is_done(self) -> bool:
        bodies = {target.body for target in self.targets}
        return self.get_bodies_in_tray() == bodies and all(map(self._is_placed, self.targets))

    def get_bodies_in_tray(self) -> set[str]:
        data = self.world.data
        tray, free_bodies = data.body("tray"), self.world.free_bodies
        local = (data.xpos[list(free_bodies.values())] - tray.xpos) @ tray.xmat.reshape(3, 3)
        inside = (np.abs(local[:, :2]).max(1) < self.tray_half_size - TRAY_WALL) & (
            local[:, 2] < 0.07
        )
        return {name for name, is_inside in zip(free_bodies, inside, strict=True) if is_inside}

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        for index, target in enumerate(self.targets):
            yield (grasp := self.compute_grasp(target, rng))
            height = TRAY_FLOOR + grasp.position[2] + _RELEASE_HEIGHT
            offset = (*self._get_drop_offset(index), height)
            yield ExpertWaypoint(self.world.data.body("tray").xpos + offset, 0.0, closed=False)

    def _get_drop_offset(self, index: int) -> tuple[float, float]:
        """Return the xy offset from the tray's centre at which target `index` is released."""
        return _SPACING * (index - (len(self.targets) - 1) / 2), 0

    def _is_placed(self, target: SceneObject) -> bool:
        max_height = TRAY_FLOOR + SHAPES[target.shape].half_size[2] + 0.003
        height = float(self.world.data.body(target.body).xpos[2])
        return height < max_height and self.is_released_at_rest(target.body)


class PlaceTask(_TrayTask):
    shapes: ClassVar[tuple[str, ...]] = NAMED_SHAPES

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        builder.add_tray(self.tray_half_size)
        shape = self.shapes[0 if self.has_fixed_wording else self.rng.integers(len(self.shapes))]
        self.targets = [builder.add_object(self.sample_colors(1)[0], shape)]
        return "place", self.targets


class PlaceSmallTask(PlaceTask):
    shapes = ("small cube",)


class SortTask(_TrayTask):
    time_limit, tray_half_size = 30.0, 0.09

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        builder.add_tray(self.tray_half_size, inset=_SPACING / 2)
        self.targets = [builder.add_object("green") for _ in range(2)]
        return "sort", self.targets


class OrderTask(_TrayTask):
    time_limit, tray_half_size = 40.0, 0.11

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        builder.add_tray(self.tray_half_size, inset=_SPACING)
        self.targets = [builder.add_object(name) for name in self.sample_colors(3)]
        self._arrival_order: list[str] = []
        return "order", self.targets

    def update_scene(self) -> None:
        self._arrival_order += sorted(self.get_bodies_in_tray() - set(self._arrival_order))

    def is_done(self) -> bool:
        return self._arrival_order == [target.body for target in self.targets] and super().is_done()


class _TexturedTrayTask(_TrayTask):
    supports_gazebo = False

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        """The hand reaches each waypoint's yaw before it descends."""
        return (waypoint._replace(tilt=(0, 0)) for waypoint in super().generate_waypoints(rng))


class PenTask(_TexturedTrayTask):
    """A pen 11 mm thick lies at any yaw. One distractor differs only in colour, one in shape."""

    tray_half_size = 0.09

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        (color, other_color), (pattern,) = self.sample_colors(2), self.sample_patterns(1)
        builder.add_tray(self.tray_half_size)
        self.targets = [builder.add_object(color, "pen", pattern=pattern)]
        builder.add_object(other_color, "pen", pattern=pattern)
        builder.add_object(color, "bar", CLUTTER_REGION, pattern)
        return "place", self.targets

    def compute_grasp(
        self, scene_object: SceneObject, rng: np.random.Generator | None
    ) -> ExpertWaypoint:
        grasp = super().compute_grasp(scene_object, rng)
        return grasp._replace(
            position=np.r_[grasp.position[:2], _PEN_GRASP_HEIGHT], tolerance=0.003
        )


class ClearTask(_TexturedTrayTask):
    """One to four identical cubes. One distractor differs only in texture, and one in shape."""

    time_limit, tray_half_size = 50.0, 0.11
    _target_count = 0

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        # The count survives a LayoutError, or crowded layouts would be under-represented.
        self._target_count = self._target_count or int(self.rng.integers(1, 5))
        (color,), (pattern, other_pattern) = self.sample_colors(1), self.sample_patterns(2)
        builder.add_tray(self.tray_half_size, inset=_SPACING / 2)
        cubes = [builder.add_object(color, pattern=pattern) for _ in range(self._target_count)]
        builder.add_object(color, pattern=other_pattern)
        builder.add_object(color, "bar", CLUTTER_REGION, pattern)
        # The expert's order is visible: from the robot's right to its left.
        self.targets = sorted(cubes, key=lambda cube: builder.spec.body(cube.body).pos[1])
        return "clear", self.targets

    def _get_drop_offset(self, index: int) -> tuple[float, float]:
        return _GRID_OFFSETS[index]


class RecallTask(_TrayTask):
    """A card shows one cube's colour while three cubes are covered.

    Card and covers disappear together, so no frame shows both the colour and its cube's position.
    """

    supports_gazebo = False

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        rng = self.rng
        builder.add_tray(self.tray_half_size)
        cubes = [builder.add_object(name) for name in self.sample_colors(3)]
        self.targets = [cubes[rng.integers(3)]]
        self._reveal_time: float | None = rng.uniform(0.7, 1.5)
        self._decals = ["card", *(f"cover of {cube.body}" for cube in cubes)]
        card_position = rng.uniform((0.45, -0.12, 0.1), (0.62, 0.12, 0.15))
        card_color = builder.sample_color(self.targets[0].color)
        builder.add_decal(
            "card", card_position, (0.07, 0.05, 0.002), rng.uniform(0, np.pi), card_color
        )
        grey = hsv_to_rgba(0, 0, rng.uniform(0.3, 0.8))
        for cube, name in zip(cubes, self._decals[1:], strict=True):
            position = builder.spec.body(cube.body).pos[:2]
            builder.add_decal(name, (*position, 0.04), np.full(3, 0.04), 0, grey)
        return "recall", cubes

    def update_scene(self) -> None:
        if self._reveal_time and self.elapsed >= self._reveal_time:
            self._reveal_time = None
            for name in self._decals:
                self.world.hide_decal(name)

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        hold = ExpertWaypoint(self.world.hand, self.world.hand_yaw, closed=False, straight=True)
        while self._reveal_time:
            yield hold
        yield from super().generate_waypoints(rng)
