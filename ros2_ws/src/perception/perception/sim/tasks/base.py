"""The base class of all tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, get_rotation, make_pose
from perception.robots.franka import FRANKA_HAND
from perception.sim.instructions import Wording, sample_instruction
from perception.sim.objects import HUES, SHAPES, LayoutError, SceneBuilder, SceneObject
from perception.sim.textures import PATTERNS
from perception.sim.world import World
from perception.types import SECOND

POSITION_TOLERANCE = 0.005  # m

_MAX_LAYOUT_ATTEMPTS = 2000
_MIN_CLEARANCE = 0.08  # m between the hand and the object at the end
_SETTLE_TIME = 1.0  # seconds for which the success condition must hold


class ExpertWaypoint(NamedTuple):
    """A target pose of the TCP for the expert, in the base frame."""

    position: Array
    yaw: float
    closed: bool  # the gripper state after arrival
    straight: bool = False  # otherwise the hand moves in an arc over the objects
    # Roll and pitch from pointing down, applied before `yaw`. With None, the hand points down and
    # arrival depends on the position alone.
    tilt: tuple[float, float] | None = None
    tolerance: float = POSITION_TOLERANCE  # m; with `tilt`, also 0.01 rad for each mm

    @classmethod
    def from_pose(
        cls, pose: Pose, closed: bool, straight: bool = False, tolerance: float = POSITION_TOLERANCE
    ) -> Self:
        roll, pitch, yaw = (get_rotation(pose) * Rotation.from_euler("x", -np.pi)).as_euler("xyz")
        return cls(pose[:3, 3], yaw, closed, straight, (roll, pitch), tolerance)

    @property
    def pose(self) -> Pose:
        roll, pitch = self.tilt or (0, 0)
        return make_pose(self.position, Rotation.from_euler("xyz", (np.pi + roll, pitch, self.yaw)))


class Task(ABC):
    """A running instance of a task, with one layout."""

    time_limit: ClassVar[float] = 20.0  # seconds
    start_width: ClassVar[float] = FRANKA_HAND.max_width
    supports_gazebo: ClassVar[bool] = True  # needs only free bodies and contact, so runs in Gazebo

    def __init__(self, rig: Rig, seed: int, now_ns: int, wording: Wording = "fixed") -> None:
        self.rng = np.random.default_rng(seed)
        self.has_fixed_wording = wording == "fixed"
        for _ in range(_MAX_LAYOUT_ATTEMPTS):
            with suppress(LayoutError):
                builder = SceneBuilder(self.rng)
                template, self.task_objects = self.build_scene(builder)
                builder.add_clutter(self.task_objects)
                break
        else:
            raise PerceptionError(
                f"{type(self).__name__}.build_scene found no layout in {_MAX_LAYOUT_ATTEMPTS} "
                "attempts. Use fewer objects, smaller clearances or larger regions."
            )
        self.world = World(builder.spec, rig, self.rng, now_ns, self.start_width)
        objects = [(target.modifiers, target.shape) for target in self.task_objects]
        self.instruction = template and sample_instruction(
            template, objects, wording, np.random.default_rng([seed, 2])
        )
        self.start_ns, self._last_incomplete_time = now_ns, 0.0

    @abstractmethod
    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        """Return the instruction, and the objects that it names and distractors must differ from.

        The instruction is a built-in template's name, or a sentence with `{0}`, `{1}` and so on
        for the objects.
        """

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        """Yield waypoints lazily, from the current state. `rng`, if given, randomises them."""

    def update_scene(self) -> None:  # noqa: B027 (most scenes are static)
        """Apply scripted scene changes after a physics step."""

    @property
    def elapsed(self) -> float:
        return (self.world.now_ns - self.start_ns) / SECOND

    def step_until(self, until_ns: int) -> None:
        self.world.step_until(until_ns)
        self.update_scene()

    def check_success(self) -> bool:
        """Return whether `is_done` has held for `_SETTLE_TIME`. Call it at every step."""
        if not self.is_done():
            self._last_incomplete_time = self.elapsed
        return self.elapsed - self._last_incomplete_time >= _SETTLE_TIME - 1e-6

    def sample_colors(self, count: int) -> list[str]:
        """Return `count` distinct colour names."""
        names = (
            ["red", "green", "yellow"]
            if self.has_fixed_wording
            else self.rng.permutation(list(HUES))
        )
        return [str(name) for name in names[:count]]

    def sample_patterns(self, count: int) -> list[str]:
        """Return `count` distinct texture pattern names."""
        names = PATTERNS if self.has_fixed_wording else self.rng.permutation(PATTERNS)
        return [str(name) for name in names[:count]]

    def compute_hand_pose(self, body: str, body_target: Pose) -> Pose:
        """Return the TCP pose that brings the grasped `body` to `body_target`."""
        return body_target @ np.linalg.inv(self.world.get_body_pose(body)) @ self.world.hand_pose

    def compute_grasp(
        self, scene_object: SceneObject, rng: np.random.Generator | None
    ) -> ExpertWaypoint:
        """Return the symmetric grasp with the least wrist rotation. `rng` adds yaw noise."""
        body, shape = self.world.data.body(scene_object.body), SHAPES[scene_object.shape]
        yaw = rng.normal(0, 0.15) if rng else 0.0
        if shape.symmetry:
            period = 2 * np.pi / shape.symmetry
            yaw += (np.arctan2(body.xmat[3], body.xmat[0]) - yaw + period / 2) % period - period / 2
        return ExpertWaypoint(np.array([*body.xpos[:2], shape.grasp_height]), yaw, closed=True)

    def is_released_at_rest(self, body: str) -> bool:
        """Return whether the body is at rest, and the open hand is clear of it."""
        world = self.world
        return bool(
            np.linalg.norm(world.data.joint(body).qvel[:3]) < 0.005
            and world.width > 0.07
            and self.is_clear_of(world.data.body(body).xpos)
        )

    def is_clear_of(self, position: Array) -> bool:
        return bool(np.linalg.norm(self.world.hand - position) > _MIN_CLEARANCE)
