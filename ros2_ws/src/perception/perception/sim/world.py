"""A running simulation: the arm under a trajectory controller, the gripper and the cameras."""

from typing import Any

import mujoco
import numpy as np

from perception.config.rig import Rig
from perception.control.trajectory import JointTrajectory
from perception.errors import PerceptionError
from perception.geometry import Array, Pose, displace_pose, make_pose
from perception.robots.franka import FR3, FRANKA_HAND
from perception.robots.names import find_wrist_link
from perception.sim.rendering import Renderer, add_camera
from perception.sim.scene import GRIP_FORCE, GRIP_STIFFNESS
from perception.types import SECOND

ARM_JOINT_NAMES = FR3.get_joint_names("fr3_")
FINGER_JOINT_NAMES = ["fr3_finger_joint1", "fr3_finger_joint2"]

FINGER_SPEED = 0.05  # m/s for each finger, as on the Franka Hand
_BLOCKED_ERROR, _BLOCKED_SPEED = 0.0005, 0.005  # m and m/s of a finger that an object blocks
_FEED_FORWARD = 0.1  # the actuators' damping over their stiffness, in seconds


class World:
    """A MuJoCo simulation in which only contact moves objects."""

    def __init__(
        self, spec: Any, rig: Rig, rng: np.random.Generator, now_ns: int, width: float
    ) -> None:
        for name, camera in rig.cameras.items():
            if camera.pose is None:
                raise PerceptionError(f"The simulator needs a `pose` for camera {name}.")
            if link := find_wrist_link(camera.pose.parent or ""):
                hand, parent = (FR3.forward_kinematics(FR3.home, part) for part in ("hand", link))
                add_camera(spec.body("hand"), name, np.linalg.inv(hand) @ parent @ camera.pose.pose)
            else:
                add_camera(spec.worldbody, name, camera.pose.pose)
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        free_bodies = self.model.jnt_bodyid[self.model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
        self.free_bodies = {self.model.body(index).name: int(index) for index in free_bodies}
        self.renderer = Renderer(self.model, rng)
        self.now_ns = now_ns
        self.trajectory = JointTrajectory.from_position(now_ns, _sample_initial_configuration(rng))
        self.target_width = width
        self.data.qpos[:7] = self.trajectory.states[0, 0]
        self.data.qpos[7:9] = self.data.ctrl[7] = width / 2
        mujoco.mj_forward(self.model, self.data)

    @property
    def q(self) -> Array:
        return np.array(self.data.qpos[:7])

    @property
    def width(self) -> float:
        return float(self.data.qpos[7:9].sum())

    @property
    def hand(self) -> Array:
        """The TCP position, between the fingertips."""
        body = self.data.body("hand")
        return np.asarray(body.xpos + FRANKA_HAND.tcp_offset * body.xmat[2::3])

    @property
    def hand_yaw(self) -> float:
        return float(np.arctan2(*self.data.body("hand").xmat[[3, 0]]))

    @property
    def hand_pose(self) -> Pose:
        """The TCP pose."""
        return self.get_body_pose("hand") @ make_pose((0, 0, FRANKA_HAND.tcp_offset))

    def get_body_pose(self, name: str) -> Pose:
        body = self.data.body(name)
        pose = make_pose(body.xpos)
        pose[:3, :3] = body.xmat.reshape(3, 3)
        return pose

    def follow_trajectory(self, trajectory: JointTrajectory) -> None:
        self.trajectory = self.trajectory.splice_trajectory(trajectory, self.now_ns)

    def is_frame_due(self, last_ns: int, rate: float) -> bool:
        """Return whether the next camera frame is due."""
        return self.now_ns - last_ns > 0.83 * SECOND / rate  # polled at three times `rate`

    def capture_rgbd(self, camera: str) -> tuple[Array, Array]:
        """Return colour, and depth in millimetres."""
        return self.renderer.capture_rgbd(self.data, camera)

    def hide_decal(self, decal: str) -> None:
        self.model.geom(decal).rgba[3] = 0  # MuJoCo skips transparent geoms

    def show_decal(self, decal: str) -> None:
        self.model.geom(decal).rgba[3] = 1

    def step_until(self, until_ns: int) -> None:
        """Run whole physics steps up to `until_ns`."""
        timestep = self.model.opt.timestep
        step_ns = round(timestep * SECOND)
        stamps = np.arange(self.now_ns + step_ns, until_ns + 1, step_ns)
        if len(stamps) == 0:
            return
        targets = self.trajectory.sample(stamps) + _FEED_FORWARD * self.trajectory.sample(stamps, 1)
        ctrl, qpos = self.data.ctrl, self.data.qpos
        max_step, penetration = FINGER_SPEED * timestep, GRIP_FORCE / GRIP_STIFFNESS
        finger_target = -penetration if self._is_grasping() else self.target_width / 2
        for target in targets:
            ctrl[:7] = target
            # The set point penetrates a grasped object only as far as GRIP_FORCE requires, and
            # returns to its surface immediately on opening.
            lower_bound = qpos[7] - (penetration if finger_target < qpos[7] else 0)
            ctrl[7] = max(
                lower_bound, ctrl[7] + min(max(finger_target - ctrl[7], -max_step), max_step)
            )
            mujoco.mj_step(self.model, self.data)
        self.now_ns = int(stamps[-1])
        mujoco.mj_kinematics(self.model, self.data)  # mj_step leaves the poses one step behind
        mujoco.mj_camlight(self.model, self.data)

    def _is_grasping(self) -> bool:
        """Whether the fingers close with GRIP_FORCE: at a target of 0, or if blocked above it."""
        target, set_point = self.target_width / 2, self.data.ctrl[7]
        is_at_rest = abs(self.data.qvel[7]) < _BLOCKED_SPEED and set_point <= target
        is_blocked = self.data.qpos[7] > target + _BLOCKED_ERROR
        return bool(target <= 0 or (is_blocked and (is_at_rest or set_point < target - 1e-9)))

    def close(self) -> None:
        self.renderer.close()


def _sample_initial_configuration(rng: np.random.Generator) -> Array:
    """Sample a joint configuration near the Franka's ready pose."""
    translation, rotation = rng.uniform(-1, 1, (2, 3)) * [(0.05, 0.12, 0.06), (0.08, 0.08, 0.4)]
    start = displace_pose(
        FR3.forward_kinematics(FR3.home), translation + (0.03, 0, -0.05), rotation
    )
    return FR3.inverse_kinematics(start, FR3.home, iterations=10)
