"""From one view's tokens to a small feature at each measured point.

B is views in a batch, N patches, G points per patch, and P = N·G points.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perception.engines.precision import Float32Module
from perception.policies.modules.config import PointEncoderConfig
from perception.policies.modules.layers import compute_norm
from perception.vision.config import EncoderConfig
from perception.vision.scene import Scene, compute_chroma

_DEFAULT_SIZES = PointEncoderConfig()
WIDTH, CELL = _DEFAULT_SIZES.patch_channels, _DEFAULT_SIZES.point_channels


class PointFeatures(NamedTuple):
    """Points are in raster order."""

    patches: Tensor  # [B, N, patch_channels]
    points: Tensor  # [B, P, 3]
    usable: Tensor  # [B, P]
    cells: Tensor  # [B, P, point_channels]


class _Mixer(nn.Module):
    """A depthwise convolution and an MLP, for context such as the rim around a tray's centre."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise_conv = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        context = self.depthwise_conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        out: Tensor = x + self.mlp(self.norm(x + context))
        return out


class PointFeatureEncoder(nn.Module):
    feature_mean: Tensor
    feature_std: Tensor
    table: Tensor

    def __init__(
        self, encoder: EncoderConfig, channels: int, sizes: PointEncoderConfig = _DEFAULT_SIZES
    ) -> None:
        super().__init__()
        self.sizes, width, hidden = sizes, sizes.patch_channels, sizes.hidden_channels
        self.layout, self.grid = (encoder.rows, encoder.columns), encoder.grid
        self.register_buffer("feature_mean", torch.zeros(channels))
        self.register_buffer("feature_std", torch.ones(channels))
        self.register_buffer("table", torch.zeros(1))  # table height in the training data, m
        self.embed_features = nn.Linear(channels, width)
        self.embed_position = Float32Module(
            nn.Linear(3, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width)
        )
        self.embed_view = Float32Module(nn.Linear(2, width))
        self.mixers = nn.Sequential(*(_Mixer(width) for _ in range(sizes.mixer_count)))
        self.to_cells = nn.Linear(width, self.grid**2 * hidden)
        self.embed_cells = Float32Module(nn.Conv2d(8, hidden, 3, padding=1))
        self.mix_cells = Float32Module(nn.Conv2d(hidden, sizes.point_channels, 3, padding=1))

    def set_feature_statistics(self, sample: Scene) -> None:
        self.feature_mean.copy_(sample.features.mean((0, 1)))
        self.feature_std.copy_(sample.features.std((0, 1)).clamp(min=1e-3))

    def encode_points(self, scene: Scene) -> PointFeatures:
        features, points, usable, _, viewpoint = scene
        count = usable.sum(2, keepdim=True)
        mean = (points * usable[..., None]).sum(2) / count.clamp(min=1)
        log_range = compute_norm(mean - viewpoint[:, None, :3]).log()
        view = self.embed_view(
            torch.cat([log_range, viewpoint[:, None, 3:].expand_as(log_range)], dim=2)
        )
        x = self.embed_features((features - self.feature_mean) / self.feature_std)
        x = x + (self.embed_position(_compress_positions(mean)) + view) * count.clamp(max=1)
        x = self.mixers(x.unflatten(1, self.layout)).flatten(1, 2)

        appearance = self._compute_appearance(scene, mean[..., 2:])
        from_patches = self._to_image(self.to_cells(x).unflatten(2, (self.grid**2, -1)))
        cells = F.relu(self.embed_cells(self._to_image(appearance)) + from_patches)
        cells = self.mix_cells(cells).permute(0, 2, 3, 1).flatten(1, 2).relu()
        return PointFeatures(
            x, self.to_raster_order(points), self.to_raster_order(usable[..., None])[..., 0], cells
        )

    def to_raster_order(self, values: Tensor) -> Tensor:
        """[B, N, G, channels] to [B, P, channels]."""
        return self._to_image(values).permute(0, 2, 3, 1).flatten(1, 2)

    def add_patch_values(self, point_values: Tensor, patch_values: Tensor) -> Tensor:
        """[B, K, P] plus [B, K, N], with each patch's value at all of its points."""
        rows, columns = self.layout
        # A matrix product, since engines are slow at repeating along the last axis.
        upsampling = torch.eye(columns, device=point_values.device).repeat_interleave(self.grid, 1)
        upsampled = torch.unflatten(patch_values.float(), 2, (rows, 1, columns)) @ upsampling
        return (torch.unflatten(point_values, 2, (rows, self.grid, -1)) + upsampled).flatten(2)

    def to_patch_order(self, values: Tensor) -> Tensor:
        """[B, P] from raster order to the tokens' patch order."""
        return (
            values.view(len(values), self.layout[0], self.grid, -1, self.grid)
            .transpose(2, 3)
            .flatten(1)
        )

    def _compute_appearance(self, scene: Scene, patch_heights: Tensor) -> Tensor:
        """[B, N, G, 8]: each point's colour and height features. They are concatenated along the
        first axis, which is faster on the engines."""
        colors, z, usable = scene.colors.movedim(3, 0), scene.points[..., 2], scene.usable[None]
        height, relative_height = z - self.table, z - patch_heights
        relief = (
            2 * torch.stack([height / 0.06, height / 0.3, relative_height / 0.03]).tanh() * usable
        )
        brightness = 3 * colors.mean(0, keepdim=True) - 1.5
        return torch.cat([1.5 * compute_chroma(colors, 0), brightness, relief, usable - 1]).movedim(
            0, 3
        )

    def _to_image(self, values: Tensor) -> Tensor:
        """[B, N, G, channels] to [B, channels, rows, columns] of points."""
        blocks = values.reshape(len(values), *self.layout, self.grid, self.grid, -1)
        return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)

    def get_neighbor_indices(
        self, peaks: Tensor, distance: Tensor, reach: int
    ) -> tuple[Tensor, Tensor]:
        """The indices of a window around each peak, and a mask of those inside the image. The
        stride grows as the camera's `distance` falls."""
        rows, columns = (side * self.grid for side in self.layout)
        stride = (columns / 80 / distance).round().clamp(1, 3)
        steps = stride * torch.arange(-reach, reach + 1, device=peaks.device)
        row = ((peaks[..., None] + 0.5) / columns).floor()
        v = (row + steps)[..., None]
        u = (peaks[..., None] - row * columns + steps)[..., None, :]
        inside = v.clamp(0, rows - 1), u.clamp(0, columns - 1)
        exists = (inside[0] == v).float() * (inside[1] == u).float()
        return (inside[0] * columns + inside[1]).long().flatten(-2), exists.flatten(-2)


def _compress_positions(positions: Tensor) -> Tensor:
    """Logarithmic, so that distant points do not dominate the input range."""
    return torch.log(1 + 4 * positions.relu()) - torch.log(1 + 4 * (-positions).relu())
