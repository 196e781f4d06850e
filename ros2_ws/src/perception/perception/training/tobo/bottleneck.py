"""Token Bottleneck (Kim et al., 2025): reconstructs a later, masked frame from one token.

B is pairs, N patches, and K the visible patches (hints).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perception.vision.config import EncoderConfig
from perception.vision.scene import gather_points
from perception.vision.vit import TransformerBlock, ViT

_HEAD_CHANNELS = 32  # per decoder attention head
_TARGET_CONSTANT = 0.5  # see `compute_targets`


class TokenBottleneck(nn.Module):
    """The decoder has self-attention only, so the token is its only input from the first frame."""

    def __init__(self, vit: ViT, config: EncoderConfig, width: int, depth: int) -> None:
        super().__init__()
        self.vit, self._config = vit.requires_grad_(True), config
        vit.positions.requires_grad_(False)  # so that they stay valid at any input size
        # A pretrained class token has a large constant offset, which would dominate its signal.
        self.embed_token = nn.Sequential(
            nn.BatchNorm1d(vit.channels, affine=False), nn.Linear(vit.channels, width)
        )
        self.embed_hints = nn.Sequential(nn.LayerNorm(vit.channels), nn.Linear(vit.channels, width))
        self.places = nn.Parameter(make_fourier_features(config.rows, config.columns, width))
        blocks = (
            TransformerBlock(width, width // _HEAD_CHANNELS, 4 * width, 1e-6) for _ in range(depth)
        )
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.to_pixels = nn.Linear(width, 3 * config.patch**2 + 1)
        with torch.no_grad():  # the initial prediction is the mean colour
            self.to_pixels.weight.mul_(0.05)
            self.to_pixels.bias.zero_()[-1] = 1

    def encode_class_token(self, images: Tensor) -> Tensor:
        """Returns [B, D]."""
        token: Tensor = self.vit.norm(
            self.vit.encode_tokens(self.vit.embed_patches(images), query_count=1)[:, 0]
        )
        return token

    def encode_hints(self, images: Tensor, visible_indices: Tensor) -> Tensor:
        """Returns [B, 1 + K, D]: the class token and the visible patches, encoded on their own."""
        x = self.vit.norm(
            self.vit.encode_tokens(gather_points(self.vit.embed_patches(images), visible_indices))
        )
        return torch.cat([x[:, :1], x[:, self.vit.extras.shape[1] :]], dim=1)

    def decode_patches(
        self, token: Tensor, hints: Tensor, visible_indices: Tensor, masked_indices: Tensor
    ) -> Tensor:
        """Predicts `compute_targets` of the masked patches."""
        hint_embeddings = self.embed_hints(hints[:, 1:]) + self.places[visible_indices]
        token_embedding = self.embed_token(token)[:, None]
        # Multiplying by Fourier features can express a spatial layout from the first step. With
        # plain mask tokens, learning to attend to the token takes far longer than a CPU run.
        x = torch.cat(
            [token_embedding, hint_embeddings, (1 + token_embedding) * self.places[masked_indices]],
            dim=1,
        )
        predicted: Tensor = self.to_pixels(self.blocks(x)[:, -masked_indices.shape[1] :])
        return predicted

    def sample_mask(self, image_count: int, mask_ratio: float) -> tuple[Tensor, Tensor]:
        """Returns the indices of the visible and of the masked patches, for each image."""
        patch_count = self._config.patches
        order = torch.rand(image_count, patch_count).argsort(1).to(self.places.device)
        visible_count = min(max(round(patch_count * (1 - mask_ratio)), 1), patch_count - 1)
        return order[:, :visible_count], order[:, visible_count:]

    def compute_targets(self, images: Tensor) -> Tensor:
        """Returns [B, N, pixels + 1]. Cosine distance ignores magnitude, and so patch brightness.
        Appending a constant encodes the brightness in the vector's direction."""
        patch_size = self._config.patch
        pixels = ((images - self.vit.mean) / self.vit.std).permute(0, 3, 1, 2)
        patches = F.unfold(pixels, patch_size, stride=patch_size).mT
        return F.pad(patches / patches.shape[2] ** 0.5, (0, 1), value=_TARGET_CONSTANT)

    def compute_distance(self, predicted: Tensor, images: Tensor, masked_indices: Tensor) -> Tensor:
        """Returns the mean cosine distance [B]."""
        targets = gather_points(self.compute_targets(images), masked_indices)
        return 1 - F.cosine_similarity(predicted.float(), targets, dim=2).mean(1)

    def reconstruct_images(
        self, images: Tensor, masked_indices: Tensor, predicted: Tensor
    ) -> Tensor:
        """Returns `images` with the masked patches replaced by `predicted`."""
        targets = self.compute_targets(images)
        targets[torch.arange(len(images))[:, None], masked_indices] = predicted.float()
        scale = _TARGET_CONSTANT * (targets.shape[2] - 1) ** 0.5 / targets[..., -1:].clamp(min=1e-6)
        size, patch_size = (self._config.height, self._config.width), self._config.patch
        pixels = F.fold((targets[..., :-1] * scale).mT, size, patch_size, stride=patch_size)
        return (pixels.permute(0, 2, 3, 1) * self.vit.std + self.vit.mean).clamp(0, 255)

    def forward(self, reference_images: Tensor, target_images: Tensor, mask_ratio: float) -> Tensor:
        visible_indices, masked_indices = self.sample_mask(len(target_images), mask_ratio)
        predicted = self.decode_patches(
            self.encode_class_token(reference_images),
            self.encode_hints(target_images, visible_indices),
            visible_indices,
            masked_indices,
        )
        return self.compute_distance(predicted, target_images, masked_indices).mean()


def make_fourier_features(rows: int, columns: int, channels: int) -> Tensor:
    """Returns [rows·columns, channels] with unit RMS, and wavelengths near the image size."""
    frequencies = 4 * torch.randn(2, channels // 2, generator=torch.Generator().manual_seed(0))
    cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    angles = (cells + 0.5) / torch.tensor([rows, columns]) @ frequencies
    return 1.4 * torch.cat([angles.sin(), angles.cos()], dim=1)
