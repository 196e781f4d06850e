"""Tracks the positions of movable objects, including while the hand occludes them."""

from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Self

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from perception.geometry import Array
from perception.policies.modules.surfaces import is_vacant
from perception.policies.mpc.actions import GRASPED_OBJECT_OFFSET
from perception.vision.scene import Scene

_MERGE_DISTANCE = 0.03  # m; closer detections are of the same object
_APPEARANCE_THRESHOLD = 0.35  # appearance distance that separates two objects
_PREDICTION_ERROR_RATIO = 0.25  # uncertainty added per metre of predicted displacement
_MIN_UNCERTAINTY, _GATING_DISTANCE = 0.003, 0.06  # m
_APPEARANCE_WEIGHTS = (1, 1, 1, 0.4)  # brightness, the last channel, depends on the view
_UNMATCHED_COST, _MAX_TRACK_COUNT = 7.0, 40
_IN_HAND_RADIUS = 0.04  # m
_TRACK_IDS = count()


@dataclass(frozen=True)
class ObjectTracks:
    """K object tracks. Every field is [K, ...]."""

    positions: Array
    uncertainties: Array  # expected position error, m
    appearances: Array
    track_ids: Array  # constant for the lifetime of a track

    @classmethod
    def from_detections(cls, packed: Array) -> Self:
        """Merges the packed `ObjectDetections` of any number of views.

        Of duplicate detections, the one with the lowest uncertainty is kept.
        """
        rows = packed.reshape(-1, packed.shape[-1])
        rows = rows[rows[:, 3] > 0]
        rows = rows[np.argsort(rows[:, 4])]
        rows = rows[~np.tril(cdist(rows[:, :3], rows[:, :3]) < _MERGE_DISTANCE, -1).any(1)]
        return cls(
            rows[:, :3],
            rows[:, 4].clip(min=_MIN_UNCERTAINTY),
            rows[:, 5:],
            np.fromiter(_TRACK_IDS, int, len(rows)),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def apply_displacements(self, displacements: Array) -> Self:
        uncertainties = self.uncertainties + _PREDICTION_ERROR_RATIO * np.linalg.norm(
            displacements, axis=1
        )
        return replace(self, positions=self.positions + displacements, uncertainties=uncertainties)

    def update_with_detections(self, detections: Self, scene: Scene, max_height: float) -> Self:
        """Keeps an undetected track unless it is above `max_height` or in observed free space."""
        distances, appearance_distances = (
            cdist(self.positions, detections.positions),
            self.compute_appearance_distances(detections),
        )
        is_candidate = (distances < _GATING_DISTANCE + self.uncertainties[:, None]) & (
            appearance_distances < np.where(distances < _MERGE_DISTANCE, 3, 1)
        )
        track_indices, detection_indices = solve_assignment(
            appearance_distances.clip(max=2) + distances / _MERGE_DISTANCE, is_candidate
        )
        positions = self.positions.copy()
        uncertainties = self.uncertainties.copy()
        appearances = self.appearances.copy()
        variances = uncertainties[track_indices] ** 2
        gain = (variances / (variances + detections.uncertainties[detection_indices] ** 2))[:, None]
        positions[track_indices] += gain * (
            detections.positions[detection_indices] - positions[track_indices]
        )
        appearances[track_indices] += (
            gain / 2 * (detections.appearances[detection_indices] - appearances[track_indices])
        )
        # Errors from one camera are correlated, so more frames do not beat the best one.
        uncertainties[track_indices] = np.minimum(
            uncertainties[track_indices], detections.uncertainties[detection_indices]
        )

        is_kept = np.isin(np.arange(len(self)), track_indices)
        is_kept[~is_kept] = ~is_free_space(scene, positions[~is_kept]) & (
            positions[~is_kept, 2] < max_height
        )
        is_new = ~np.isin(np.arange(len(detections)), detection_indices)
        is_new &= (
            cdist(detections.positions, positions[is_kept]).min(1, initial=1) > _MERGE_DISTANCE
        )
        kept_tracks = type(self)(positions, uncertainties, appearances, self.track_ids)[is_kept]
        new_tracks = detections[is_new]
        columns = (
            np.concatenate([getattr(x, f.name) for x in (kept_tracks, new_tracks)])
            for f in fields(self)
        )
        return type(self)(*(column[-_MAX_TRACK_COUNT:] for column in columns))

    def get_in_hand_mask(self, hand: Array) -> Array:
        """[K]: which objects are at the grasp position of `hand`, given as an action."""
        return np.asarray(
            np.linalg.norm(self.positions - hand[:3] - GRASPED_OBJECT_OFFSET, axis=1)
            < _IN_HAND_RADIUS
        )

    def compute_appearance_distances(self, other: Self) -> Array:
        """[K, len(other)], normalised so that a value under 1 may be the same object."""
        return np.asarray(
            cdist(self.appearances * _APPEARANCE_WEIGHTS, other.appearances * _APPEARANCE_WEIGHTS)
            / _APPEARANCE_THRESHOLD
        )


def solve_assignment(cost: Array, is_candidate: Array) -> tuple[Array, Array]:
    """Returns the row and column indices of the minimum-cost matching among the candidates."""
    rows, columns = linear_sum_assignment(np.where(is_candidate, cost, _UNMATCHED_COST))
    return rows[is_candidate[rows, columns]], columns[is_candidate[rows, columns]]


def is_free_space(scene: Scene, positions: Array) -> Array:
    if not len(positions):
        return np.zeros(0, bool)
    queries = torch.from_numpy(positions).to(scene.points)
    return np.asarray(
        is_vacant(queries, scene.points, scene.usable, scene.viewpoint[:, :3])[:, 0].cpu() > 0
    )
