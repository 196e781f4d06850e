"""Predicts the colour of the surface at each keyframe, from the instruction or the memory bank.

A heatmap only discriminates between the colours in its training data, so it would take a new colour
for the nearest of them. This prior is generative: it is narrow where the demonstrations agree on a
colour, and flat where they do not.

B is the batch, F frames, N patches, A attention heads, and K keyframes that have a heatmap.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoints import HEATMAP_COUNT
from perception.policies.modules.layers import ABSENT, make_mlp
from perception.policies.modules.surfaces import compute_squared_distances

_HEAD_COUNT = 4
VIEW_SUMMARY_SHAPE = (_HEAD_COUNT, 4)  # for each head, a logit and a chroma

_MIXTURE_SIZES = (1 + _HEAD_COUNT, 3, 2, 1)
_MIN_SCALE = 0.08  # of chroma, which varies with the illumination
_DEGREES_OF_FREEDOM = 4  # of the t distribution; chroma itself has two dimensions


class ColorMixture(NamedTuple):
    """The first component's chroma is predicted. Each other is copied from the attended patches,
    so a remembered cue needs no training example of its colour."""

    logits: Tensor  # [B, K, 1 + A]
    predicted_chroma: Tensor  # [B, K, 3]
    scales: Tensor  # [B, K, 2], of the predicted chroma and of a copied one
    surface_logit: Tensor  # [B, K, 1]: log-odds that a surface is visible at the keyframe


class AnchorColors(NamedTuple):
    chroma: Tensor  # [B, K, 3]
    scale: Tensor  # [B, K, 1]
    weight: Tensor  # [B, K, 1], the probability that the keyframe is at a surface

    def compute_log_kernel(self, chroma: Tensor) -> Tensor:
        """[B, K, P] from `chroma` [B, P, 3]: Student's t log-density, relative to its peak."""
        squares = compute_squared_distances(self.chroma, chroma).clamp(min=0)
        tail = (1 + squares / (_DEGREES_OF_FREEDOM * self.scale.square())).log()
        return -(_DEGREES_OF_FREEDOM + 2) / 2 * self.weight * tail


class ColorPrior(nn.Module):
    def __init__(self, config: DenseConfig, context_width: int) -> None:
        super().__init__()
        self.to_patch_logits = make_mlp(3, 16, _HEAD_COUNT)
        self.to_mixture = make_mlp(
            context_width, 2 * config.query_width, HEATMAP_COUNT * sum(_MIXTURE_SIZES)
        )

    def predict_mixture(self, context: Tensor) -> ColorMixture:
        outputs = self.to_mixture(context).unflatten(1, (HEATMAP_COUNT, -1))
        logits, chroma, log_scales, surface_logit = outputs.split(_MIXTURE_SIZES, dim=2)
        scales = _MIN_SCALE + 0.6 * (4 * log_scales).sigmoid()
        return ColorMixture(4 * logits, chroma, scales, 4 * surface_logit)

    def compute_patch_logits(self, patch_summaries: Tensor) -> Tensor:
        """[..., A, N]. The attention sees a patch's saturation, brightness and height, not its
        hue."""
        logits: Tensor = 4 * self.to_patch_logits(3 * patch_summaries[..., 3:]).mT
        return logits

    def summarize_views(self, patch_summaries: Tensor) -> Tensor:
        """[..., N, fields] to [..., *VIEW_SUMMARY_SHAPE]."""
        logits = self.compute_patch_logits(patch_summaries)
        chroma = logits.softmax(-1) @ patch_summaries[..., :3]
        return torch.cat([logits.logsumexp(-1, keepdim=True), chroma], dim=-1)

    def forward(self, context: Tensor, view_summaries: Tensor, is_expired: Tensor) -> AnchorColors:
        """Matches the mixture's moments. `is_expired` [B, F] is 1 or 0 for each view summary."""
        mixture = self.predict_mixture(context)
        weights = (view_summaries[..., :1] - ABSENT * is_expired[..., None, None]).softmax(1)
        copied = (weights * view_summaries[..., 1:]).sum(1)[:, None]
        means = torch.cat(
            [mixture.predicted_chroma[:, :, None], copied.expand(-1, HEATMAP_COUNT, -1, -1)], dim=2
        )
        weights = mixture.logits.softmax(2)
        mean = (weights[..., None] * means).sum(2)
        scales = torch.cat(
            [mixture.scales[..., :1], mixture.scales[..., 1:].expand(-1, -1, _HEAD_COUNT)], dim=2
        )
        variances = scales.square() + (means - mean[:, :, None]).square().mean(3)
        scale = (weights * variances).sum(2, keepdim=True).sqrt()
        return AnchorColors(mean, scale, mixture.surface_logit.sigmoid())
