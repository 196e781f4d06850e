import re
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from perception.config.rig import load_rig
from perception.control import conversions
from perception.control.trajectory import JointTrajectory
from perception.datasets.commanded_motion import make_action_messages
from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.recording import Recording
from perception.evaluation.motion_plots import make_command_plots, make_prediction_plots
from perception.geometry import make_pose
from perception.robots.franka import FR3
from perception.ros_io.bags.reader import Bag
from perception.ros_io.messages import pack_message
from perception.types import SECOND, ActionChunk
from support.sensor_data import ARM_JOINT_NAMES, T0, write_bag

TIMES = np.arange(101) / 10
# Rises by 10 cm, tilts by 90° about x, and closes the gripper.
MOTION = EndEffectorTrajectory(
    T0,
    TIMES,
    make_pose(
        np.outer(TIMES, (0, 0, 0.01)), Rotation.from_rotvec(np.outer(TIMES, (9, 0, 0)), True)
    ),
    0.08 - 0.008 * TIMES,
)


def make_stationary_rows(frame_indices):
    """The actions of a policy that predicts the current state for four steps."""
    return {
        "stamp_ns": T0 + frame_indices * SECOND // 10,
        "restarts": np.zeros(len(frame_indices), int),
        "times": np.tile(TIMES[1:5], (len(frame_indices), 1)),
        "poses": MOTION.poses[frame_indices, None].repeat(4, 1),
        "widths": MOTION.widths[frame_indices, None].repeat(4, 1),
    }


def read_polylines(plot, name):
    """Converts an SVG path to arrays of times and values."""
    scale, offset = (plot.duration / 1000, (plot.low - plot.high) / 90), (0, plot.high)
    return [
        np.array(re.findall(r"(-?[\d.]+) (-?[\d.]+)", part), float) * scale + offset
        for part in plot.lines[name].split("M")[1:]
    ]


@pytest.mark.parametrize(
    ("label", "start", "rate"), [("z", 0, 10), ("rx", 0, 9), ("width", 80, -8)]
)
def test_prediction_plots_show_motion_that_policy_omits(label, start, rate):
    plots = make_prediction_plots([make_stationary_rows(np.array([20, 50]))], {0: MOTION}, 2)
    (plot,) = (plot for plot in plots if plot.label == label)
    (demonstrated,), predicted = (read_polylines(plot, x) for x in ("demonstrated", "predicted"))
    np.testing.assert_allclose(demonstrated, np.c_[TIMES, start + rate * TIMES], atol=0.1)
    expected = [np.c_[time + TIMES[1:5], np.full(4, start + rate * time)] for time in (2, 5)]
    np.testing.assert_allclose(predicted, expected, atol=0.1)


def test_prediction_plots_omit_holds_other_segments_and_steps_past_end():
    rows = make_stationary_rows(np.array([10, 20, 98, 100]))
    rows["poses"][0], rows["widths"][0], rows["restarts"][1] = np.nan, np.nan, 1
    plot = make_prediction_plots([rows], {0: MOTION}, 4)[0]
    (chunk,) = read_polylines(plot, "predicted")
    assert chunk[:, 0] == pytest.approx([9.9, 10])


@pytest.mark.parametrize(("detail_ratio", "expected_chunk_count"), [(1, 50), (0.001, 5)])
def test_prediction_plots_bound_chunk_count(detail_ratio, expected_chunk_count):
    blocks = [make_stationary_rows(np.arange(90))] * 100
    plot = make_prediction_plots(blocks, {0: MOTION}, 9000, detail_ratio)[0]
    assert len(read_polylines(plot, "predicted")) == expected_chunk_count


def test_command_plots_show_actions_and_controller_commands(tmp_path):
    rig, stamp_ns = load_rig(), T0 + SECOND
    chunk = ActionChunk(stamp_ns, np.array([0.2]), make_pose([(0.5, 0, 0.25)]), np.zeros(1))
    states = np.array([[FR3.home, np.zeros(7), np.zeros(7)]] * 2)
    trajectory = JointTrajectory(np.array([stamp_ns, stamp_ns + SECOND]), states, 3)
    command = conversions.build_trajectory_message(trajectory, ARM_JOINT_NAMES)
    messages = [
        *make_action_messages(chunk, rig),
        pack_message("/command", command, stamp_ns),
        *make_action_messages(ActionChunk.make_hold(stamp_ns + SECOND), rig),
    ]
    recording = Mock(Recording, bag=Bag(write_bag(tmp_path / "bag", messages)), sensors=rig)
    plot = make_command_plots(recording, {0: MOTION})[2]
    home_height = 1000 * FR3.forward_kinematics(np.array(FR3.home))[2, 3]
    np.testing.assert_allclose(read_polylines(plot, "proposed"), [[[1.2, 250]]], rtol=0.01)
    np.testing.assert_allclose(read_polylines(plot, "commanded"), [[[1, home_height]]], rtol=0.01)
