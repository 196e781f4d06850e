"""Client of the Meta-World server."""

import os
import subprocess
from functools import cache
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import PerceptionError
from perception.geometry import Array

PYTHON = Path(__file__).parents[2] / "build/meta-world/bin/python"
MAX_EPISODE_STEPS = 400
DEPTH_SCALE = 1e-4  # m per unit

_CLOSED_OPENING = 0.3  # Meta-World's gripper opening when closed and empty
_MAX_DEPTH_UNITS = 2**16 - 1  # the stack reads this value as no measurement


class RobotState(NamedTuple):
    """All that a policy's adapter receives besides images. It describes no object or goal."""

    position: Array  # of the tool centre point
    setpoint: Array  # of the arm's position controller: the integral of the actions
    opening: float  # of the gripper, from 0 when closed and empty to 1


class CameraParameters(NamedTuple):
    width: int
    height: int
    focal_length: float
    position: Array
    target: Array


class MetaWorldClient:
    """Runs one episode at a time, of any task. `states` and `actions` are that episode's."""

    def __init__(self, connection):
        self._connection = connection

    def reset(self, task, seed):
        self.states, self.actions = [_parse_state(*self._call_server("reset", task, seed))], []
        self.camera = CameraParameters(*self._call_server("get_camera_parameters"))

    def step(self, action=None):
        """Returns Meta-World's success flag. None takes the expert's action."""
        request = None if action is None else [float(x) for x in action]
        fields, action, is_success = self._call_server("step", request)
        state = _parse_state(*fields)
        if action[3] > 0:
            # The fingers penetrate a grasped object and rebound, which must not count as opening.
            state = state._replace(opening=min(state.opening, self.states[-1].opening))
        self.states.append(state)
        self.actions.append(action)
        return is_success

    def render_images(self):
        """Returns RGB as uint8, and depth as uint16 in units of `DEPTH_SCALE`."""
        shape = self.camera.height, self.camera.width
        color, depth = self._call_server("render_frame")
        depth = (np.frombuffer(depth, "f4") / DEPTH_SCALE).round().clip(0, _MAX_DEPTH_UNITS)
        return (
            np.frombuffer(color, "u1").reshape(*shape, 3)[::-1].copy(),
            depth.reshape(shape)[::-1].astype("u2"),
        )

    def _call_server(self, *request):
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise PerceptionError(f"The Meta-World server exited during {request}.") from error


@cache
def get_client():
    """Starts this process's server on first use. The server exits when this process does."""
    if not PYTHON.exists():
        raise PerceptionError(f"{PYTHON} does not exist. Run `make build/meta-world/ready`.")
    connection, server_connection = Pipe()
    with server_connection:
        descriptor = server_connection.fileno()
        subprocess.Popen(
            [PYTHON, Path(__file__).with_name("server.py"), str(descriptor)],
            pass_fds=[descriptor],
            env=os.environ | {"MUJOCO_GL": "egl", "LP_NUM_THREADS": "0", "PYTHONPATH": ""},
        )
    return MetaWorldClient(connection)


def _parse_state(position, setpoint, opening):
    opening = np.clip((opening - _CLOSED_OPENING) / (1 - _CLOSED_OPENING), 0, 1)
    return RobotState(np.array(position), np.array(setpoint), float(opening))
