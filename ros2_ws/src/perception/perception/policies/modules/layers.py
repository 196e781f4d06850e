"""Small layers and feature encodings."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from perception.engines.precision import Float32Module

TRAITS = 8
ABSENT = 1e4  # subtracted from a logit to mask it


def make_trait_encoder(embedding_size: int) -> Float32Module:
    """A bottleneck on a step's embedding. Dropout stops the wording from identifying a
    demonstration, whose noise would then be memorised."""
    return Float32Module(
        nn.Dropout(0.3), nn.Linear(embedding_size, TRAITS), nn.Tanh(), nn.Dropout(0.1)
    )


def make_mlp(*widths: int) -> Float32Module:
    layers = [part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), nn.SiLU())]
    return Float32Module(*layers[:-1])


def compute_finger_features(fingers: Tensor) -> Tensor:
    """[B, 4]: the width, its distances from fully open and fully closed, and its rate."""
    width, rate = fingers[:, :1], fingers[:, 1:]
    edges = torch.tanh(torch.cat([0.08 - width, width], dim=1) / 0.006)
    return torch.cat([width / 0.04 - 1, edges, torch.tanh(rate / 0.04)], dim=1)


def compute_norm(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1, keepdim=True) + 1e-8).sqrt()


def compute_proximity_features(displacement: Tensor) -> Tensor:
    """[..., 3]: 3D proximity at a fine and a coarse scale, and horizontal proximity."""
    distance = compute_norm(displacement)
    return (
        -torch.cat(
            [distance / 0.015, distance / 0.08, compute_norm(displacement[..., :2]) / 0.05], -1
        )
    ).exp()


def compute_age_features(ages: Tensor, window: float) -> Tensor:
    return torch.stack([(-ages / 0.3).exp(), (ages / window).clamp(max=1)], dim=-1)


def rotate_about_z(vectors: Tensor, heading: Tensor) -> Tensor:
    """Rotates by the angle whose cosine and sine are `heading`."""
    (x, y, z), (cos, sin) = vectors.unbind(-1), heading.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y, z], dim=-1)


def invert_heading(heading: Tensor) -> Tensor:
    """The cosine and sine of the opposite angle."""
    return torch.cat([heading[..., :1], -heading[..., 1:]], dim=-1)


def compute_one_hot_argmax(values: Tensor, dim: int) -> Tensor:
    """1 at the largest value along `dim`."""
    locations = torch.arange(values.shape[dim], device=values.device)
    locations = locations.view(-1, *[1] * (values.ndim - dim - 1))
    return (locations == values.argmax(dim, keepdim=True)).float()


def compute_argmax(logits: Tensor) -> Tensor:
    """`argmax` along the last axis, which OpenVINO would do by a far slower sort."""
    locations = torch.arange(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    return ((logits >= logits.amax(-1, keepdim=True)) * locations).amax(-1).long()
