from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from perception.datasets.episode_source import EndEffectorTrajectory
from perception.geometry import make_pose
from perception.policies.dense.keypoints import Keyframe
from perception.policies.dense.training.augmentation import RigidTransform
from perception.policies.dense.training.labels import (
    SAMPLE_PERIOD,
    compute_labels,
    find_failed_grasps,
)
from perception.policies.dense.training.losses import compute_displacements
from perception.policies.dense.training.recovery import add_missed_grasps
from perception.policies.waypoint.training.demonstration import Demonstration
from perception.policies.waypoint.training.representability import describe_unrepresentable_motion
from support.dense import DENSE_CONFIG

# Seconds, x, y, z, roll, yaw and width. The operator pauses from 1 s to 3 s.
POUR = [
    (0, 0.3, 0, 0.3, 0, 0, 0.08),
    (1, 0.4, 0, 0.2, 0, 0, 0.08),
    (3, 0.4, 0, 0.2, 0, 0, 0.08),
    (4, 0.5, 0, 0.05, 0, 0, 0.08),
    (4.5, 0.5, 0, 0.05, 0, 0, 0.04),
    (6, 0.5, 0.2, 0.15, 0, 0, 0.04),
    (7, 0.5, 0.2, 0.15, 1.3, 0, 0.04),
    (8, 0.5, 0.2, 0.15, 0, 0, 0.04),
    (9, 0.5, 0.3, 0.05, 0, 0, 0.04),
    (9.5, 0.5, 0.3, 0.05, 0, 0, 0.08),
    (11, 0.5, 0.3, 0.2, 0, 0, 0.08),
]
PLACE = [(*row[:4], 0, 0.1 * row[0], row[6]) for row in POUR]
DOOR = [
    *POUR[:5],
    *(
        (5 + 3 * a, 0.5 - 0.2 * np.sin(a), 0.2 - 0.2 * np.cos(a), 0.05, 0, a, 0.04)
        for a in np.arange(0, 1.3, 0.1)
    ),
    (9.5, 0.314, 0.128, 0.05, 0, 1.2, 0.08),
    (11, 0.314, 0.128, 0.2, 0, 1.2, 0.08),
]


def make_trajectory(knots):
    knots, times = np.array(knots), np.arange(0, 11.01, 0.02)
    *position, roll, yaw, widths = (np.interp(times, knots[:, 0], x) for x in knots.T[1:])
    rotations = Rotation.from_euler("xz", np.c_[np.pi + roll, yaw])
    return EndEffectorTrajectory(0, times, make_pose(np.array(position).T, rotations), widths)


def get_index(seconds):
    return round(seconds / SAMPLE_PERIOD)


@pytest.fixture(scope="module")
def labels():
    return compute_labels(make_trajectory(POUR), None, DENSE_CONFIG)


def test_keyframes_are_events_and_largest_rotation(labels):
    keyframes = labels.keyframes[get_index(5)]
    expected = {
        Keyframe.PREVIOUS_EVENT: (0.5, 0, 0.05),
        Keyframe.APEX: (0.5, 0.2, 0.15),
        Keyframe.NEXT_EVENT: (0.5, 0.3, 0.05),
        Keyframe.FOLLOWING_EVENT: (0.5, 0.3, 0.2),
        Keyframe.CHAINED_EVENT: (0.5, 0.3, 0.2),
    }
    for keyframe, position in expected.items():
        np.testing.assert_allclose(keyframes[keyframe, 3:12:4], position, atol=0.003)
    assert keyframes[Keyframe.APEX, 10] == pytest.approx(-np.cos(1.3), abs=0.05)


def test_targets_skip_pause(labels):
    index = get_index(1.5)
    assert labels.time_rates[index] < 0.1
    assert labels.targets[index, 2, 3] - labels.hands[index, 3] > 0.02


def test_measured_grasp_is_labelled_as_closing_fully(labels):
    widths = labels.targets[[get_index(x) for x in (3.5, 6, 10)], 0, 12]
    np.testing.assert_allclose(widths, [0.08, 0, 0.08], atol=1e-3)


def test_only_end_of_episode_is_done(labels):
    assert labels.is_done[-1]
    assert labels.is_retreating[[get_index(8), get_index(10)]].tolist() == [False, True]
    assert not labels.is_done[: get_index(10.5)].any()


def test_commanded_targets_replace_measured_motion():
    measured = make_trajectory(POUR)
    commanded = replace(measured, poses=make_pose((0, 0, -0.03)) @ measured.poses)
    labels = compute_labels(measured, commanded, DENSE_CONFIG)
    assert labels.targets[get_index(7), 0, 11] == pytest.approx(0.12, abs=1e-3)


def test_failed_grasp_is_no_keyframe_and_is_not_imitated():
    failure = [
        (1.0, 0.5, 0, 0.06, 0, 0, 0.08),
        (1.5, 0.5, 0, 0.06, 0, 0, 0.04),
        (2, 0.5, 0, 0.06, 0, 0, 0.04),
        (2.5, 0.5, 0, 0.06, 0, 0, 0.08),
    ]
    measured = make_trajectory([POUR[0], *failure, *POUR[3:]])
    labels = compute_labels(measured, None, DENSE_CONFIG, find_failed_grasps(measured))
    assert labels.keyframes[0, Keyframe.NEXT_EVENT, 11] == pytest.approx(0.05, abs=0.002)
    assert [labels.has_action[get_index(x)] for x in (0.2, 0.9, 2, 3.5)] == [
        True,
        False,
        False,
        True,
    ]


def test_rollout_is_imitated_only_where_operator_had_control():
    labels = compute_labels(make_trajectory(POUR), None, DENSE_CONFIG, correction_spans=[(5, 8.5)])
    indices = [get_index(x) for x in (3.5, 4.8, 5.5, 10)]
    assert labels.has_action[indices].tolist() == [False, False, True, False]
    # The operator intervened after the policy's grasp, but accepted its release.
    assert labels.has_keyframes[indices].tolist() == [False, True, True, True]


def test_missed_grasps_are_labelled_as_opening_only_near_grasp(labels):
    samples = np.repeat([get_index(x) for x in (0.2, 3.9, 6, 10)], 200)
    hands, _, targets = add_missed_grasps(labels, samples, DENSE_CONFIG, np.random.default_rng(0))
    is_changed = hands[:, 12] != labels.hands[samples, 12]
    assert set(samples[is_changed]) == {get_index(3.9)}
    assert hands[is_changed, 12].min() < 0.001
    np.testing.assert_allclose(targets[is_changed, :, 12], 0.08)


def test_displacements_rotate_with_augmentation(labels):
    hands, targets = torch.from_numpy(labels.hands), torch.from_numpy(labels.targets)
    transform = RigidTransform.sample_planar(hands[:, 3:12:4], 1.0, 0.1, np.random.default_rng(0))
    original = compute_displacements(hands, targets, 0.1)
    augmented = compute_displacements(*map(transform.transform_hands, (hands, targets)), 0.1)
    assert original[1][get_index(6.2), 2, 0] == pytest.approx(0.39, abs=0.02)
    for actual, vectors in zip(augmented, original, strict=True):
        torch.testing.assert_close(
            transform.invert().rotate_vectors(actual), vectors, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    ("knots", "expected"),
    [
        (POUR, "the hand rotates and returns between two waypoints"),
        (DOOR, "the closed hand follows an arc"),
        (PLACE, None),
    ],
)
def test_waypoint_trainer_names_motion_that_needs_dense_policy(knots, expected):
    demonstration = Demonstration(make_trajectory(knots), np.zeros((1, 3)))
    assert describe_unrepresentable_motion(demonstration) == expected
