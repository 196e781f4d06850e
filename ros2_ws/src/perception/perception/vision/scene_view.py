"""One camera's points, indexed for matching against another camera's points."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from perception.config.rig import Box
from perception.geometry import Array
from perception.vision.point_clouds import PointCloud

POSITION_TOLERANCE = 0.025  # m between two points of one surface

_CHROMA_TOLERANCE = 0.75  # a saturated colour is about 1.3 from grey
_HEIGHT_WEIGHT = 0.5  # two cameras may measure only the top and only the side of one object
_MIN_HEIGHT, _MIN_SIGMAS = 0.006, 5  # m and standard deviations, for a point to be raised
_HYSTERESIS = 0.7  # of that threshold, for a point to match a raised one
_MARGIN = 0.05  # m around the workspace, in which points can still match
_RAY_COUNT, _RAY_RADIUS = 3, 1.5  # rays that must reach a point, within so many ray spacings
_RANGE_TOLERANCE = 0.01  # m
_MAX_RANGE = 1.2  # m; a distant background must not widen the tolerance


class SceneView:
    """Arrays have a row for each of the cloud's points, of which there must be two or more."""

    def __init__(self, cloud: PointCloud, table_height: float, workspace: Box) -> None:
        self.points, self._colors = cloud.points, cloud.colors
        self._camera_position = cloud.camera_position
        lower = np.array([*workspace.min[:2], table_height - POSITION_TOLERANCE])
        outside = np.maximum(lower - self.points, self.points - workspace.max).max(1)
        self.is_in_workspace, self._is_candidate = outside <= 0, outside <= _MARGIN
        self.heights, noise = cloud.measure_heights(table_height, self.is_in_workspace)
        threshold = np.maximum(_MIN_SIGMAS * noise, _MIN_HEIGHT)
        self.is_raised = self.heights > threshold
        self._may_be_raised = self.heights > _HYSTERESIS * threshold
        table_colors = self._colors[self.is_in_workspace & ~self.is_raised]
        self._table_color = (table_colors.mean(0) if len(table_colors) else np.ones(3)) + 0.05

        directions, self._ranges = self._compute_rays(self.points)
        self._ray_tree = KDTree(directions, balanced_tree=False)
        sample = directions[:: len(directions) // 100 + 1]
        self._ray_spacing = float(np.median(self._ray_tree.query(sample, [2])[0]))  # rad
        self.areas = np.square(self._ray_spacing * self._ranges)  # m² across each point's ray
        # The nearest sample of a surface may be half a ray spacing from a point on it.
        spacing = self._ray_spacing * min(float(np.median(self._ranges)), _MAX_RANGE)
        self._tolerance = POSITION_TOLERANCE + spacing / 2

    def compute_descriptors(self, indices: Array, reference: "SceneView") -> Array:
        """Returns height, x, y and chroma, in units of their tolerances.

        Colours are converted to the exposure and white balance of `reference`.
        """
        colors = self._colors[indices] * reference._table_color / self._table_color
        grey = colors.mean(1, keepdims=True)
        positions = np.c_[_HEIGHT_WEIGHT * self.heights[indices], self.points[indices, :2]]
        chroma = (colors - grey) / (grey + 0.1)
        return np.asarray(np.c_[positions / reference._tolerance, chroma / _CHROMA_TOLERANCE])

    def find_achromatic(self, mask: Array) -> Array:
        """Returns `mask` without the points whose colour is distinguishable from grey."""
        result = mask.copy()
        chroma = self.compute_descriptors(np.flatnonzero(mask), self)[:, 3:]
        result[mask] = np.linalg.norm(chroma, axis=1) < 1
        return result

    def find_matches(self, source: "SceneView", indices: Array) -> Array:
        """Returns whether this view has a point like each of `source`'s points at `indices`.

        Colour and height may match different points, since an object's edge takes on the colour
        of the table behind it.
        """
        descriptors, is_raised = (
            source.compute_descriptors(indices, self),
            source.is_raised[indices],
        )
        distances, _ = self._color_tree.query(descriptors[:, 1:], distance_upper_bound=1)
        is_matched = np.isfinite(distances)
        distances, _ = self._raised_tree.query(descriptors[is_raised, :3], distance_upper_bound=1)
        is_matched[is_raised] &= np.isfinite(distances)
        return np.asarray(is_matched)

    def find_visible(self, points: Array, is_arm: Array) -> Array:
        """Returns whether the rays around each of `points` reach it.

        Args:
            is_arm: For this view's own points. A ray that ends on the arm proves nothing.
        """
        directions, ranges = self._compute_rays(points)
        angles, rays = self._ray_tree.query(
            directions, _RAY_COUNT, distance_upper_bound=_RAY_RADIUS * self._ray_spacing
        )
        rays = rays.clip(max=len(self.points) - 1)
        reaches = self._ranges[rays] > ranges[:, None] - _RANGE_TOLERANCE
        reaches |= self.is_in_workspace[rays] & ~self._may_be_raised[rays]
        reaches &= ~is_arm[rays]
        return np.asarray((reaches & np.isfinite(angles)).all(1))

    @cached_property
    def _raised_tree(self) -> KDTree:
        indices = np.flatnonzero(self._is_candidate & self._may_be_raised)
        return KDTree(self.compute_descriptors(indices, self)[:, :3], balanced_tree=False)

    @cached_property
    def _color_tree(self) -> KDTree:
        indices = np.flatnonzero(self._is_candidate)
        return KDTree(self.compute_descriptors(indices, self)[:, 1:], balanced_tree=False)

    def _compute_rays(self, points: Array) -> tuple[Array, Array]:
        offsets = points - self._camera_position
        ranges = np.linalg.norm(offsets, axis=1).clip(min=1e-6)
        return offsets / ranges[:, None], ranges
