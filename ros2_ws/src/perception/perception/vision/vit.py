"""A vision transformer for inference, at one input size."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class TransformerBlock(nn.Module):
    def __init__(self, channels: int, heads: int, hidden_channels: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(channels, eps)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.merge = nn.Linear(channels, channels)
        self.norm2 = nn.LayerNorm(channels, eps)
        self.expand = nn.Linear(channels, hidden_channels)
        self.reduce = nn.Linear(hidden_channels, channels)

    def forward(self, x: Tensor, causal: bool = False, query_count: int | None = None) -> Tensor:
        """With `query_count`, only that many leading tokens are computed and returned."""
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        q, k, v = heads.chunk(3, dim=1)
        if query_count:
            x, q = x[:, :query_count], q[:, :, :query_count]
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.reduce(F.gelu(self.expand(self.norm2(x))))
        return output


class ViT(nn.Module):
    """Maps uint8 images [V, h, w, 3] to patch features [V, N, D] and optionally the class token."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        blocks: list[TransformerBlock],
        channels: int,
        patch: int,
        patch_count: int,
        extra_token_count: int,
        eps: float,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.empty(3))  # in pixel values
        self.register_buffer("std", torch.empty(3))
        self.embed = nn.Conv2d(3, channels, patch, stride=patch)
        self.positions = nn.Parameter(torch.empty(1, patch_count, channels))
        # The class token and any registers.
        self.extras = nn.Parameter(torch.empty(1, extra_token_count, channels))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(channels, eps)
        self.returns_class_token = False

    def extra_repr(self) -> str:
        return f"returns_class_token={self.returns_class_token}"  # part of the engine cache key

    @property
    def channels(self) -> int:
        return self.embed.out_channels

    def embed_patches(self, images: Tensor) -> Tensor:
        pixels = ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        embedded: Tensor = self.embed(pixels).flatten(2).transpose(1, 2) + self.positions
        return embedded

    def encode_tokens(self, patches: Tensor, query_count: int | None = None) -> Tensor:
        """Returns the class token, any registers and the patch tokens, before the final norm."""
        x = torch.cat([self.extras.expand(len(patches), -1, -1), patches], 1)
        for block in self.blocks:
            x = block(x, query_count=query_count if block is self.blocks[-1] else None)
        return x

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x = self.encode_tokens(self.embed_patches(images))
        features = self.norm(x[:, self.extras.shape[1] :])
        return (features, self.norm(x[:, 0])) if self.returns_class_token else (features,)
