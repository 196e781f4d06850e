"""Tasks specified by a goal image, for the planner."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import repeat

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.config.rig import Rig
from perception.geometry import Array, Pose, get_rotation, make_pose, transform_points
from perception.robots.franka import FR3, FRANKA_HAND
from perception.sim.camera_poses import sample_other_camera_poses
from perception.sim.instructions import Wording
from perception.sim.objects import (
    HUES,
    OBJECT_REGION,
    SHAPES,
    LayoutError,
    SceneBuilder,
    SceneObject,
)
from perception.sim.rendering import INTRINSICS, add_camera, to_mujoco_camera_pose
from perception.sim.tasks.base import ExpertWaypoint, Task
from perception.types import Frame

_CUBE_HALF_SIZE = SHAPES["cube"].half_size[2]
_CAMERA = "goal picture"


class GoalImageTask(Task):
    """The goal image is rendered from another unseen camera pose that has the targets in view."""

    start_width = 0.0
    hand_goal: Array
    cube_goal: Array | None = None

    def __init__(self, rig: Rig, seed: int, now_ns: int, wording: Wording = "fixed") -> None:
        super().__init__(rig, seed, now_ns, wording)
        self._seed = seed

    @abstractmethod
    def sample_goal_layout(self, builder: SceneBuilder) -> list[SceneObject]:
        """Place the task's objects, and sample the goal positions."""

    def build_scene(self, builder: SceneBuilder) -> tuple[str, list[SceneObject]]:
        add_camera(builder.spec.worldbody, _CAMERA, np.eye(4))
        self._yaw, self._goal_width = self.rng.uniform(-0.5, 0.5), self.start_width
        return "", self.sample_goal_layout(builder)

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        return repeat(
            ExpertWaypoint(
                self.hand_goal, self._yaw, closed=self._goal_width < FRANKA_HAND.max_width
            )
        )

    def render_goal_image(self) -> Frame:
        """Render the goal image. Its pose includes a calibration error."""
        model, data = self.world.model, self._make_goal_state()
        best: tuple[float, Frame] | None = None
        for calibrated_pose, true_pose in sample_other_camera_poses(self._seed):
            model.camera(_CAMERA).pos, model.camera(_CAMERA).quat = to_mujoco_camera_pose(true_pose)
            mujoco.mj_camlight(model, data)
            color, depth = self.world.renderer.capture_rgbd(data, _CAMERA)
            visibility = min(
                _compute_visible_fraction(depth / 1000, true_pose, *target)
                for target in self._get_visibility_targets()
            )
            if best is None or visibility > best[0]:
                best = (
                    visibility,
                    Frame(depth, 0.001, INTRINSICS, calibrated_pose, color, self.world.now_ns),
                )
            if visibility > 0.75:
                break
        assert best is not None
        return best[1]

    def _get_visibility_targets(self) -> Iterator[tuple[Array, float]]:
        """Yield points that must be visible, and how far in front of them their surface may lie."""
        lateral = np.array([-np.sin(self._yaw), np.cos(self._yaw), 0])
        yield self.hand_goal + (0, 0, 0.06) + np.c_[-0.07:0.07:7j] * lateral, 0.07

    def _make_goal_state(self) -> mujoco.MjData:
        data = mujoco.MjData(self.world.model)
        hand = make_pose(self.hand_goal, Rotation.from_euler("xz", (np.pi, self._yaw)))
        data.qpos[:7] = FR3.inverse_kinematics(hand, FR3.home, iterations=30)
        data.qpos[7:9] = self._goal_width / 2
        if self.cube_goal is not None:
            quaternion = Rotation.from_euler("z", self._get_goal_cube_yaw()).as_quat(
                scalar_first=True
            )
            data.joint(self.task_objects[0].body).qpos = [*self.cube_goal, *quaternion]
        mujoco.mj_kinematics(self.world.model, data)
        return data

    def _get_goal_cube_yaw(self) -> float:
        return self._yaw

    def _add_cube(self, builder: SceneBuilder) -> SceneObject:
        return builder.add_object(str(self.rng.choice(list(HUES))))

    def _compute_cube_error(self) -> float:
        return float(
            np.linalg.norm(self.world.data.body(self.task_objects[0].body).xpos - self.cube_goal)
        )


def _compute_visible_fraction(depth: Array, camera: Pose, points: Array, tolerance: float) -> float:
    """Return the fraction of `points` that are inside the image and not occluded."""
    optical = transform_points(np.linalg.inv(camera), points)
    u, v, _ = np.rint(optical @ INTRINSICS.matrix.T / optical[:, 2:]).astype(int).T
    clipped = u.clip(20, INTRINSICS.width - 20), v.clip(20, INTRINSICS.height - 20)
    is_occluded = ((measured := depth[clipped[1], clipped[0]]) > 0) & (
        measured < optical[:, 2] - tolerance
    )
    return float(np.mean((clipped[0] == u) & (clipped[1] == v) & ~is_occluded))


class GoalReachTask(GoalImageTask):
    """Success: the hand is within 2 cm of its position in the goal image."""

    time_limit, start_width = 10.0, FRANKA_HAND.max_width

    def sample_goal_layout(self, builder: SceneBuilder) -> list[SceneObject]:
        self.hand_goal = np.array(
            [*builder.sample_free_position(0.08), self.rng.uniform(0.04, 0.22)]
        )
        return []

    def is_done(self) -> bool:
        return bool(np.linalg.norm(self.world.hand - self.hand_goal) < 0.02)


class GoalPlaceTask(GoalImageTask):
    """The hand starts with a cube. Success: it is within 3 cm of its position in the image."""

    time_limit, start_width = 10.0, 2 * _CUBE_HALF_SIZE
    supports_gazebo = False

    def __init__(self, rig: Rig, seed: int, now_ns: int, wording: Wording = "fixed") -> None:
        super().__init__(rig, seed, now_ns, wording)
        world, hand = self.world, FR3.forward_kinematics(self.world.q)
        quaternion = get_rotation(hand).as_quat(scalar_first=True)
        world.data.joint(self.task_objects[0].body).qpos = [*hand[:3, 3], *quaternion]
        world.target_width = 0.0
        world.data.ctrl[7] = _CUBE_HALF_SIZE - 0.005  # start with grip force applied
        mujoco.mj_forward(world.model, world.data)

    def sample_goal_layout(self, builder: SceneBuilder) -> list[SceneObject]:
        self.hand_goal = np.array(
            [*builder.sample_free_position(0.08), self.rng.uniform(0.03, 0.2)]
        )
        self.cube_goal = self.hand_goal
        return [self._add_cube(builder)]

    def is_done(self) -> bool:
        return self._compute_cube_error() < 0.03


class GoalPushTask(GoalImageTask):
    """Push a cube, without lifting it, to within 3 cm of a target 13 to 18 cm away.

    The direction is arbitrary. The goal image shows the end of the push, with the hand still behind
    the cube.
    """

    time_limit = 30.0

    def sample_goal_layout(self, builder: SceneBuilder) -> list[SceneObject]:
        cube, self._heading = self._add_cube(builder), self.rng.uniform(-np.pi, np.pi)
        self._start_position = np.array(builder.spec.body(cube.body).pos)
        self._direction = np.array([np.cos(self._heading), np.sin(self._heading), 0])
        distance = self.rng.uniform(0.13, 0.18)
        self.cube_goal = goal = self._start_position + distance * self._direction
        if (goal[:2] != goal[:2].clip(*OBJECT_REGION)).any():
            raise LayoutError
        for offset in np.linspace(-0.05, distance, 5):
            builder.reserve_area(
                (self._start_position + offset * self._direction)[:2], SHAPES["cube"].clearance
            )
        self.hand_goal, self._was_lifted = goal - 0.032 * self._direction, False
        return [cube]

    def update_scene(self) -> None:
        self._was_lifted |= (
            self.world.data.body(self.task_objects[0].body).xpos[2] > _CUBE_HALF_SIZE + 0.015
        )

    def is_done(self) -> bool:
        return self._compute_cube_error() < 0.03 and not self._was_lifted

    def generate_waypoints(self, rng: np.random.Generator | None) -> Iterator[ExpertWaypoint]:
        yield ExpertWaypoint(self._start_position - 0.055 * self._direction, self._yaw, closed=True)
        yield from repeat(ExpertWaypoint(self.hand_goal, self._yaw, closed=True, straight=True))

    def _get_goal_cube_yaw(self) -> float:
        return self._heading

    def _get_visibility_targets(self) -> Iterator[tuple[Array, float]]:
        yield from super()._get_visibility_targets()
        top = (
            np.mgrid[-0.014:0.014:4j, -0.014:0.014:4j, _CUBE_HALF_SIZE:_CUBE_HALF_SIZE:1j]
            .reshape(3, -1)
            .T
        )
        yield self.cube_goal + top, 0.012
