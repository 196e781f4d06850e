"""Policy servers on loopback, and observations for them."""

import threading
from contextlib import contextmanager

import numpy as np

from perception.intrinsics import Intrinsics
from perception.policies.remote.server import create_server
from perception.robots.franka import FR3
from perception.types import EndEffectorState, Frame, Observation

LEROBOT_METADATA = {"preset": "lerobot", "fps": 10}


@contextmanager
def run_server(server):
    """Yields the URL of a websockets server."""
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    try:
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
    finally:
        server.shutdown()
        thread.join()


def serve_function(infer, metadata=None):
    return run_server(create_server(infer, metadata or {}, port=0))


def make_observation(stamp_ns=0, q=FR3.home, width=0.08, colors=None):
    intrinsics = Intrinsics(32, 24, 30, 30, 16, 12)
    colors = colors or [np.zeros((24, 32, 3), np.uint8)]
    frames = tuple(Frame(None, 1, intrinsics, np.eye(4), x, stamp_ns, q) for x in colors)
    return Observation(stamp_ns, frames, EndEffectorState(FR3.forward_kinematics(q), width, 0))


def turn_base_joint(request):
    """A DROID policy with openpi's shortest horizon, 10 steps at 15 Hz."""
    return {"actions": np.tile([0.25, 0, 0, 0, 0, 0, 0, 0], (10, 1))}


def move_sideways(request):
    """A LeRobot policy that moves along y at 0.1 m/s, from wherever the hand is."""
    actions = np.tile(request["observation.state"], (8, 1))
    actions[:, 1] += 0.01 * np.arange(1, 9)
    return {"actions": actions}
