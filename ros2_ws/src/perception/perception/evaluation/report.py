"""The replay report: one self-contained HTML file."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import jinja2

from perception.evaluation.motion_plots import MotionPlot
from perception.evaluation.overlay import arrange_heatmaps, draw_heatmap
from perception.geometry import Array
from perception.types import Observation
from perception.vision.config import EncoderConfig

_IMAGE_WIDTH = 360


@dataclass
class ReportSection:
    """The report's content for one bag."""

    summary: dict[str, Any]
    window: float = 0  # the memory bank's window, in seconds
    # Time, and a JPEG per camera.
    images: list[tuple[float, list[str]]] = field(default_factory=list)
    # Time, and the stored frames' ages.
    memory: list[tuple[float, list[float]]] = field(default_factory=list)
    prediction_plots: list[MotionPlot] = field(default_factory=list)
    command_plots: list[MotionPlot] = field(default_factory=list)


def render_heatmap_overlays(
    observation: Observation, heatmaps: Array, config: EncoderConfig
) -> list[str]:
    """Return each camera's image with the model's heatmap overlaid, as a base64 JPEG."""
    images = []
    for frame, heatmap in zip(observation.frames, arrange_heatmaps(heatmaps, config), strict=True):
        height, width = frame.color.shape[:2]
        size = (_IMAGE_WIDTH, round(_IMAGE_WIDTH * height / width))
        image = cv2.convertScaleAbs(cv2.resize(frame.color, size), alpha=0.85)
        blended = draw_heatmap(image, heatmap)
        jpeg = cv2.imencode(
            ".jpg", cv2.cvtColor(blended, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 80]
        )[1]
        images.append(base64.b64encode(jpeg.data).decode())
    return images


def write_report(sections: list[ReportSection], path: Path) -> None:
    loader = jinja2.PackageLoader("perception.evaluation", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html").stream(sections=sections)
    page.dump(str(path), encoding="utf-8", errors="replace")
