from types import SimpleNamespace

import numpy as np
import pytest

from perception.config.rig import load_rig
from perception.datasets.rosbag_source import RosbagSource
from perception.datasets.table_height import estimate_table_height
from perception.geometry import make_pose
from perception.ros_io.bags.writer import RIG_FILE

# Opposite corners of boxes of outlier points, with heights relative to the table.
SURROUNDINGS = {
    "floor": [(-1, -2, -0.75), (3, 2, -0.75)],
    "wall": [(1.2, -2, -0.75), (1.2, 2, 2)],
    "wall in the workspace": [(0.7, -1, 0), (0.7, 1, 1)],
    "adjacent bench": [(0, 0.6, 0.05), (1, 1.5, 0.05)],
    "box close to the camera": [(0.4, 0, 0.06), (0.5, 0.1, 0.06)],
}


def build_recording(bag, points, table_height, has_rig=False):
    (bag / "bag_0.mcap").touch()
    if has_rig:
        load_rig().save(bag / RIG_FILE)
    hand_path = np.linspace((0.4, -0.1, 0.02), (0.6, 0.1, 0.3)) + (0, 0, table_height)
    views = {"points": points[None], "valid": np.ones((1, len(points)))}
    motion = SimpleNamespace(poses=np.array([make_pose(position) for position in hand_path]))
    return SimpleNamespace(
        source=RosbagSource(bag),
        camera_positions=np.zeros((1, 1, 4)),
        read_views=lambda _: views,
        trajectory=motion,
    )


@pytest.mark.parametrize("has_rig", [False, True])
@pytest.mark.parametrize("table_height", [-0.2, 0.13])
@pytest.mark.parametrize("corners", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_estimate_table_height_tolerates_90_percent_outliers(
    tmp_path, corners, table_height, has_rig
):
    rng = np.random.default_rng(0)
    table = rng.uniform((0.3, -0.2, 0), (0.7, 0.2, 0), (300, 3))
    points = np.r_[table, rng.uniform(*corners, (2700, 3))] + rng.normal(0, 0.002, (3000, 3))
    recording = build_recording(tmp_path, points + (0, 0, table_height), table_height, has_rig)
    assert estimate_table_height([recording]) == pytest.approx(table_height, abs=0.002)


def test_estimate_table_height_returns_zero_without_depth(tmp_path):
    assert estimate_table_height([build_recording(tmp_path, np.empty((0, 3)), 0.1)]) == 0
