import numpy as np

from perception.geometry import make_pose
from perception.policies.dense.hand_trail import HandTrail
from perception.vision.scene import make_hand_vector

LAGS = (0.05, 0.2)


def follow_path(xs, widths=None):
    trail, widths = HandTrail(LAGS), np.full(len(xs), 0.08) if widths is None else widths
    for x, width in zip(xs, widths, strict=True):
        result = trail.update(make_hand_vector(make_pose((x, 0, 0)), width, 0.0))
    return trail, result


def test_update_samples_by_distance_at_any_frame_rate():
    for frame_count in (50, 500):
        _, hands = follow_path(np.linspace(0, 0.5, frame_count))
        np.testing.assert_allclose(hands[:, 3], [0.45, 0.3], atol=0.011)


def test_update_ignores_pause_with_sensor_noise():
    path = np.linspace(0, 0.5, 100)
    noise = np.random.default_rng(0).normal(0, 0.0005, 2000)
    _, expected = follow_path(path)
    np.testing.assert_allclose(follow_path(np.r_[path, 0.5 + noise])[1], expected, atol=0.006)


def test_update_repeats_first_pose_for_short_trail():
    np.testing.assert_allclose(follow_path(np.linspace(0.3, 0.32, 5))[1][:, 3], 0.3)


def test_finger_travel_sums_closing_and_opening():
    widths = np.r_[np.linspace(0.08, 0.04, 20), np.linspace(0.04, 0.08, 20)]
    assert abs(follow_path(np.zeros(40), widths)[0].finger_travel - 0.08) < 0.012
