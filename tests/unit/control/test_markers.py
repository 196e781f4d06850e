from dataclasses import astuple

import numpy as np
import pytest

from perception.control.markers import SafetyMarkerBuilder
from perception.robots.franka import FR3
from perception.ros_io.messages import pack_message
from perception.types import ActionChunk
from support.supervisor_harness import SupervisorHarness


def read_markers(harness):
    obstacle = harness.supervisor.find_nearest_obstacle(harness.now, 0.25)
    array = pack_message("/t", SafetyMarkerBuilder(harness.rig).build_markers(obstacle), 0).decode()
    return {(marker.ns, marker.id): marker for marker in array.markers}


def read_points(marker):
    return np.array([astuple(point)[:3] for point in marker.points])


def test_markers_show_workspace_and_keep_out_boxes():
    harness = SupervisorHarness(keep_out={"a": {"min": (0.6, 0, 0), "max": (0.8, 0.1, 0.3)}})
    markers = read_markers(harness)
    corners = read_points(markers["workspace", 0])
    assert (tuple(corners.min(0)), tuple(corners.max(0))) == ((0.2, -0.4, 0.005), (0.8, 0.4, 0.6))
    assert np.count_nonzero(corners[::2] - corners[1::2], axis=1).tolist() == [1] * 12
    box = markers["keep_out", 0]
    assert astuple(box.pose.position)[:3] == pytest.approx((0.7, 0.05, 0.15))
    assert astuple(box.scale)[:3] == pytest.approx((0.2, 0.1, 0.3))
    assert markers["nearest_obstacle", 0].action == 2  # DELETE


def test_nearest_obstacle_marker_matches_distance_to_hulls():
    harness = SupervisorHarness()
    harness.obstacle_points = np.array([(0.3, -0.3, 0.6), (0.3, 0.2, 0.6), (0.9, 0, 0.1)])
    harness.run(0.02, ActionChunk.make_hold)
    point, arm_point = read_points(read_markers(harness)["nearest_obstacle", 1])
    surface = FR3.compute_surface_points(FR3.home, True)[0]
    assert point.tolist() == [0.3, 0.2, 0.6]
    expected = np.linalg.norm(surface - point, axis=1).min()
    assert np.linalg.norm(point - arm_point) == pytest.approx(expected, abs=0.01)
    assert np.linalg.norm(surface - arm_point, axis=1).min() < 0.01
    harness.run(0.3, ActionChunk.make_hold, active_inputs=("joints",))
    assert read_markers(harness)["nearest_obstacle", 1].action == 2
