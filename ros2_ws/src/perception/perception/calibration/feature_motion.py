"""Compares image features with the positions that a keyframe and the kinematics predict."""

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from perception.calibration.motion_samples import (
    MAX_RANGE,
    MOVED_FRACTION,
    Comparison,
    MotionSample,
    compute_uncertainty,
)
from perception.calibration.surfaces import mask_near_arm
from perception.geometry import Array, transform_points
from perception.robots.robot_model import RobotModel
from perception.sensors.depth_geometry import measure_depth_residuals, project_points
from perception.sensors.registration import to_metres
from perception.types import Frame

_IMAGE_WIDTH = 160  # pixels, to which the colour image is reduced
_CELL_SIZE, _PATCH_RADIUS = 16, 5  # pixels of the reduced image; a cell has at most one feature
_MIN_CORNER_RESPONSE = 5e-6  # of cv2.cornerMinEigenVal
_HARRIS_K = 0.06  # the response is positive if the eigenvalues' ratio is under about 15
_MIN_CORRELATION, _MIN_CONTRAST_RATIO = 0.8, 0.3
_MIN_FEATURE_COUNT = 10
_MAX_SCALE_CHANGE = 1.4  # beyond which a feature may vanish although the camera has not slipped
_FULL_SHIFT_RANGE = 0.5  # m; closer to the camera, the limit shrinks with the range
_ROLL_RADIUS = 0.25  # m from the optical axis, at which the limit applies to a roll
_ARM_MARGIN, _HAND_MARGIN = 0.03, 0.3  # m; within the second, the hand may be moving an object
_MAX_OBJECT_HEIGHT = 0.12  # m above the table; anything higher may be a person


class Keyframe:
    """The strongest corner of each cell of an image, unless it lies on an object that may move."""

    def __init__(
        self, robot: RobotModel, sample: MotionSample, image: Array, table_height: float | None
    ) -> None:
        frame = sample.frame
        assert frame.joints is not None
        pixels = _detect_corners(image)
        points = _unproject_pixels(frame, pixels)
        is_static = np.isfinite(points[:, 2])
        is_static &= ~mask_near_arm(robot, points, frame.joints, _ARM_MARGIN)
        hand = robot.forward_kinematics(frame.joints)[:3, 3]
        is_near_hand = np.linalg.norm(points - hand, axis=1) < _HAND_MARGIN
        if table_height is None:
            is_static &= ~is_near_hand
        else:
            max_heights = np.where(is_near_hand, 0.01, _MAX_OBJECT_HEIGHT)
            is_static &= points[:, 2] - table_height < max_heights
        self._sample, self._image = sample, image
        self._pixels, self._points = pixels[is_static], points[is_static]
        self._distances = transform_points(np.linalg.inv(frame.pose), self._points)[:, 2]
        self._was_tracked = np.zeros(len(self._points), bool)  # so it is not sensor noise
        self.is_stale = False  # whether the last comparison would be better with a new keyframe

    @property
    def has_features(self) -> bool:
        return len(self._points) >= _MIN_FEATURE_COUNT

    def compare_sample(
        self, sample: MotionSample, image: Array, max_shift: float, counts_lost: bool
    ) -> Comparison:
        """With `counts_lost`, a feature that has vanished counts as moved."""
        frame, self.is_stale = sample.frame, True
        optical = transform_points(np.linalg.inv(frame.pose), self._points)
        expected, is_in_view = project_points(frame.intrinsics, optical)
        expected = (expected + 0.5) / _get_image_scale(frame) - 0.5
        indices = np.flatnonzero(is_in_view & _mask_inside(expected, image))
        if len(indices) < _MIN_FEATURE_COUNT:
            return Comparison()
        points, distances = self._points[indices], optical[indices, 2]
        pixels, correlations, contrasts = _track_features(
            self._image, self._pixels[indices], image, expected[indices]
        )
        measured = _unproject_pixels(frame, pixels)
        shifts = np.linalg.norm(measured - points, axis=1)
        nominal = max_shift * np.minimum(distances / _FULL_SHIFT_RANGE, 1)
        shift_errors, rotation_error = compute_uncertainty(self._sample, sample, distances)
        limits = np.maximum(nominal, shift_errors)
        is_tracked = (correlations > _MIN_CORRELATION) & np.isfinite(shifts)
        is_rigid = _mask_rigid(points[is_tracked], measured[is_tracked], float(np.median(nominal)))
        is_tracked[is_tracked] = is_rigid | (shifts < limits)[is_tracked]
        # A feature that travels with a wrist camera is a shadow, a highlight or a held object.
        flows = np.linalg.norm([pixels, expected[indices]] - self._pixels[indices], axis=2)
        is_attached = (flows[0] < flows[1] / 2) & (flows[1] > _PATCH_RADIUS / 2)
        is_tracked &= ~is_attached | (shifts < limits)
        self._was_tracked[indices[is_tracked & (shifts < limits)]] = True

        # Darkness, occlusion, blur and a change of scale also make a feature vanish.
        is_lost = counts_lost & self._was_tracked[indices] & ~is_tracked & ~is_attached
        is_lost &= (contrasts > _MIN_CONTRAST_RATIO) & np.isfinite(shifts)
        is_lost &= measure_depth_residuals(frame, points) > -limits
        is_lost &= sample.stamp_error.compute_displacement(distances) < nominal / 2
        is_lost &= np.abs(np.log(distances / self._distances[indices])) < np.log(_MAX_SCALE_CHANGE)
        count = (is_tracked | is_lost).sum()
        if count < _MIN_FEATURE_COUNT:
            return Comparison()
        has_moved = bool((is_lost | is_tracked & (shifts > limits)).sum() > MOVED_FRACTION * count)
        if is_tracked.sum() < _MIN_FEATURE_COUNT / 2:
            return Comparison(has_moved or None)
        # A roll leaves the middle of the image where it was.
        roll = _measure_roll(expected[indices[is_tracked]], pixels[is_tracked])
        max_roll = max_shift / _ROLL_RADIUS
        has_moved |= bool(
            is_tracked.sum() >= _MIN_FEATURE_COUNT and roll > max_roll + rotation_error
        )
        # A keyframe that shows a shift is kept, since the next one would hide it.
        is_unshifted = bool(np.median((shifts / nominal)[is_tracked]) < 0.5) and not has_moved
        is_unshifted &= roll < max_roll / 2
        is_sparse = is_tracked.sum() < 0.6 * len(self._points)
        self.is_stale = is_unshifted and bool(is_sparse or (limits > nominal).mean() > 0.5)
        return Comparison(has_moved, float(np.median(shifts[is_tracked])), is_unshifted)


def reduce_image(frame: Frame) -> Array:
    factor = 1 / _get_image_scale(frame)
    gray = cv2.cvtColor(frame.color, cv2.COLOR_RGB2GRAY)
    return cv2.resize(gray, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def _get_image_scale(frame: Frame) -> int:
    return max(frame.intrinsics.width // _IMAGE_WIDTH, 1)


def _mask_inside(pixels: Array, image: Array) -> Array:
    upper = np.array(image.shape[::-1]) - 1 - _PATCH_RADIUS
    return np.asarray(((pixels >= _PATCH_RADIUS) & (pixels <= upper)).all(1))


def _unproject_pixels(frame: Frame, pixels: Array) -> Array:
    """[F, 3] in the base frame for pixels of the reduced image; NaN without depth."""
    assert frame.depth is not None
    if not len(pixels):
        return np.empty((0, 3))  # which OpenCV does not undistort
    full = (pixels + 0.5) * _get_image_scale(frame) - 0.5
    u, v = np.rint(full).clip(0, np.array(frame.depth.shape[::-1]) - 1).astype(int).T
    depth = to_metres(frame.depth[v, u], frame.depth_scale)
    depth[depth > MAX_RANGE] = np.nan
    return transform_points(frame.pose, frame.intrinsics.compute_rays(*full.T) * depth[:, None])


def _mask_rigid(before: Array, after: Array, tolerance: float) -> Array:
    """[F] whether each point has kept its distance to most others. A false match has not."""
    is_preserved = np.abs(cdist(before, before) - cdist(after, after)) < tolerance
    return np.asarray(is_preserved.sum(1) > len(before) / 2)


def _measure_roll(before: Array, after: Array) -> float:
    """Radians by which most lines between two distant pixels have rotated in one direction."""
    lines = [np.subtract.outer(x, x) for x in (before @ (1, 1j), after @ (1, 1j))]
    is_long = np.abs(lines[0]) > 2 * _CELL_SIZE
    if not is_long.any():
        return 0.0
    angles = np.angle(lines[1][is_long] / lines[0][is_long])
    low, high = np.quantile(angles, (1 - MOVED_FRACTION, MOVED_FRACTION))
    return float(max(low, -high, 0))


def _detect_corners(image: Array) -> Array:
    """[F, 2] pixels."""
    inner = slice(_PATCH_RADIUS, -_PATCH_RADIUS)
    response = cv2.cornerMinEigenVal(image, 5)[inner, inner]
    response *= cv2.cornerHarris(image, 5, 3, _HARRIS_K)[inner, inner] > 0  # not on an edge
    rows, columns = (size // _CELL_SIZE for size in response.shape)
    cells = response[: rows * _CELL_SIZE, : columns * _CELL_SIZE]
    cells = cells.reshape(rows, _CELL_SIZE, columns, _CELL_SIZE).swapaxes(1, 2)
    cells = cells.reshape(rows * columns, _CELL_SIZE**2)
    origins = _CELL_SIZE * np.array(np.divmod(np.arange(len(cells)), columns)) + _PATCH_RADIUS
    pixels = (origins + np.divmod(cells.argmax(1), _CELL_SIZE))[::-1].T.astype(float)
    return np.asarray(pixels[cells.max(1) > _MIN_CORNER_RESPONSE])


def _track_features(
    source: Array, pixels: Array, target: Array, expected: Array
) -> tuple[Array, Array, Array]:
    """Each feature's pixel in `target`, its patch's normalized correlation there, and the ratio
    of the target's contrast at `expected` to the source's."""
    # The homography removes the scale and rotation that the camera's known motion causes.
    homography = cv2.findHomography(pixels, expected)[0]
    if homography is None:
        return expected, np.zeros(len(pixels)), np.zeros(len(pixels))
    warped = cv2.warpPerspective(
        source, homography, target.shape[::-1], None, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE
    )
    # Lucas-Kanade assumes constant brightness, and the exposure may have changed.
    gain = (np.median(target[::4, ::4]) + 1) / (np.median(warped[::4, ::4]) + 1)
    start = cv2.perspectiveTransform(pixels[:, None], homography)[:, 0].astype(np.float32)
    window = (2 * _PATCH_RADIUS + 1,) * 2
    template = _sample_patches(warped, start)
    warped = cv2.convertScaleAbs(warped, alpha=gain)
    results, correlations = [], []
    for level_count in (0, 3):  # coarse levels find large shifts, but a moving object misleads them
        initial_pixels = expected.astype(np.float32)
        result = cv2.calcOpticalFlowPyrLK(
            warped,
            target,
            start,
            initial_pixels,
            winSize=window,
            maxLevel=level_count,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
            minEigThreshold=0,
        )[0]
        patches = _sample_patches(target, result)
        norms = np.linalg.norm(patches, axis=1) * np.linalg.norm(template, axis=1)
        results.append(result)
        correlations.append((patches * template).sum(1) / (norms + 1e-6))
    is_coarse = correlations[1] > correlations[0] + 0.02
    contrasts = _sample_patches(target, expected).std(1) / (template.std(1) + 1e-6)
    return (
        np.where(is_coarse[:, None], results[1], results[0]),
        np.maximum(*correlations),
        contrasts,
    )


def _sample_patches(image: Array, pixels: Array) -> Array:
    """[F, N] intensities around `pixels`, less each patch's mean."""
    offsets = np.mgrid[-_PATCH_RADIUS : _PATCH_RADIUS + 1, -_PATCH_RADIUS : _PATCH_RADIUS + 1]
    u, v = (pixels.T[..., None] + offsets.reshape(2, 1, -1)).astype(np.float32)
    patches = cv2.remap(
        image.astype(np.float32), u, v, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    return np.asarray(patches - patches.mean(1, keepdims=True))
