"""The correction of a camera's pose that aligns its depth with known surfaces, and its covariance.

A correction is a transform in the optical frame: the corrected pose is `frame.pose @ correction`.
It is constant for a fixed camera and for a wrist camera alike. Its six parameters are a
translation in metres and a rotation vector in radians.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from perception.calibration.surfaces import Surface, TablePlane, compute_voxel_keys
from perception.geometry import Array, Pose, get_rotation, make_pose, transform_points

COARSE_RADII = (0.07, 0.05, 0.035, 0.025, 0.018, 0.012)  # m; one ICP iteration for each
FINE_RADII = (0.01,) * 8
_COARSE_POINT_COUNT = 400
_INLIER_RESIDUAL = 0.005  # m
_CLUSTER_SIZE = 0.02  # m; depth errors within a voxel of this size count as fully correlated
_MIN_CLUSTER_SIGMA = 0.0007  # m
_TABLE_TILT_SIGMA, _TABLE_HEIGHT_SIGMA = np.radians(0.5), 0.003
_MAX_TABLE_SIGMAS = 4.0  # beyond which a plane is not the level table
_PRIOR_SIGMAS = np.array([0.2, 0.2, 0.2, 0.35, 0.35, 0.35, 10.0])  # with the table's height


class Alignment(NamedTuple):
    correction: Pose
    covariance: Array  # [6, 6]
    cost: float  # the sum of squared residuals, truncated and scaled to at most 1 for each point
    inlier_cost: float  # the inliers' part of `cost`
    inliers: Array  # [P, 3] in the optical frame
    matches: Array  # [P] index into the surface for each inlier


def to_parameters(correction: Pose) -> Array:
    return np.asarray(np.r_[correction[:3, 3], get_rotation(correction).as_rotvec()])


def to_correction(parameters: Array) -> Pose:
    return make_pose(parameters[:3], Rotation.from_rotvec(parameters[3:6]))


class AlignmentProblem:
    """Point-to-plane ICP, with the constraint that the table is level and has one height."""

    def __init__(
        self,
        points: Array,
        pose: Pose,
        surface: Surface,
        tables: Sequence[TablePlane],
        table_height: tuple[float, float] | None,
    ) -> None:
        """Args:
        points: Measured, in the optical frame of a camera that is configured at `pose`.
        table_height: Its mean and standard deviation in the base frame, if known.
        """
        self._points, self._tables, self._table_height = points, tables, table_height
        self._surface = Surface(
            transform_points(np.linalg.inv(pose), surface.points), surface.normals @ pose[:3, :3]
        )
        self._tree = KDTree(self._surface.points, balanced_tree=False, compact_nodes=False)
        self._voxels = compute_voxel_keys(points, _CLUSTER_SIZE)

    def solve(self, correction: Pose, radii: Sequence[float]) -> Alignment:
        """Iterate from `correction`. A point is matched within each of the `radii` in turn."""
        for radius in radii:
            is_fine = radius <= FINE_RADII[0]
            stride = 1 if is_fine else len(self._points) // _COARSE_POINT_COUNT + 1
            indices, matches, jacobian, residuals = self._match_points(correction, radius, stride)
            weights = 1 / (1 + (3 * residuals / radius) ** 2) ** 2
            hessian, gradient, information = self._linearize(
                correction, indices, matches, jacobian, residuals, weights, is_fine
            )
            step = -np.linalg.solve(hessian, gradient)
            correction = correction @ to_correction(step)
            if is_fine and np.abs(step[:6]).max() < 3e-4:
                break
        is_inlier = np.abs(residuals) < _INLIER_RESIDUAL
        inlier_cost = float(((residuals[is_inlier] / _INLIER_RESIDUAL) ** 2).sum())
        return Alignment(
            correction,
            np.linalg.inv(information)[:6, :6],
            inlier_cost + len(self._points) - is_inlier.sum(),
            inlier_cost,
            self._points[indices[is_inlier]],
            matches[is_inlier],
        )

    def _match_points(self, correction: Pose, radius: float, stride: int) -> tuple[Array, ...]:
        """The indices of matched points and of their matches, the Jacobian and the residuals."""
        corrected = transform_points(correction, self._points[::stride])
        distances, matches = self._tree.query(corrected, distance_upper_bound=radius)
        indices = np.flatnonzero(np.isfinite(distances))
        matches = matches[indices]
        normals = self._surface.normals[matches]
        residuals = ((corrected[indices] - self._surface.points[matches]) * normals).sum(1)
        normals = normals @ correction[:3, :3]
        jacobian = np.c_[normals, np.cross(self._points[stride * indices], normals)]
        return stride * indices, matches, jacobian, residuals

    def _linearize(
        self,
        correction: Pose,
        indices: Array,
        matches: Array,
        jacobian: Array,
        residuals: Array,
        weights: Array,
        is_fine: bool,
    ) -> tuple[Array, Array, Array]:
        """The Hessian, gradient and information matrix of the correction and the table's height.

        Each cluster of points counts as one measurement, so the covariance reflects the systematic
        errors of a real sensor and does not shrink with its resolution.
        """
        rows, errors = self._linearize_tables(correction, is_fine)
        hessian = rows.T @ rows + np.diag(_PRIOR_SIGMAS**-2)
        gradient, information = rows.T @ errors, hessian.copy()
        if len(indices):
            faces = np.abs(self._surface.normals[matches]).argmax(1)
            clusters = np.unique(3 * self._voxels[indices] + faces, return_inverse=True)[1]
            totals = np.bincount(clusters, weights)
            columns = np.c_[jacobian, residuals].T
            means = np.array([np.bincount(clusters, weights * x) for x in columns]) / totals
            support = np.minimum(totals / 3, 1)  # downweights clusters of under 3 points
            variance = max(np.average(means[6] ** 2, weights=support), _MIN_CLUSTER_SIGMA**2)
            weighted = jacobian.T * (weights * (support / totals)[clusters] / variance)
            hessian[:6, :6] += weighted @ jacobian
            gradient[:6] += weighted @ residuals
            information[:6, :6] += means[:6] * support @ means[:6].T / variance
        return hessian, gradient, information

    def _linearize_tables(self, correction: Pose, rejects_outliers: bool) -> tuple[Array, Array]:
        """[R, 7] Jacobian and [R] residuals, in standard deviations."""
        poses = [table.camera_pose @ correction for table in self._tables]
        heights = [
            transform_points(p, t.centroid)[2] for p, t in zip(poses, self._tables, strict=True)
        ]
        height = np.median(heights or [0])
        rows = []
        for pose, table, table_height in zip(poses, self._tables, heights, strict=True):
            x, y, z = pose[:3, :3]
            for axis in (x, y):
                row = np.r_[0, 0, 0, np.cross(table.normal, axis), 0, axis @ table.normal]
                rows.append(row / _TABLE_TILT_SIGMA)
            row = np.r_[z, np.cross(table.centroid, z), -1, table_height - height]
            rows.append(row / _TABLE_HEIGHT_SIGMA)
        if self._table_height and heights:
            mean, sigma = self._table_height
            rows.append(np.r_[np.zeros(6), 1, height - mean] / sigma)
        system = np.reshape(rows, (-1, 8))
        if rejects_outliers:
            system = system[np.abs(system[:, 7]) < _MAX_TABLE_SIGMAS]
        return system[:, :7], system[:, 7]
