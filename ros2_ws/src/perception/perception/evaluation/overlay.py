"""Draws a policy's heatmap, plan and status on an RGB image."""

import textwrap

import cv2
import numpy as np

from perception.geometry import Array, Pose, transform_points
from perception.sensors.depth_geometry import project_points
from perception.types import ActionChunk, CameraView
from perception.vision.config import EncoderConfig

PLAN_COLOR = (255, 70, 200)  # RGB; no simulated object has it

_HEATMAP_COLOR = (255, 240, 0)
_MIN_PEAK = 0.05  # keeps an occluded target's near-zero heatmap from being scaled to a peak
_OUTLINE_COLOR = (30, 30, 30)
_SUBPIXEL_BITS = 3
_FONT_SCALE, _CHARACTER_WIDTH, _LINE_HEIGHT, _MARGIN = 0.65, 11, 26, 10  # the last three in pixels


def arrange_heatmaps(heatmaps: Array, config: EncoderConfig) -> Array:
    """`Policy.heatmap`, whose order is by patch, as [V, H, W] images of each camera's view."""
    cells = heatmaps.reshape(-1, config.rows, config.columns, config.grid, config.grid)
    return cells.swapaxes(2, 3).reshape(len(cells), config.rows * config.grid, -1)


def draw_heatmap(image: Array, heatmap: Array) -> Array:
    """Returns a new image. `heatmap` covers the same view, at any resolution."""
    resized = cv2.resize(np.nan_to_num(heatmap, posinf=0).clip(0), image.shape[1::-1])
    alpha = np.sqrt(resized / max(float(resized.max()), _MIN_PEAK), dtype=np.float32)
    color = cv2.merge([np.full(alpha.shape, x, np.uint8) for x in _HEATMAP_COLOR])
    return cv2.blendLinear(image, color, 1 - alpha, alpha)


def get_plan_positions(hand: Pose, chunk: ActionChunk | None) -> Array:
    """[P, 3]: the hand, and then each target. Empty for a hold."""
    if chunk is None or len(chunk.times) == 0:
        return np.empty((0, 3))
    return np.vstack([hand[:3, 3], chunk.poses[:, :3, 3]])


def draw_plan(image: Array, view: CameraView, positions: Array) -> None:
    """Draws in place. `image` may have another resolution than `view`."""
    intrinsics = view.intrinsics
    points = transform_points(np.linalg.inv(view.pose), positions)
    pixels, is_in_view = project_points(intrinsics, points)
    scale = np.divide(image.shape[1::-1], (intrinsics.width, intrinsics.height))
    pixels = (((pixels[is_in_view] + 0.5) * scale - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    for color, size in ((_OUTLINE_COLOR, 4), (PLAN_COLOR, 3)) if len(pixels) else ():
        cv2.polylines(image, [pixels], False, color, 2 * size - 4, cv2.LINE_AA, _SUBPIXEL_BITS)
        for pixel in pixels[1:].tolist():
            radius = size << _SUBPIXEL_BITS
            cv2.circle(image, pixel, radius, color, cv2.FILLED, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_caption(image: Array, text: str) -> None:
    """Draws in place, over a dark band at the bottom."""
    columns = max((image.shape[1] - 2 * _MARGIN) // _CHARACTER_WIDTH, 8)
    if lines := textwrap.wrap(text, columns, max_lines=3, placeholder="..."):
        band = image[-(len(lines) * _LINE_HEIGHT + _MARGIN) :]
        band //= 4
        font, white = cv2.FONT_HERSHEY_SIMPLEX, (255, 255, 255)
        for row, line in enumerate(lines, 1):
            origin = _MARGIN, row * _LINE_HEIGHT - 2
            cv2.putText(band, line, origin, font, _FONT_SCALE, white, lineType=cv2.LINE_AA)
