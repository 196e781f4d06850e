"""Estimates the table height in recordings, even if the floor or a wall dominates the image."""

import logging
from collections.abc import Sequence

import numpy as np

from perception.config.rig import Box
from perception.datasets.feature_cache import EpisodeFeatures
from perception.geometry import Array

_log = logging.getLogger(__name__)

_MAX_RECORDINGS = 64
_HAND_MARGIN = 0.15  # m around the hand's path, for a recording without a rig
_MAX_DEPTH = 0.3  # m below both the base and the hand's path; lower surfaces are the floor
_CELL_SIZE = 0.02  # m
_LAYER_THICKNESS = 0.01  # m


def estimate_table_height(recordings: Sequence[EpisodeFeatures]) -> float:
    """Returns the table's z in the base frame, or 0 if no recording measures a surface."""
    heights = []
    for features in recordings[:: len(recordings) // _MAX_RECORDINGS + 1]:
        camera_count = features.camera_positions.shape[1]
        views = features.read_views(np.arange(camera_count))  # the first frame of each camera
        points = views["points"][views["valid"] > 0].astype(float)
        workspace = features.source.read_workspace()
        height = find_table_height(points, features.trajectory.poses[:, :3, 3], workspace)
        if height is not None:
            heights.append(height)
        elif len(points):
            _log.warning(
                "%s measures no surface below the hand's workspace.", features.source.location
            )
    return float(np.median(heights)) if heights else 0.0


def find_table_height(points: Array, hand_path: Array, workspace: Box | None) -> float | None:
    """Returns the z of the horizontal surface that covers most of the workspace's footprint.

    Args:
        points: [P, 3] measured points.
        hand_path: [T, 3] positions. Their surroundings replace a `workspace` of None.
    """
    lower, upper = hand_path.min(0) - _HAND_MARGIN, hand_path.max(0) + _HAND_MARGIN
    if workspace:
        lower, upper = np.array(workspace.min), np.array(workspace.max)
    # The workspace bounds the fingertips, so the table is usually just below it.
    lower[2], upper[2] = min(hand_path[:, 2].min(), 0) - _MAX_DEPTH, np.median(hand_path[:, 2])
    upper[2] += _LAYER_THICKNESS
    points = points[((points >= lower) & (points <= upper)).all(1)]
    if not len(points):
        return None
    # One point per voxel weights a surface by its area, not by its distance from the camera.
    voxels = np.floor(points / (_CELL_SIZE, _CELL_SIZE, _LAYER_THICKNESS))
    heights = np.sort(points[np.unique(voxels, axis=0, return_index=True)[1], 2])
    counts = np.searchsorted(heights, heights + _LAYER_THICKNESS) - np.arange(len(heights))
    mode = heights[counts.argmax()] + _LAYER_THICKNESS / 2
    return float(np.median(points[np.abs(points[:, 2] - mode) < _LAYER_THICKNESS, 2]))
