import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.datasets.gripper_events import detect_gripper_events, is_gripper_closed
from perception.geometry import make_pose
from perception.policies.waypoint.action_head import ActionHead
from perception.policies.waypoint.training.action_loss import ActionHeadLoss
from perception.policies.waypoint.training.demonstration import Demonstration

NOTHING = np.empty((0, 3))
TABLE = np.mgrid[0:0.8:0.01, 0:0.01:0.01, 0:0.01:0.01].reshape(3, -1).T


def make_motion(*keys, rate=50, noise=0.0):
    """Straight lines through keys of (time, x, width)."""
    knots, x, width = np.array(keys).T
    times = np.arange(0, knots[-1] + 1e-9, 1 / rate)
    poses = make_pose(np.interp(times, knots, x)[:, None] * (1, 0, 0))
    widths = np.interp(times, knots, width) + np.random.default_rng(0).uniform(
        -noise, noise, len(times)
    )
    return EndEffectorTrajectory(0, times, poses, widths)


def pick_and_place(size=0.04, **options):
    travel = (0.08 - size) / 0.1
    keys = [(0, 0, 0.08), (2, 0.3, 0.08), (2 + travel, 0.3, size), (3, 0.3, size), (5, 0.6, size)]
    return make_motion(*keys, (5 + travel, 0.6, 0.08), (6, 0.6, 0.08), (7, 0.5, 0.08), **options)


@given(st.floats(0.005, 0.07), st.sampled_from([15, 30, 60]), st.sampled_from([0, 0.0002]))
def test_demonstration_labels_change_at_gripper_onset(size, rate, noise):
    events = detect_gripper_events(demonstration := pick_and_place(size, rate=rate, noise=noise))
    assert [event.kind for event in events] == ["close", "open"]
    assert [event.onset for event in events] == pytest.approx([2, 5], abs=0.07)
    assert is_gripper_closed(demonstration, events, np.array([1.9, 2.1, 4.9, 5.1])).tolist() == [
        False,
        True,
        True,
        False,
    ]


def test_demonstration_ignores_grip_creep_under_load():
    keys = [(0, 0, 0.08), (1, 0.2, 0.08), (1.6, 0.2, 0.014), (2, 0.2, 0.014), (4, 0.3, 0.017)]
    assert detect_gripper_events(make_motion(*keys, (4.6, 0.3, 0.08)))[1].onset == pytest.approx(
        4, abs=0.05
    )


def test_grasp_waypoint_moves_with_object():
    demonstration = Demonstration(pick_and_place(), TABLE)
    times = np.array([1, 2.2, 4, 6.5])
    assert demonstration.get_step_indices(times).tolist() == [0, 0, 1, 2]
    np.testing.assert_allclose(
        demonstration.get_waypoint_poses(times, 2)[..., 0, 3],
        [[0.3, 0.6], [0.3, 0.6], [0.45, 0.6], [0.6, 0.6]],
    )


def test_demonstration_removes_pauses_from_actions():
    demonstration = Demonstration(
        make_motion((0, 0, 0.08), (1, 0.1, 0.08), (6, 0.1, 0.08), (8, 0.3, 0.08)), NOTHING
    )
    assert demonstration.kinds == ("reach",)
    assert (
        demonstration.motion.interpolate_pose(
            demonstration.get_future_times(np.array([0.8]), np.array([0.8]))
        )[0, 0, 0, 3]
        > 0.13
    )


def test_demonstration_excludes_failed_grasp():
    miss = [(0, 0, 0.08), (1, 0.2, 0.08), (1.8, 0.2, 0), (2, 0.2, 0), (2.8, 0.2, 0.08)]
    rest = [
        (4, 0.22, 0.08),
        (4.4, 0.22, 0.04),
        (5, 0.22, 0.04),
        (7, 0.5, 0.04),
        (7.4, 0.5, 0.08),
        (8, 0.5, 0.08),
    ]
    demonstration = Demonstration(make_motion(*miss, *rest), TABLE)
    assert demonstration.kinds == ("close", "open")
    assert demonstration.waypoints[0, 0, 3] == pytest.approx(0.22)
    assert demonstration.is_usable(np.array([0.5, 2, 3.5])).tolist() == [True, False, True]


def test_demonstration_keeps_grasp_of_returned_object():
    first = [(0, 0, 0.08), (1, 0.2, 0.08), (1.4, 0.2, 0.04), (2, 0.2, 0.04), (4, 0.5, 0.04)]
    back = [(6, 0.2, 0.04), (6.4, 0.2, 0.08), (7, 0.2, 0.08), (7.4, 0.2, 0.04), (8, 0.2, 0.04)]
    assert Demonstration(make_motion(*first, *back), TABLE).kinds[:3] == ("close", "open", "close")


def test_arrival_time_is_not_start_of_closed_path():
    demonstration = Demonstration(make_motion((0, 0, 0.08), (2, 0.3, 0.08), (4, 0, 0.08)), NOTHING)
    assert demonstration.ends[0] > 3.5


def make_closed_hand_motion(*keys):
    """Pointing down, through keys of (x, z) a second apart."""
    times = np.arange(0, len(keys) - 1, 0.02)
    x, z = (np.interp(times, range(len(keys)), axis) for axis in np.transpose(keys))
    poses = make_pose(np.c_[x, 0 * x, z], Rotation.from_euler("x", np.pi))
    return Demonstration(EndEffectorTrajectory(0, times, poses, 0 * times), TABLE)


@given(st.floats(0.1, 0.3), st.floats(0.4, 0.6))
def test_wipe_has_waypoints_at_stroke_ends(start, end):
    demonstration = make_closed_hand_motion(
        (0, 0.3), (start, 0.1), (start, 0.01), (end, 0.01), (end, 0.2)
    )
    assert demonstration.kinds == ("reach", "reach")
    np.testing.assert_allclose(demonstration.waypoints[:, 0, 3], (start, end), atol=0.01)


def test_press_has_one_waypoint_and_midair_dip_has_none():
    demonstration = make_closed_hand_motion(
        (0, 0.3), (0.1, 0.15), (0.2, 0.25), (0.4, 0.01), (0.4, 0.2)
    )
    np.testing.assert_allclose(demonstration.waypoints[:, :3, 3], [(0.4, 0, 0.01)], atol=0.005)


@pytest.mark.usefixtures("reduced_sample_counts")
def test_training_handles_zero_variance_dimensions(model):
    pilot = ActionHead(model.config)
    demonstration, spans = Demonstration(pick_and_place(), TABLE), 0.1 * np.arange(1, 9)
    loss = ActionHeadLoss([demonstration], model.network.example_steps[None], spans, 0)
    loss.fit_statistics(pilot)
    loss(pilot, np.random.default_rng(0)).backward()
    assert (pilot.action_scale > 0).all()
    assert all(parameter.grad.isfinite().all() for parameter in pilot.parameters())
