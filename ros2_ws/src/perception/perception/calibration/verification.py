"""Whether a camera's configured pose is right, wrong, or not determined by what it sees."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from perception.calibration.alignment import (
    COARSE_RADII,
    FINE_RADII,
    Alignment,
    AlignmentProblem,
    to_correction,
    to_parameters,
)
from perception.calibration.surfaces import (
    Surface,
    TablePlane,
    compute_arm_surface,
    compute_voxel_keys,
    concatenate_surfaces,
    mask_near_arm,
    mask_off_table,
    measure_neighbourhood_residuals,
    measure_object_surface,
    select_visible,
)
from perception.geometry import Array, Pose, transform_points
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import unproject_depth
from perception.types import Frame

# A pose is wrong if its estimated error exceeds the tolerance. It is confirmed if, in addition,
# the uncertainty excludes every error of the limit's size.
_TRANSLATION_TOLERANCE, _ROTATION_TOLERANCE = 0.032, np.radians(2.5)
_TRANSLATION_LIMIT, _ROTATION_LIMIT = 0.05, np.radians(5)
_LIMITS = np.repeat([_TRANSLATION_LIMIT, _ROTATION_LIMIT], 3)
_MAX_TABLE_TILT = np.radians(3.5)  # counts only where the arm does not determine the pose
_FOREGROUND_DEPTH, _MIN_FOREGROUND_COUNT = 0.12, 5
_SIGMA_COUNT = 3.0
_MAX_MINIMA_SPREAD = 0.15  # of the limits, between minima of similar cost
_DEPTH_BIAS = 0.01  # of the range; indistinguishable from a translation along the ray
_SEARCH_RADIUS = 0.09  # m around the expected surfaces, within which points are used
_VOXEL_SIZE, _MAX_POINT_COUNT, _MIN_INLIER_COUNT = 0.004, 1500, 30
_FREE_SPACE_DEPTH = 0.025  # m past the arm's surface, at which a measurement contradicts it
_SILHOUETTE_MARGIN, _MAX_FREE_SPACE_POINT_COUNT = 0.004, 10_000
_OBJECT_FREE_SPACE_DEPTH, _MAX_OBJECT_FREE_SPACE_FRACTION = 0.012, 0.25
_MAX_FREE_SPACE_FRACTION, _GROSS_FREE_SPACE_FRACTION = 0.1, 0.6
_REFERENCE_HEIGHT_SIGMA, _RIG_HEIGHT_SIGMA = 0.005, 0.01  # m, of the table


@dataclass(frozen=True)
class PoseAssessment:
    status: Literal["confirmed", "wrong", "unconfirmed"]
    reason: str  # a clause about the camera
    correction: Pose = field(default_factory=lambda: np.eye(4))
    covariance: Array = field(default_factory=lambda: np.zeros((6, 6)))
    uses_hulls: bool = False  # which of the arm's two shapes fits better


class ReferenceView(NamedTuple):
    """A confirmed camera's current view."""

    frame: Frame  # with the corrected pose
    table: TablePlane | None
    covariance: Array


class PoseEvidence(NamedTuple):
    robot: RobotModel
    frame: Frame
    tables: Sequence[TablePlane]  # at different orientations of the camera
    current_table: TablePlane | None
    references: Sequence[ReferenceView]
    finger_width: float | None  # None without a gripper
    table_height: float | None  # from the rig


def assess_pose(evidence: PoseEvidence, max_offset: float) -> Generator[None, None, PoseAssessment]:
    """Yields between steps of about 10 ms, so that the caller can spread them over frames.

    Args:
        max_offset: Metres by which the pose may displace the surfaces that it is aligned with.
    """
    robot, frame = evidence.robot, evidence.frame
    objects = [
        measure_object_surface(robot, view.frame, view.table) for view in evidence.references
    ]
    arms = {
        uses_hulls: compute_arm_surface(robot, frame, uses_hulls, evidence.finger_width)
        for uses_hulls in (False, True)
    }
    visible = {key: select_visible(arm, frame, -0.1, _SEARCH_RADIUS) for key, arm in arms.items()}
    surfaces = {key: concatenate_surfaces([arm, *objects]) for key, arm in visible.items()}
    points = _select_points(evidence, surfaces[True])
    yield

    tables = [*evidence.tables]
    problems = {
        key: AlignmentProblem(points, frame.pose, surface, tables, _get_table_height(evidence))
        for key, surface in surfaces.items()
    }
    start = problems[False].solve(np.eye(4), COARSE_RADII).correction
    alignments = {key: problem.solve(start, FINE_RADII) for key, problem in problems.items()}
    uses_hulls = min(alignments, key=lambda key: alignments[key].cost)
    candidates = [alignments[uses_hulls]]

    # The covariance is local. Restarts along its weakest direction find other minima, such as
    # those of a rotation about the arm's nearly round base.
    if len(candidates[0].inliers) >= _MIN_INLIER_COUNT:
        weakest = _compute_major_axis(candidates[0].covariance / np.outer(_LIMITS, _LIMITS))
        weakest /= max(np.linalg.norm(weakest[:3]), np.linalg.norm(weakest[3:]))
        for sign in (-1, 1):
            yield
            start = candidates[0].correction @ to_correction(sign * weakest * _LIMITS)
            candidates.append(problems[uses_hulls].solve(start, COARSE_RADII[2:] + FINE_RADII))
    best = min(candidates, key=lambda candidate: candidate.cost)
    corrected = replace(frame, pose=frame.pose @ best.correction)
    if evidence.finger_width is not None and _matches_one_finger(robot, best, corrected):
        yield
        return (yield from assess_pose(evidence._replace(finger_width=None), max_offset))
    minima = [x.correction for x in candidates if x.cost <= best.cost + 0.25 * best.inlier_cost]
    if (best.matches >= len(visible[uses_hulls].points)).any() or not len(best.matches):
        best = best._replace(covariance=best.covariance + _inherit_covariance(evidence))
    status, reason = _classify_alignment(evidence, arms[uses_hulls], best, minima, max_offset)
    if status == "confirmed" and objects and _contradicts_references(evidence, objects, corrected):
        status, reason = "unconfirmed", "what it sees disagrees with another camera"
    if status == "confirmed" and _has_unexplained_foreground(robot, corrected):
        status, reason = "unconfirmed", "it sees an object close by that is not the hand"
    return PoseAssessment(status, reason, best.correction, best.covariance, uses_hulls)


def _has_unexplained_foreground(robot: RobotModel, corrected: Frame) -> bool:
    """Whether the camera has points close by, none of them near the arm. They are probably the
    fingers, seen by a wrist camera whose pose puts it far from the hand."""
    assert corrected.joints is not None
    points = unproject_depth(corrected, 2)
    points = transform_points(corrected.pose, points[points[:, 2] < _FOREGROUND_DEPTH])
    return (
        len(points) >= _MIN_FOREGROUND_COUNT
        and not mask_near_arm(robot, points, corrected.joints, 0.03).any()
    )


def _matches_one_finger(robot: RobotModel, alignment: Alignment, corrected: Frame) -> bool:
    """Whether only one fingertip has inliers. They may then be points of the other fingertip."""
    assert corrected.joints is not None
    tcp_from_optical = np.linalg.inv(robot.forward_kinematics(corrected.joints)) @ corrected.pose
    points = transform_points(tcp_from_optical, alignment.inliers)
    is_fingertip = (np.abs(points) < (0.02, robot.gripper.max_width, 0.02)).all(1)
    return len(np.unique(np.sign(points[is_fingertip, 1]))) == 1


def _classify_alignment(
    evidence: PoseEvidence, arm: Surface, best: Alignment, minima: list[Pose], max_offset: float
) -> tuple[Literal["confirmed", "wrong", "unconfirmed"], str]:
    frame = evidence.frame
    corrected = replace(frame, pose=frame.pose @ best.correction)
    parameters = to_parameters(best.correction)
    translation, rotation = (float(np.linalg.norm(x)) for x in parameters.reshape(2, 3))
    anchors = best.inliers if len(best.inliers) else np.array([t.centroid for t in evidence.tables])
    centroid = anchors.mean(0) if len(anchors) else np.zeros(3)
    offset = np.linalg.norm(transform_points(best.correction, centroid) - centroid)
    margins = [_compute_major_axis(best.covariance[i : i + 3, i : i + 3]) for i in (0, 3)]
    margins = [_SIGMA_COUNT * margin for margin in margins]
    is_consistent = (
        _measure_free_space_fraction(arm, corrected, _FREE_SPACE_DEPTH) < _MAX_FREE_SPACE_FRACTION
    )
    differences = [to_parameters(np.linalg.inv(best.correction) @ x) / _LIMITS for x in minima]
    is_unique = np.linalg.norm(differences, axis=1).max() < _MAX_MINIMA_SPREAD
    is_determined = is_consistent and (np.linalg.norm(margins, axis=1) < _LIMITS[2:4]).all()

    if (
        translation > _TRANSLATION_TOLERANCE
        or rotation > _ROTATION_TOLERANCE
        or offset > max_offset
    ):
        # The error is reported if it is well over its margin, and a restart confirms the minimum.
        is_significant = ((translation, rotation) > 2 * np.linalg.norm(margins, axis=1)).any()
        if is_determined and is_significant and is_unique and len(minima) > 1:
            return "wrong", (
                f"its depth fits a pose that differs by {1e3 * translation:.0f} mm and "
                f"{np.degrees(rotation):.1f}° and displaces its points by {1e3 * offset:.0f} mm"
            )
    elif is_determined and is_unique:
        errors = [
            parameters + np.r_[s * margins[0] + b * centroid, s * margins[1]]
            for s, b in product((-1, 1), (-_DEPTH_BIAS, _DEPTH_BIAS))
        ]
        if (np.linalg.norm(np.reshape(errors, (-1, 2, 3)), axis=2) < _LIMITS[2:4]).all():
            return (
                "confirmed",
                f"to within {1e3 * translation:.0f} mm and {np.degrees(rotation):.1f}°",
            )
    if _measure_free_space_fraction(
        arm, frame, _FREE_SPACE_DEPTH
    ) > _GROSS_FREE_SPACE_FRACTION and (not is_consistent or offset > max_offset):
        return "wrong", "it sees empty space where the arm is"
    if table := evidence.current_table:
        tilt = np.arccos(np.minimum(frame.pose[2, :3] @ table.normal, 1))
        if tilt > _MAX_TABLE_TILT:
            return "wrong", f"the table is tilted by {np.degrees(tilt):.0f}°"
    if not is_consistent:
        return "unconfirmed", "what it sees does not match the arm's shape"
    if len(best.inliers) < _MIN_INLIER_COUNT:
        return "unconfirmed", "it does not see the arm"
    return "unconfirmed", "it sees too little of the arm to exclude an error of 5 cm or 5°"


def _select_points(evidence: PoseEvidence, surface: Surface) -> Array:
    """Measured points near `surface` and off the table, evenly spaced, in the optical frame."""
    points = unproject_depth(evidence.frame, 1)
    points = points[mask_off_table(points, evidence.current_table)]
    points = points[np.unique(compute_voxel_keys(points, _VOXEL_SIZE), return_index=True)[1]]
    points = points[np.random.default_rng(0).permutation(len(points))[: 8 * _MAX_POINT_COUNT]]
    tree = KDTree(surface.points[::4], balanced_tree=False, compact_nodes=False)
    in_base = transform_points(evidence.frame.pose, points)
    distances = tree.query(in_base, distance_upper_bound=_SEARCH_RADIUS, eps=0.3)[0]
    return np.asarray(points[np.isfinite(distances)][:_MAX_POINT_COUNT])


def _get_table_height(evidence: PoseEvidence) -> tuple[float, float] | None:
    for frame, table, _ in evidence.references:
        if table:
            return transform_points(frame.pose, table.centroid)[2], _REFERENCE_HEIGHT_SIGMA
    return None if evidence.table_height is None else (evidence.table_height, _RIG_HEIGHT_SIGMA)


def _inherit_covariance(evidence: PoseEvidence) -> Array:
    """The uncertainty of the reference cameras' poses, as that of this camera's correction."""
    total = np.zeros((6, 6))
    for view in evidence.references:
        relative = np.linalg.inv(evidence.frame.pose) @ view.frame.pose
        adjoint = np.kron(np.eye(2), relative[:3, :3])
        adjoint[:3, 3:] = np.cross(relative[:3, 3], relative[:3, :3].T).T
        total += adjoint @ view.covariance @ adjoint.T / len(evidence.references)
    return total


def _measure_free_space_fraction(surface: Surface, frame: Frame, min_depth: float) -> float:
    """Of the part of `surface` that is in view and not occluded, the fraction that `frame` sees
    through by `min_depth` metres or more."""
    stride = len(surface.points) // _MAX_FREE_SPACE_POINT_COUNT + 1
    sparse = Surface(surface.points[::stride], surface.normals[::stride])
    points = select_visible(sparse, frame, 0.4, 0).points
    # A point next to the silhouette is seen through only if its neighbourhood is.
    residuals = measure_neighbourhood_residuals(frame, points, _SILHOUETTE_MARGIN).min(0)
    visible_count = (residuals > -min_depth).sum()
    return float((residuals > min_depth).sum() / max(visible_count, _MIN_INLIER_COUNT))


def _contradicts_references(
    evidence: PoseEvidence, objects: list[Surface], corrected: Frame
) -> bool:
    """Whether this camera or a reference sees empty space where the other sees an object. The few
    points that align may then be those of different objects."""
    own_surface = measure_object_surface(evidence.robot, corrected, evidence.current_table)
    pairs = [(own_surface, view.frame) for view in evidence.references]
    pairs += [(surface, corrected) for surface in objects]
    fractions = [_measure_free_space_fraction(*pair, _OBJECT_FREE_SPACE_DEPTH) for pair in pairs]
    return max(fractions) > _MAX_OBJECT_FREE_SPACE_FRACTION


def _compute_major_axis(covariance: Array) -> Array:
    """The direction of the largest variance, one standard deviation long."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes[:, -1] * np.sqrt(variances[-1]))
