"""Label propagation: each patch takes the labels of its most similar patches in earlier frames.

L is labels with the background, K keypoints, N patches, and D feature channels.
"""

from collections import deque

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.engines.runtime import Runtime
from perception.geometry import Array
from perception.vision.config import EncoderConfig
from perception.vision.encoder import build_encoder_network
from perception.vision.preprocessing import resize_image

_CONTEXT_FRAME_COUNT = 12  # recent frames, in addition to the first frame
_TOP_K, _TEMPERATURE = 10, 0.1
_DISTANCE_PENALTY = 0.1  # subtracted from the similarity, per image length of distance
_BACKGROUND_WEIGHT = 0.65  # below 1, since every patch on an object's edge contains background
_MIN_COMPONENT_FRACTION = 0.1  # of the area of a label's largest connected component
_UPSAMPLE_FACTOR, _FILTER_ITERATIONS, _COLOR_SIGMA = 4, 3, 13  # of the bilateral upsampling
_KEYPOINT_SIGMA, _KEYPOINT_RADIUS = 0.7, 2.5  # in patches: of the heatmap; of the centroid window
_MIN_KEYPOINT_SCORE = 0.05  # heatmap peak below which a keypoint is not visible


class LabelPropagator:
    def __init__(
        self, config: EncoderConfig, runtime: Runtime, image: Array, mask: Array, points: Array
    ) -> None:
        """`mask` [H, W] holds 0 for the background, and 1, 2, …. `points` [K, 2] are x and y."""
        self._config, self._device = config, runtime.device
        self._engine = runtime.load(build_encoder_network(config, 1))
        self._grid_shape, self._image_shape = (config.rows, config.columns), mask.shape
        # A patch's width and height, in pixels.
        self._patch_size = torch.tensor(mask.shape[::-1]) / torch.tensor(self._grid_shape[::-1])
        self._patch_centres = (
            torch.cartesian_prod(*map(torch.arange, self._grid_shape)).flip(1) + 0.5
        )
        self._distance_penalty = (
            _DISTANCE_PENALTY
            * torch.cdist(self._patch_centres, self._patch_centres)
            / max(self._grid_shape)
        )
        masks = [mask == label for label in range(mask.max() + 1)]
        areas = (_find_components(label_mask)[1] for label_mask in masks)
        self._component_counts = [
            int((x > _MIN_COMPONENT_FRACTION * x.max(initial=0)).sum()) for x in areas
        ]
        probabilities = torch.tensor(np.array(masks)).float()
        self._first_frame = (
            self._extract_features(image),
            self._build_labels(probabilities, torch.tensor(points).float()),
        )
        self._recent_frames: deque[tuple[Tensor, Tensor]] = deque(maxlen=_CONTEXT_FRAME_COUNT)

    def __call__(self, image: Array) -> tuple[Array, Array]:
        """Returns the mask and keypoints of the next image. Keypoints are NaN if not visible."""
        features, label_count = self._extract_features(image), len(self._component_counts)
        propagated = self._propagate_labels(features)
        probabilities = propagated[:label_count].unflatten(1, self._grid_shape)
        upsampled = _upsample_bilateral(probabilities, image)
        spurious = self._find_spurious_components(_compute_label_map(upsampled))
        probabilities = _move_to_background(probabilities, F.max_pool2d(spurious, _UPSAMPLE_FACTOR))
        upsampled = _move_to_background(upsampled, spurious)
        heatmaps = propagated[label_count:]
        is_near = (
            torch.cdist(self._patch_centres[heatmaps.argmax(1)], self._patch_centres)
            < _KEYPOINT_RADIUS
        )
        points = F.normalize(heatmaps * is_near, p=1) @ self._patch_centres * self._patch_size - 0.5
        points[heatmaps.amax(1) < _MIN_KEYPOINT_SCORE] = torch.nan
        self._recent_frames.append((features, self._build_labels(probabilities, points)))
        return _compute_label_map(
            F.interpolate(upsampled[None], self._image_shape, mode="bilinear")[0]
        ), points.numpy()

    def _extract_features(self, image: Array) -> Tensor:
        pixels = resize_image(torch.tensor(image), self._config).to(self._device)
        return F.normalize(self._engine(pixels)[0][0].cpu())

    def _build_labels(self, probabilities: Tensor, points: Tensor) -> Tensor:
        """[N, L + K]"""
        distances = ((points[:, None] + 0.5) / self._patch_size - self._patch_centres).norm(dim=2)
        heatmaps = (-((distances / _KEYPOINT_SIGMA) ** 2) / 2).exp().nan_to_num()
        return torch.cat(
            [F.adaptive_avg_pool2d(probabilities, self._grid_shape).flatten(1), heatmaps]
        ).T

    def _propagate_labels(self, features: Tensor) -> Tensor:
        """[L + K, N]"""
        frames = (self._first_frame, *self._recent_frames)
        matches = [
            (features @ context_features.T - self._distance_penalty).topk(
                min(_TOP_K, len(context_features))
            )
            for context_features, _ in frames
        ]
        votes = torch.cat(
            [labels[x.indices] for (_, labels), x in zip(frames, matches, strict=True)], 1
        )
        similarities = torch.cat([x.values for x in matches], dim=1)
        threshold = similarities.topk(matches[0].values.shape[1]).values[:, -1:]
        weights = (
            (similarities / _TEMPERATURE)
            .masked_fill(similarities < threshold, -torch.inf)
            .softmax(1)
        )
        return (weights[..., None] * votes).sum(1).T

    def _find_spurious_components(self, label_map: Array) -> Tensor:
        """[L, h, w]. Small components beyond a label's initial count are false matches."""
        spurious = np.zeros((len(self._component_counts), *label_map.shape), "u1")
        for label, initial_count in list(enumerate(self._component_counts))[1:]:
            components, areas = _find_components(label_map == label)
            if len(areas) > initial_count:
                spurious[label] = np.isin(
                    components, 1 + np.flatnonzero(areas < np.sort(areas)[-initial_count] / 2)
                )
        return F.max_pool2d(torch.from_numpy(spurious).float(), 3, 1, 1)  # dilate by one cell


def _move_to_background(probabilities: Tensor, spurious: Tensor) -> Tensor:
    """Moves the probability mass inside the `spurious` mask to label 0."""
    moved = probabilities * spurious
    return torch.cat([probabilities[:1] + moved.sum(0), (probabilities - moved)[1:]])


def _find_components(mask: Array) -> tuple[Array, Array]:
    """Returns the connected components, numbered from 1, and their areas."""
    _, components, stats, _ = cv2.connectedComponentsWithStats(mask.astype("u1"))
    return components, stats[1:, cv2.CC_STAT_AREA]


def _compute_label_map(probabilities: Tensor) -> Array:
    return (
        torch.cat([_BACKGROUND_WEIGHT * probabilities[:1], probabilities[1:]])
        .max(0)
        .indices.byte()
        .numpy()
    )


def _upsample_bilateral(probabilities: Tensor, image: Array) -> Tensor:
    """Upsamples `probabilities` with a joint bilateral filter, so that they follow image edges."""
    upsampled = F.interpolate(probabilities[None], scale_factor=_UPSAMPLE_FACTOR, mode="bilinear")[
        0
    ]
    colors = cv2.resize(image, upsampled.shape[:0:-1], interpolation=cv2.INTER_AREA)
    guide = torch.from_numpy(colors).permute(2, 0, 1).float()

    def gather_neighbours(values: Tensor) -> Tensor:
        padded = F.pad(values[:, None], (2, 2, 2, 2), mode="replicate")
        return F.unfold(padded, 3, dilation=2).view(len(values), 9, *values.shape[1:])

    weights = (
        -(gather_neighbours(guide) - guide[:, None]).square().sum(0) / (2 * _COLOR_SIGMA**2)
    ).softmax(0)
    for _ in range(_FILTER_ITERATIONS):
        upsampled = (gather_neighbours(upsampled) * weights).sum(1)
    return upsampled
