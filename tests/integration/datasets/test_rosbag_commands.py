import numpy as np

from perception.datasets.factory import open_episodes
from support.data import ROOT


def test_collected_bag_has_commands_that_lead_measured_motion(demonstrations):
    labels = open_episodes([demonstrations])[0].open_reader().read_labels()
    measured, commanded = labels.measured_trajectory, labels.commanded_trajectory
    assert set(commanded.widths) == {0, 0.08}
    assert measured.widths.min() > 0.02  # the cube is between the fingers

    def compute_mean_distance(delay):
        difference = commanded.poses - measured.interpolate_pose(commanded.times + delay)
        return np.linalg.norm(difference[:, :3, 3], axis=1).mean()

    assert compute_mean_distance(0.3) < compute_mean_distance(0) / 2


def test_released_bag_has_no_commanded_trajectory():
    (episode,) = open_episodes([ROOT / "tests/fixtures/v0.1.0/place_007000"])
    labels = episode.open_reader().read_labels()
    assert labels.commanded_trajectory is None
    assert len(labels.measured_trajectory.times) > 1
