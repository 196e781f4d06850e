"""Client of the ACT server: maps RGB and end-effector state to end-effector poses."""

import os
import subprocess
from multiprocessing import Pipe
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from perception.datasets.recording import Recording
from perception.geometry import compute_yaws, make_pose
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.robots.franka import FRANKA_HAND
from perception.types import DEFAULT_STEP_SECONDS, SECOND, ActionChunk

PYTHON = Path("build/act/bin/python")

_IMAGE_SIZE = (224, 168)  # the waypoint policy's input size
_EXECUTION_HORIZON = 10  # chunk steps executed between inferences


class ActClient:
    def __init__(self, bags, directory):
        episodes = [_convert_episode(Recording(bag)) for bag in bags]
        lengths = [len(images) for images, *_ in episodes]
        columns = map(np.concatenate, zip(*episodes, strict=True))
        np.savez(path := directory / "act.npz", *columns, np.repeat(np.cumsum(lengths), lengths))
        self._pipe, child_connection = Pipe()
        command = [
            PYTHON,
            Path(__file__).with_name("server.py"),
            path,
            str(child_connection.fileno()),
        ]
        environment = os.environ | {"PYTHONPATH": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self._server = subprocess.Popen(
            command, pass_fds=[child_connection.fileno()], env=environment
        )
        child_connection.close()
        self.latencies = []

    def close(self):
        self._pipe.send(None)
        self._server.wait()

    def train(self, cpu_time_budget):
        return self._call_server("train", cpu_time_budget)

    def start_episode(self, episode, seed):
        self._step_count = 0

    def select_action(self, observation):
        if self._step_count % _EXECUTION_HORIZON == 0:
            image, state = _build_inputs(observation)
            self._chunk, seconds = self._call_server("select_action", image.tobytes(), state)
            self.latencies.append(seconds)
        rows = np.array(self._chunk[self._step_count % _EXECUTION_HORIZON :])
        self._step_count += 1
        rotation = Rotation.from_euler("z", rows[:, 3:4]) * Rotation.from_euler("x", np.pi)
        times = DEFAULT_STEP_SECONDS * np.arange(1, len(rows) + 1)
        widths = FRANKA_HAND.max_width * (rows[:, 4] < 0.5)
        return ActionChunk(observation.stamp_ns, times, make_pose(rows[:, :3], rotation), widths)

    def _call_server(self, *request):
        self._pipe.send(request)
        return self._pipe.recv()


def _build_inputs(observation):
    end_effector = observation.hand
    image = cv2.resize(observation.frames[0].color, _IMAGE_SIZE, interpolation=cv2.INTER_AREA)
    return image, [
        *end_effector.pose[:3, 3].tolist(),
        float(compute_yaws(end_effector.pose)),
        end_effector.width,
    ]


def _convert_episode(recording):
    """An action is the next step's end-effector pose, with the waypoint policy's gripper label."""
    stamps, images, states = zip(*((x.stamp_ns, *_build_inputs(x)) for x in recording), strict=True)
    (trajectory,) = recording.compute_trajectories().values()
    target_times = (np.array(stamps) - trajectory.start_ns) / SECOND + DEFAULT_STEP_SECONDS
    poses = trajectory.interpolate_pose(target_times)
    closed = Demonstration(trajectory, np.zeros((1, 3))).is_closed(target_times)
    actions = np.c_[poses[:, :3, 3], compute_yaws(poses), closed]
    return np.array(images), np.array(states, "f4"), actions.astype("f4")
