"""Unprojects depth to a grid of measured surface points per patch, in the base frame."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from perception.engines.cuda_stream import CudaStream
from perception.geometry import Array
from perception.intrinsics import Intrinsics
from perception.types import CameraView
from perception.vision.config import EncoderConfig
from perception.vision.nominal_camera import use_nominal_camera
from perception.vision.tokens import EncodedObservation, Tokens

_MIN_VALID_FRACTION = 0.1  # a patch with more than 90% invalid depth has no points
_MAX_RAY_DEPTH = 2.0  # m, for a ray that meets the base plane farther away, or never
_SAMPLES_PER_SIDE = (
    4  # pixels sampled along each side of a cell; real depth has holes inside surfaces
)


@lru_cache(maxsize=4)
def _compute_sample_pixels(width: int, height: int, config: EncoderConfig) -> tuple[Array, Array]:
    """Returns u and v [S, N·G]: S pixels per patch cell, sorted by distance from its centre."""

    def compute_coordinates(size: int, patch_count: int) -> Array:
        count = patch_count * config.grid * _SAMPLES_PER_SIDE
        centres = (np.arange(count) + 0.5) * size / count
        return centres.astype(np.int32).reshape(patch_count, config.grid, _SAMPLES_PER_SIDE)

    u = compute_coordinates(width, config.columns)[None, :, None, :, None, :]
    v = compute_coordinates(height, config.rows)[:, None, :, None, :, None]
    offsets = np.arange(_SAMPLES_PER_SIDE) - (_SAMPLES_PER_SIDE - 1) / 2
    order = np.argsort(np.hypot(offsets, offsets[:, None]).ravel(), kind="stable")
    u, v = (axis.reshape(-1, _SAMPLES_PER_SIDE**2).T[order] for axis in np.broadcast_arrays(u, v))
    return u, v


class _PixelSampler:
    """Uses the camera's full-resolution pixels and rays, so resizing loses no accuracy."""

    def __init__(self, intrinsics: Intrinsics, config: EncoderConfig, device: torch.device) -> None:
        u, v = _compute_sample_pixels(intrinsics.width, intrinsics.height, config)
        self.intrinsics = intrinsics
        self.pixels = torch.from_numpy(v * intrinsics.width + u).flatten().to(device)  # [S·N·G]
        self.rays = torch.from_numpy(intrinsics.compute_rays(u, v)).float().flatten(0, 1).to(device)


class DepthUnprojector:
    def __init__(self, config: EncoderConfig, camera_count: int, device: torch.device) -> None:
        self._config, self._device = config, device
        self.streams = [CudaStream(device) for _ in range(camera_count)]
        self._samplers: dict[CudaStream, _PixelSampler] = {}
        u, v = _compute_sample_pixels(config.width, config.height, config)
        self._centre_pixels = torch.from_numpy(v[0] * config.width + u[0]).to(device)
        self._cell_indices = torch.arange(u.shape[1], device=device)
        self._priorities = torch.arange(len(u), 0.0, -1, device=device)[:, None]
        self._shape = (config.patches, config.grid**2)

    def __call__(self, encoded: EncodedObservation) -> Tokens:
        results, views = [], encoded.views
        if self._config.points == "image":
            views = tuple(map(use_nominal_camera, views))
        for stream, view in zip(self.streams, views, strict=True):
            with stream.activate():
                points, valid = self._unproject_view(stream, view)
            results.append(stream.join_main(points, valid))
        points, valid = (torch.stack(part) for part in zip(*results, strict=True))
        poses = np.stack([view.pose for view in views])
        colors = self._sample_colors(encoded.images).reshape(points.shape) / 255
        token_tensors = encoded.features, points, valid, colors
        return Tokens(encoded.stamp_ns, encoded.hand, poses, *token_tensors, encoded.memory)

    def _sample_colors(self, images: Tensor) -> Tensor:
        """In the points' order, from [V, h, w, 3] images."""
        config = self._config
        if config.point_colors == "pixel":
            return images.flatten(1, 2).index_select(1, self._centre_pixels)
        size = config.rows * config.grid, config.columns * config.grid
        means = F.adaptive_avg_pool2d(images.permute(0, 3, 1, 2).float(), size).permute(0, 2, 3, 1)
        return means.reshape(
            -1, config.rows, config.grid, config.columns, config.grid, 3
        ).transpose(2, 3)

    def _unproject_view(self, stream: CudaStream, view: CameraView) -> tuple[Tensor, ...]:
        uses_rays = self._config.points != "depth"
        if view.depth is None and not uses_rays:
            zeros = torch.zeros((*self._shape, 3), device=self._device)
            return zeros, zeros[..., 0]
        if stream not in self._samplers or self._samplers[stream].intrinsics != view.intrinsics:
            self._samplers[stream] = _PixelSampler(view.intrinsics, self._config, self._device)
        sampler = self._samplers[stream]
        if uses_rays or view.depth is None:
            pose = stream.upload_array("pose", view.pose[:3].astype("f4"))
            return stream.run(self._intersect_base_plane, pose, sampler.rays)
        is_uint16 = view.depth.dtype == np.uint16  # which PyTorch cannot index
        image = stream.upload_array("depth", view.depth.view(np.int16) if is_uint16 else view.depth)
        pose = stream.upload_array(
            "pose", (view.pose[:3] * [*[view.depth_scale] * 3, 1]).astype("f4")
        )
        return stream.run(self._compute_points, image, pose, sampler.pixels, sampler.rays)

    def _intersect_base_plane(self, pose: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
        directions = rays[: len(self._cell_indices)] @ pose[:, :3].T
        depths = -pose[2, 3] / directions[:, 2:]
        depths = torch.where(depths > 0, depths, _MAX_RAY_DEPTH).clamp(max=_MAX_RAY_DEPTH)
        points = (pose[:, 3] + depths * directions).view(*self._shape, 3)
        return points, torch.ones_like(points[..., 0])

    def _compute_points(
        self, image: Tensor, pose: Tensor, pixels: Tensor, rays: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`pose` [3, 4] also scales the image's units to metres."""
        shape, depth = self._shape, image.flatten().index_select(0, pixels)
        if depth.is_floating_point():
            depth = depth.nan_to_num(0, 0, 0).clamp(min=0)
        else:
            depth = depth.view(torch.uint16).float()
            depth = depth * (65535 - depth).sign()
        is_measured = depth.sign().view(-1, len(self._cell_indices))  # [S, N·G]

        best_priority = (is_measured * self._priorities).amax(0)
        sample_indices = (len(is_measured) - best_priority.clamp(min=1)).long() * len(
            best_priority
        ) + self._cell_indices
        has_enough_depth = (
            is_measured.mean(0).view(shape).mean(1, keepdim=True) >= _MIN_VALID_FRACTION
        )
        valid = best_priority.sign().view(shape) * has_enough_depth

        optical_points = (
            rays.index_select(0, sample_indices) * depth.index_select(0, sample_indices)[:, None]
        )
        points = torch.addmm(pose[:, 3], optical_points, pose[:, :3].T).view(*shape, 3)
        return points * valid[..., None], valid
