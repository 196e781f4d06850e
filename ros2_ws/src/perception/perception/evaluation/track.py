"""`perception track`: evaluate an encoder by propagating labels through a recording."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from perception.datasets.video_sources import VideoSource, find_video_sources
from perception.engines.runtime import choose_runtime
from perception.errors import InputError, PerceptionError
from perception.evaluation.masks import MAX_LABELS, IouAccumulator, LabelMap, list_mask_files
from perception.evaluation.video_writer import VideoWriter
from perception.geometry import Array
from perception.policies.factory import load_config
from perception.types import SECOND
from perception.utils.files import write_json
from perception.vision.backbone import resolve_encoder_config
from perception.vision.config import EncoderConfig
from perception.vision.label_propagation import LabelPropagator

_log = logging.getLogger(__name__)

_DEFAULT_BLOCKS, _DEFAULT_PATCHES = 12, 972  # unless the options or the backbone override them
_HUES = (np.arange(MAX_LABELS + 1) * 111 % 180).astype("u1")  # consecutive hues are far apart
_COLORS = cv2.cvtColor(np.dstack([_HUES, *np.full((2, len(_HUES)), 255, "u1")]), cv2.COLOR_HSV2RGB)[
    0
]


@dataclass(frozen=True)
class TrackingConfig:
    source: Path
    topic: str | None = None
    mask: Path | None = None
    points: list[list[float]] = field(default_factory=list)  # x and y in the first frame
    truth_directory: Path | None = None  # a directory with a ground-truth mask per frame
    model_directory: Path | None = None  # the model whose encoder is used
    engine: str = "auto"
    encoder_overrides: dict[str, Any] = field(default_factory=dict)  # `EncoderConfig` fields


def track_labels(config: TrackingConfig, output_directory: Path) -> dict[str, Any]:
    """Return the summary that is also written to `summary.json`."""
    if not config.mask and (config.truth_directory or not config.points):
        raise PerceptionError("Pass the first frame's --mask, or a --point without --truth.")
    source, *other_sources = find_video_sources([config.source], config.topic)
    if other_sources:
        names = ", ".join(other.topic or str(other.path) for other in (source, *other_sources)[:6])
        raise PerceptionError(f"There are several recordings: {names}. Pass one, or --topic.")
    output_directory.mkdir(parents=True, exist_ok=True)
    summary = _track_source(config, source, output_directory)
    write_json(output_directory / "summary.json", summary)
    return summary


def _track_source(
    config: TrackingConfig, source: VideoSource, output_directory: Path
) -> dict[str, Any]:
    images = _read_images(source)
    first_image = next(images)
    size = first_image.shape[1], first_image.shape[0]
    label_map = LabelMap(config.mask, size) if config.mask else None
    mask = label_map.first_mask if label_map else np.zeros(first_image.shape[:2], int)
    points = np.array(config.points, float).reshape(-1, 2)
    if len(points) > MAX_LABELS or not ((points >= 0) & (points < size)).all():
        raise PerceptionError(
            f"Pass at most {MAX_LABELS} points, within {size[0]}×{size[1]} pixels."
        )
    truth_paths = list_mask_files(config.truth_directory) if config.truth_directory else []
    if truth_paths and len(truth_paths) != (frame_count := sum(1 for _ in source)):
        raise PerceptionError(
            f"{config.truth_directory} has {len(truth_paths)} masks, for {frame_count} frames."
        )
    if label_map and truth_paths and not label_map.read_mask(truth_paths[0]).any():
        raise PerceptionError(f"{truth_paths[0]} has none of the labels of {config.mask}.")
    encoder_config = _select_encoder_config(config, size)
    propagator = LabelPropagator(
        encoder_config, choose_runtime(config.engine), first_image, mask, points
    )

    def propagate_labels() -> Iterator[tuple[Array, Array, Array]]:
        for image in images:
            if image.shape != first_image.shape:
                raise PerceptionError(f"The images of {source.path} differ in size.")
            yield image, *propagator(image)

    iou = IouAccumulator()
    results = chain([(first_image, mask, points)], propagate_labels())
    with VideoWriter(output_directory / "overlay.mp4", _estimate_frame_rate(source)) as video:
        for index, (image, mask, points) in enumerate(
            tqdm(results, "tracking", unit="frame", mininterval=1)
        ):
            video.write_frame(_draw_overlay(image, mask, points))
            if len(points):
                _append_points(output_directory / "points.csv", index, points)
            if label_map:
                (output_directory / "masks").mkdir(exist_ok=True)
                label_map.write_mask(mask, output_directory / f"masks/{index:06d}.png")
            if label_map and truth_paths and index:  # the first mask is the input
                iou.add_masks(mask, label_map.read_mask(truth_paths[index]))
    summary = {"frames": index + 1, "encoder": encoder_config.model_dump(exclude_none=True)}
    if label_map and (means := iou.compute_means()):
        summary["mean_iou"] = round(float(np.mean(list(means.values()))), 3)
        summary["iou"] = {
            label_map.get_label_name(label): round(x, 3) for label, x in means.items()
        }
    return summary


def _append_points(path: Path, frame_index: int, points: Array) -> None:
    """Write a CSV row for each visible point, after the header if `frame_index` is 0."""
    rows = np.c_[np.full(len(points), frame_index), np.arange(len(points)), points]
    header = "" if frame_index else "frame,point,x,y"
    with path.open("a") as file:
        visible_rows = rows[np.isfinite(rows).all(1)]
        np.savetxt(file, visible_rows, "%d,%d,%.1f,%.1f", header=header, comments="")


def _read_images(source: VideoSource) -> Iterator[Array]:
    """Repeat the previous image for a corrupt one, so that frame indices are preserved."""
    image = None
    for index, (_, decode) in enumerate(source):
        try:
            image = decode()
        except InputError as error:
            if image is None:
                raise
            _log.warning("Frame %d is replaced by the previous frame: %s", index, error)
        yield image


def _select_encoder_config(config: TrackingConfig, size: tuple[int, int]) -> EncoderConfig:
    if config.model_directory:
        return load_config(config.model_directory).encoder
    rows = max(round(math.sqrt(_DEFAULT_PATCHES * size[1] / size[0])), 1)
    return resolve_encoder_config(
        config.encoder_overrides, {"blocks": _DEFAULT_BLOCKS}, (_DEFAULT_PATCHES // rows, rows)
    )


def _estimate_frame_rate(source: VideoSource) -> float:
    periods = np.diff([stamp_ns for stamp_ns, _ in islice(source, 10)])
    return (
        float(np.clip(SECOND / np.median(periods[periods > 0]), 1, 120))
        if (periods > 0).any()
        else 10.0
    )


def _draw_overlay(image: Array, mask: Array, points: Array) -> Array:
    """Return the image with the mask and points drawn on it, in BGR."""
    blended = cv2.addWeighted(image, 0.55, _COLORS[mask], 0.45, 0)
    overlay = cv2.cvtColor(np.where(mask[..., None] > 0, blended, image), cv2.COLOR_RGB2BGR)
    for color, point in zip(_COLORS.tolist(), points, strict=False):
        if np.isfinite(point).all():
            for radius, fill in ((6, (255, 255, 255)), (4, color)):
                cv2.circle(overlay, point.round().astype(int).tolist(), radius, fill, cv2.FILLED)
    return overlay
