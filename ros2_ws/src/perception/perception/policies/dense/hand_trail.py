"""The hand's history, sampled by distance travelled, and so independent of pauses."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from perception.geometry import Array

METRES_PER_RADIAN = 0.2  # the weight of rotation in distances between poses

_NODE_SPACING = 0.005  # m; above the sensors' noise, so that a hand at rest travels nowhere
_IS_ROTATION = np.array([1, 1, 1, 0] * 3 + [0, 0], "f4")
_IS_LENGTH = np.array([0, 0, 0, 1] * 3 + [1, 0], "f4")
_WIDTH_INDEX = 12


def embed_hand_vectors(hands: Array, metres_per_radian: float = METRES_PER_RADIAN) -> Array:
    """Coordinates whose Euclidean distance, in metres, covers position, rotation and width."""
    return np.asarray(hands * (_IS_LENGTH + _IS_ROTATION * metres_per_radian / 2**0.5))


class HandTrail:
    def __init__(self, lags: Sequence[float]) -> None:
        self._lags = lags
        self._nodes: list[Array] = []
        self._distances: list[float] = []
        self.finger_travel = 0.0  # m in total, which counts the grasps and releases so far

    def update(self, hand: Array) -> Array:
        """Adds a hand vector. Returns one for each lag; the oldest, where the trail is shorter."""
        if not self._nodes:
            self._nodes, self._distances = [hand], [0.0]
        displacement = embed_hand_vectors(hand - self._nodes[-1])
        distance = self._distances[-1] + float(np.sqrt(displacement @ displacement))
        if distance - self._distances[-1] >= _NODE_SPACING:
            self.finger_travel += abs(float(displacement[_WIDTH_INDEX]))
            expired_count = self._find_node(distance - max(self._lags))
            self._nodes = [*self._nodes[expired_count:], hand]
            self._distances = [*self._distances[expired_count:], distance]
        return np.stack([self._nodes[self._find_node(distance - lag)] for lag in self._lags])

    def _find_node(self, distance: float) -> int:
        return max(bisect_right(self._distances, distance) - 1, 0)
