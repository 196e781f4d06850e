"""CameraInfo, read as REP 104 defines it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from perception.config.calibration_files import IntrinsicsConfig
from perception.config.rig import strip_transport
from perception.errors import InputError
from perception.intrinsics import Intrinsics

_PINHOLE_MODELS = ("plumb_bob", "rational_polynomial", "radtan", "brown_conrady")
_FISHEYE_MODELS = ("equidistant", "fisheye", "kannala_brandt")
_PINHOLE_COEFFICIENT_COUNTS = (4, 5, 8, 12, 14)  # OpenCV's; Orbbec sends 8 under plumb_bob
_RECTIFIED_WORDS = {"rect", "rectified", "undistorted"}


@lru_cache(maxsize=16)
def is_rectified(image_topic: str) -> bool:
    """Whether the image's own name, not its camera's, is that of a rectified image.

    RealSense's `image_rect_raw` keeps its D. The ZED has `rect/image`.
    """
    parent, name = f"/{strip_transport(image_topic)}".split("/")[-2:]
    words = set(name.split("_"))
    return "raw" not in words and not _RECTIFIED_WORDS.isdisjoint({parent, *words})


def infer_rectification(image_topic: str, p: Sequence[float], d: Sequence[float]) -> bool:
    """The name must agree with the calibration: a rectified image is defined by P (REP 104)."""
    if not is_rectified(image_topic):
        return False
    if not p[0] and any(d):
        raise InputError(
            f"{image_topic} is named as rectified, but its calibration has distortion and no "
            "projection matrix; set the camera's `rectified` to true or false in the rig"
        )
    return True


def get_projection(config: IntrinsicsConfig) -> Sequence[float]:
    """Zeros if the calibration has none, as in a CameraInfo."""
    return config.projection_matrix.data if config.projection_matrix else (0.0,) * 12


def from_message(info: Any, rectified: bool) -> Intrinsics:
    size = (info.width, info.height)
    full = _make_full_intrinsics(size, info.k, info.p, info.distortion_model, info.d, rectified)
    roi = info.roi
    cropped = full.crop_to_roi(
        roi.x_offset, roi.y_offset, roi.width or size[0], roi.height or size[1]
    )
    binning_x, binning_y = info.binning_x or 1, info.binning_y or 1
    return replace(
        cropped,
        width=cropped.width // binning_x,
        height=cropped.height // binning_y,
        fx=cropped.fx / binning_x,
        fy=cropped.fy / binning_y,
        cx=cropped.cx / binning_x,
        cy=cropped.cy / binning_y,
    )


def from_config(config: IntrinsicsConfig, rectified: bool) -> Intrinsics:
    return _make_full_intrinsics(
        (config.image_width, config.image_height),
        config.camera_matrix.data,
        get_projection(config),
        config.distortion_model,
        config.distortion_coefficients.data,
        rectified,
    )


def _make_full_intrinsics(
    size: tuple[int, int],
    k: Sequence[float],
    p: Sequence[float],
    model: str,
    d: Sequence[float],
    rectified: bool,
) -> Intrinsics:
    values = (p[0], p[5], p[2], p[6]) if rectified and p[0] else (k[0], k[4], k[2], k[5])
    fx, fy, cx, cy = map(float, values)
    if not (fx > 0 and fy > 0 and np.isfinite([fx, fy, cx, cy, *d]).all()):
        raise InputError(
            "the intrinsics are zeros or not numbers, so the camera is uncalibrated; "
            "calibrate it and name the file under `intrinsics` in the rig"
        )
    is_fisheye = model in _FISHEYE_MODELS and not rectified
    coefficients = _read_distortion(model, tuple(map(float, d))) if any(d) and not rectified else ()
    return Intrinsics(*size, fx, fy, cx, cy, coefficients, is_fisheye)


def _read_distortion(model: str, d: tuple[float, ...]) -> tuple[float, ...]:
    """The coefficients in OpenCV's order."""
    if model in _PINHOLE_MODELS and len(d) in _PINHOLE_COEFFICIENT_COUNTS:
        return d
    if model in _FISHEYE_MODELS and len(d) >= 4 and not any(d[4:]):
        return d[:4]
    # Orbbec puts k1 to k4 in the rational model's positions: k1 k2 p1 p2 k3 k4 k5 k6.
    if model in _FISHEYE_MODELS and len(d) == 8 and not any(d[2:4] + d[6:]):
        return d[:2] + d[4:6]
    raise InputError(
        f"distortion {model!r} with {len(d)} terms is unknown; "
        "use plumb_bob (5), rational_polynomial (8) or equidistant (4)"
    )
