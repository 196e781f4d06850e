"""Between Meta-World's states and actions, and the stack's observations, labels and chunks.

An action moves the setpoint of the arm's position controller, which the hand follows with a lag.
That setpoint is the commanded target in a demonstration, and a chunk's pose becomes it again.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.meta_world.client import DEPTH_SCALE
from perception.control.motion_planner import LOOKAHEAD
from perception.datasets.episode_source import EndEffectorTrajectory, EpisodeLabels
from perception.geometry import make_look_at_pose, make_pose, resample_poses
from perception.intrinsics import Intrinsics
from perception.robots.franka import FRANKA_HAND
from perception.types import DEFAULT_STEP_SECONDS, SECOND, EndEffectorState, Frame, Observation

ACTION_REPEAT = 3  # Meta-World steps per policy step
STEP_SECONDS = DEFAULT_STEP_SECONDS / ACTION_REPEAT  # of one Meta-World step, on the stack's clock
ACTION_SCALE = 0.01  # m of setpoint displacement per step, for an action of 1
# As under the safety supervisor, the gripper opens or closes with one force. The maximum, 1,
# squeezes small objects out of the fingers.
OPEN_ACTION, CLOSE_ACTION = -1.0, 0.6

_START_NS = SECOND
_DOWNWARD_ROTATION = Rotation.from_euler("x", np.pi)


def make_observation(states, camera, color, depth):
    """`states` are those of every step so far, and the images are of the last."""
    stamp_ns = _START_NS + round((len(states) - 1) * STEP_SECONDS * SECOND)
    previous, current = states[-ACTION_REPEAT - 1 :][0], states[-1]
    hand = EndEffectorState(
        make_pose(current.position, _DOWNWARD_ROTATION),
        FRANKA_HAND.max_width * current.opening,
        FRANKA_HAND.max_width * (current.opening - previous.opening) / DEFAULT_STEP_SECONDS,
    )
    width, height, focal, position, target = camera
    intrinsics = Intrinsics(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2)
    pose = make_look_at_pose(position, target)
    frame = Frame(depth, DEPTH_SCALE, intrinsics, pose, color, stamp_ns)
    return Observation(stamp_ns, (frame,), hand)


def make_labels(states, actions, instruction):
    """`actions[i]` leads from `states[i]` to `states[i + 1]`."""
    positions, setpoints, openings = map(np.array, zip(*states, strict=True))
    is_opening = np.array([action[3] <= 0 for action in (*actions, actions[-1])])
    times = STEP_SECONDS * np.arange(len(states))
    measured, commanded = (
        EndEffectorTrajectory(
            _START_NS, times, make_pose(path, _DOWNWARD_ROTATION), FRANKA_HAND.max_width * fractions
        )
        for path, fractions in ((positions, openings), (setpoints, is_opening))
    )
    return EpisodeLabels(measured, commanded, (instruction,))


def compute_setpoint_displacement(chunk, state):
    """For one policy step. As in the safety supervisor, the target is `LOOKAHEAD` past its end."""
    target = resample_poses(chunk.times, chunk.poses, DEFAULT_STEP_SECONDS + LOOKAHEAD)
    return target[:3, 3] - state.setpoint


def convert_chunk_to_action(
    chunk, state, previous_action, compute_displacement=compute_setpoint_displacement
):
    """The action for the next `ACTION_REPEAT` steps."""
    if not len(chunk.times):
        return make_hold_action(previous_action)
    motion = compute_displacement(chunk, state) / (ACTION_REPEAT * ACTION_SCALE)
    is_closing = chunk.widths[0] < FRANKA_HAND.max_width / 2
    return [*motion.clip(-1, 1), CLOSE_ACTION if is_closing else OPEN_ACTION]


def make_hold_action(previous_action):
    """Zero motion, with the gripper's command unchanged. None means the episode's start."""
    return [0.0, 0.0, 0.0, OPEN_ACTION if previous_action is None else previous_action[3]]
