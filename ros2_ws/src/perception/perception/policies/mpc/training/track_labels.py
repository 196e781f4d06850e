"""Labels the positions of movable objects in a recording, from depth and joint states alone.

An object is a small cluster of points above the table that is not on the arm. Tracking is offline,
so partly occluded frames get labels too: an object stays where it was detected before or after,
unless the hand has come near it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from perception.datasets.feature_cache import EpisodeFeatures
from perception.geometry import Array
from perception.policies.modules.surfaces import mask_hand_points
from perception.policies.mpc.actions import GRASPED_OBJECT_OFFSET
from perception.policies.mpc.training.segmentation import SegmentedTrajectory
from perception.vision.scene import compute_chroma

MIN_OBJECT_HEIGHT = 0.012  # m above the table; lower points may be depth noise

_MAX_OBJECT_HEIGHT, _MAX_OBJECT_WIDTH = 0.1, 0.12  # m; anything larger is background, or the arm
_BASE_RADIUS = 0.2  # m around the robot's base
_CLUSTER_DISTANCE, _TOP_THICKNESS, _OBJECT_RADIUS = 0.03, 0.008, 0.045  # m
_APPEARANCE_THRESHOLD = 0.3  # appearance distance that separates two objects
# m from the fingertip midpoint to an object's centre, within which it may have moved
_CONTACT_DISTANCE = 0.06
_MOTION_THRESHOLD = 0.025  # m; a larger displacement counts as motion even without contact


class TrackLabels(NamedTuple):
    """Every field is [F, K, ...], for F frames and K objects."""

    positions: Array  # the centre of the top face; NaN where unknown
    is_exact: Array  # False where the object was partly occluded while moving


@dataclass
class _Track:
    position: Array
    appearance: Array
    time: float
    # by frame index: the position, and the top face's apparent width
    detections: dict[int, tuple[Array, float]]


def compute_track_labels(
    features: EpisodeFeatures, trajectory: SegmentedTrajectory, table_height: float
) -> TrackLabels:
    times, motion = features.times, trajectory.motion
    hands, is_held = trajectory.interpolate_actions(times)[:, :3], trajectory.is_grasping_at(times)
    tracks: list[_Track] = []
    for frame, time in enumerate(times):
        points, appearances, is_unassigned = _extract_foreground(features, frame, table_height)
        grasped_track = _get_grasped_track(tracks, hands[frame], time) if is_held[frame] else None
        for track in tracks:
            hand_path = motion.poses[(track.time <= motion.times) & (motion.times <= time), :3, 3]
            hand_path = np.r_[hand_path, hands[frame : frame + 1]]
            if track is grasped_track:
                detection = hands[frame] + GRASPED_OBJECT_OFFSET, np.inf
            elif (match := _detect_tracked_object(track, points, appearances, hand_path)) is None:
                continue
            else:
                detection = match
            track.position, track.time, track.detections[frame] = detection[0], time, detection
        tracked_positions = np.reshape(
            [track.position for track in tracks if frame in track.detections], (-1, 3)
        )
        is_unassigned &= (
            cdist(points[:, :2], tracked_positions[:, :2]).min(1, initial=1) > _OBJECT_RADIUS + 0.01
        )
        for top in _find_top_faces(points[is_unassigned], table_height):
            detection = _measure_top_face(points[is_unassigned][top])
            tracks.append(
                _Track(
                    detection[0], appearances[is_unassigned][top].mean(0), time, {frame: detection}
                )
            )

    labels = [
        _smooth_track(track, times, trajectory) for track in tracks if len(track.detections) > 1
    ]
    placeholder = np.full((len(times), 3), np.nan), np.zeros(len(times), bool)
    return TrackLabels(
        *(np.stack(column, axis=1) for column in zip(placeholder, *labels, strict=True))
    )


def _extract_foreground(
    features: EpisodeFeatures, frame: int, table_height: float
) -> tuple[Array, Array, Array]:
    """Returns the points at object height, their appearances, and which are not on the hand."""
    camera_count = features.camera_positions.shape[1]
    views = features.read_views(frame * camera_count + np.arange(camera_count))
    points = views["points"].astype("f4").reshape(-1, 3)
    valid = views["valid"].ravel() > 0
    height = points[:, 2] - table_height
    table_residuals = height[valid & (np.abs(height) < MIN_OBJECT_HEIGHT)]
    # removes the camera's calibration error in height
    height -= np.median(table_residuals) if len(table_residuals) else 0
    is_foreground = (
        valid & (height > MIN_OBJECT_HEIGHT) & (height < _MAX_OBJECT_HEIGHT + _CLUSTER_DISTANCE)
    )
    is_foreground &= np.hypot(points[:, 0], points[:, 1]) > _BASE_RADIUS
    colors = torch.from_numpy(views["colors"].reshape(-1, 3)[is_foreground]) / 255
    appearances = torch.cat([compute_chroma(colors), colors.mean(1, keepdim=True) / 2], dim=1)
    foreground = torch.from_numpy(points[is_foreground])
    hand = torch.from_numpy(features.hand_states[frame])
    is_off_hand = mask_hand_points(
        foreground[None, None], torch.ones(1, 1, len(foreground)), hand[None]
    )
    return points[is_foreground], appearances.numpy(), is_off_hand[0, 0].numpy() > 0


def _get_grasped_track(tracks: list[_Track], hand: Array, time: float) -> _Track:
    """Returns the grasped object's track, appending a new one if none is near `hand`."""
    for track in sorted(tracks, key=lambda track: float(np.linalg.norm(track.position - hand))):
        was_held = track.detections[max(track.detections)][1] == np.inf and time - track.time < 1.1
        if was_held or np.linalg.norm(track.position - hand) < _OBJECT_RADIUS:
            return track
    tracks.append(_Track(hand, np.full(4, np.nan), time, {}))
    return tracks[-1]


def _detect_tracked_object(
    track: _Track, points: Array, appearances: Array, hand_path: Array
) -> tuple[Array, float] | None:
    """Searches at the track's last position and, after a possible contact, along `hand_path`."""
    search_positions = track.position[None]
    if cdist(search_positions, hand_path).min() < _CONTACT_DISTANCE:
        search_positions = np.r_[
            search_positions, hand_path[hand_path[:, 2] < track.position[2] + _TOP_THICKNESS]
        ]
    is_similar = np.linalg.norm(appearances - track.appearance, axis=1) < _APPEARANCE_THRESHOLD
    is_similar &= cdist(points[:, :2], search_positions[:, :2]).min(1) < _CONTACT_DISTANCE
    if not is_similar.any() or points[is_similar, 2].max() < track.position[2] - _MOTION_THRESHOLD:
        return None
    top_height = min(track.position[2], points[is_similar, 2].max())
    top = points[is_similar & (np.abs(points[:, 2] - top_height) < _TOP_THICKNESS)]
    if len(top) < 2 or np.ptp(top, axis=0).max() > _MAX_OBJECT_WIDTH:
        return None
    return _measure_top_face(top)


def _find_top_faces(points: Array, table_height: float) -> list[Array]:
    """Returns the point indices of each small cluster's top face."""
    cluster_count, labels = connected_components(
        cdist(points, points) < _CLUSTER_DISTANCE, directed=False
    )
    top_faces = []
    for members in (np.flatnonzero(labels == label) for label in range(cluster_count)):
        max_height = points[members, 2].max()
        top = members[points[members, 2] > max_height - _TOP_THICKNESS]
        is_small = (
            max_height < table_height + _MAX_OBJECT_HEIGHT
            and np.ptp(points[members], axis=0).max() < _MAX_OBJECT_WIDTH
        )
        top_faces += [top] if is_small and len(top) >= 3 else []
    return top_faces


def _measure_top_face(top: Array) -> tuple[Array, float]:
    return top.mean(0), float(np.sqrt(top[:, :2].var(0).sum()))


def _smooth_track(
    track: _Track, times: Array, trajectory: SegmentedTrajectory
) -> tuple[Array, Array]:
    """Between contacts, sets the position to the median of the unoccluded detections."""
    frames = np.array(list(track.detections))
    detected_positions, widths = (
        np.array(column) for column in zip(*track.detections.values(), strict=True)
    )
    measured_widths = widths[np.isfinite(widths)]
    is_unoccluded = widths >= 0.8 * (np.median(measured_widths) if len(measured_widths) else 0)
    hand, hand_times = trajectory.motion.poses[:, :3, 3], trajectory.motion.times
    positions = np.full((len(times), 3), np.nan)
    is_exact = np.zeros(len(times), bool)

    def find_contact_times(position: Array) -> Array:
        is_near = np.linalg.norm(hand[:, :2] - position[:2], axis=1) < _OBJECT_RADIUS
        return np.asarray(hand_times[is_near & (hand[:, 2] < position[2] + _TOP_THICKNESS)])

    def has_contact_between(
        contact_times: Array, first: Array | float, second: Array | float
    ) -> Array:
        return np.asarray(
            np.searchsorted(contact_times, first) != np.searchsorted(contact_times, second)
        )

    positions[frames], is_exact[frames] = detected_positions, is_unoccluded
    runs: list[list[int]] = []
    for index in np.flatnonzero(is_unoccluded & np.isfinite(widths)).tolist():
        last = runs[-1][-1] if runs else index
        has_jumped = (
            np.linalg.norm(detected_positions[index] - detected_positions[last]) > _MOTION_THRESHOLD
        )
        if (
            not runs
            or has_jumped
            or has_contact_between(
                find_contact_times(detected_positions[last]), *times[frames[[last, index]]]
            )
        ):
            runs.append([])
        runs[-1].append(index)
    for run in runs:
        position, (first, last) = (
            np.median(detected_positions[run], axis=0),
            frames[[run[0], run[-1]]],
        )
        contact_times, frame_indices = find_contact_times(position), np.arange(len(times))
        is_at_rest = (frame_indices >= first) & (frame_indices <= last)
        is_at_rest |= (frame_indices > last) & ~has_contact_between(
            contact_times, times[last], times
        )
        is_at_rest |= (
            (frame_indices < first)
            & ~has_contact_between(contact_times, times[first], times)
            & ~is_exact
        )
        positions[is_at_rest], is_exact[is_at_rest] = position, True
    return positions, is_exact
