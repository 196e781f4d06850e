"""A world with Gazebo's physics and cameras, stepped in lockstep.

MuJoCo's data only mirrors its state, so that each task's success condition applies unchanged.
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.geometry import Array
from perception.sim.gazebo import sdf
from perception.sim.rendering import INTRINSICS, add_sensor_noise
from perception.sim.world import FINGER_SPEED, World
from perception.types import SECOND
from perception.utils.signals import set_parent_death_signal

_SERVO_GAIN, _CENTRING_GAIN = 25.0, 20.0  # 1/s: joint servo, and finger centring


def find_gazebo() -> Path:
    """Return the directory with `gz` and the Python that has its bindings."""
    prefix = os.environ.get("PERCEPTION_GAZEBO")
    if not (command := shutil.which("gz", path=prefix and f"{prefix}/bin")):
        raise PerceptionError(
            "Gazebo is not installed. Run `make gazebo` and set PERCEPTION_GAZEBO to "
            "build/gazebo, or put `gz` on the PATH."
        )
    return Path(command).absolute().parent


class GazeboWorld(World):
    def __init__(self, initial_world: World, rig: Rig) -> None:
        """Take over a MuJoCo world that has not been stepped yet."""
        vars(self).update(vars(initial_world))
        self._cameras = list(rig.cameras)
        self._start_ns = self.now_ns
        self._initial_qpos = self.data.qpos[:9].copy()
        self._rng, self._exit_stack = np.random.default_rng(0), ExitStack()
        self._frames: dict[str, tuple[Array, Array]] = {}
        self._frame_ns = 0
        bin_directory = find_gazebo()
        directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = self._exit_stack.enter_context((directory / "log").open("w+"))
        # A unique partition on loopback isolates it from other Gazebo instances.
        self._environment = make_gazebo_environment(bin_directory) | {
            "GZ_PARTITION": directory.name
        }
        world = sdf.write_world(self.model, self.data, self._cameras, directory)
        self._start_process([bin_directory / "gz", "sim", "-s", "--headless-rendering", world])
        joints = [self.model.joint(index).name for index in range(9)]
        setup = json.dumps({"world": sdf.WORLD, "joints": joints, "cameras": len(self._cameras)})
        script = Path(__file__).with_name("bridge.py")
        self._bridge = self._start_process(
            [bin_directory / "python3", "-I", script, setup], is_piped=True
        )
        for frames in (False, True):  # the sensors start only with the first steps
            self._step(np.zeros(9), sdf.FRAME_NS // sdf.STEP_NS, frames)

    def step_until(self, until_ns: int) -> None:
        """Stop early at a frame, so that the frame and the joint state have the same stamp."""
        until_frame_ns = sdf.FRAME_NS - (self.now_ns - self._start_ns) % sdf.FRAME_NS
        if (steps := min(until_ns - self.now_ns, until_frame_ns) // sdf.STEP_NS) <= 0:
            return
        span_ns, q = steps * sdf.STEP_NS, self.data.qpos[:9]
        q_start, q_end = self.trajectory.sample(self.now_ns + np.array([0, span_ns]))
        arm_velocity = (q_end - q_start) * SECOND / span_ns + _SERVO_GAIN * (q_start - q[:7])
        finger_target = self.target_width / 2 - 0.01 * (self.target_width == 0) * (
            q[7:].sum() > 0.002
        )
        finger_velocity = (_SERVO_GAIN * (finger_target - q[7:])).clip(-FINGER_SPEED, FINGER_SPEED)
        finger_velocity += _CENTRING_GAIN * (q[:6:-1] - q[7:])
        self.now_ns += span_ns
        self._step(np.r_[arm_velocity, finger_velocity], steps, frames=span_ns == until_frame_ns)

    def is_frame_due(self, last_ns: int, rate: float) -> bool:
        return self._frame_ns == self.now_ns > last_ns

    def capture_rgbd(self, camera: str) -> tuple[Array, Array]:
        return add_sensor_noise(*self._frames[camera], self._rng)

    def close(self) -> None:
        self._exit_stack.close()
        super().close()

    def _start_process(
        self, command: list[Any], is_piped: bool = False
    ) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            command,
            env=self._environment,
            process_group=0,
            preexec_fn=set_parent_death_signal,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if is_piped else self._log,
            stderr=self._log,
        )
        self._exit_stack.enter_context(process)
        self._exit_stack.callback(_kill_process_group, process)
        return process

    def _step(self, speeds: Array, steps: int, frames: bool) -> None:
        requests, responses = self._bridge.stdin, self._bridge.stdout
        assert requests
        assert responses
        request = {"speeds": speeds.tolist(), "steps": int(steps), "step_ns": sdf.STEP_NS}
        with suppress(BrokenPipeError):
            os.write(
                requests.fileno(), json.dumps(request | {"frames": bool(frames)}).encode() + b"\n"
            )
        if not (line := responses.readline()):
            self._log.seek(0)
            raise PerceptionError(f"Gazebo has stopped: {self._log.read()[-2000:]}")
        state, data = json.loads(line), self.data
        positions, data.qvel[:9] = np.transpose(state["joints"])
        data.qpos[:9] = self._initial_qpos + positions
        if frames:
            size, self._frame_ns = (INTRINSICS.height, INTRINSICS.width), self.now_ns
            images = iter([responses.read(length) for length in state["sizes"]])
            for camera in self._cameras:
                color = np.frombuffer(next(images), np.uint8).reshape(*size, 3)
                depth = np.frombuffer(next(images), np.float32).reshape(size)
                self._frames[camera] = color, np.nan_to_num(depth, nan=10, posinf=10, neginf=10)
            for name in self.free_bodies.keys() & state["poses"].keys():
                joint, pose = data.joint(name), np.array(state["poses"][name])
                joint.qvel[:3], joint.qpos = (pose - joint.qpos)[:3] * SECOND / sdf.FRAME_NS, pose
        mujoco.mj_kinematics(self.model, data)


def make_gazebo_environment(bin_directory: Path) -> dict[str, str]:
    """Return `os.environ` without ROS 2's library paths, plus conda's activation variables."""
    inherited = {
        k: v for k, v in os.environ.items() if k not in ("LD_LIBRARY_PATH", "LP_NUM_THREADS")
    }
    overrides = {"PATH": f"{bin_directory}:{os.environ['PATH']}", "GZ_IP": "127.0.0.1"}
    if (bin_directory.parent / "conda-meta").is_dir():
        overrides |= {"OGRE2_RESOURCE_PATH": str(bin_directory.parent / "lib/OGRE-Next")}
    return inherited | overrides


def _kill_process_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
