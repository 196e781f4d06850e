"""CAPE (Chen et al.): predicts the scene embedding after each action of a sequence, in one pass.

B is contexts, N action sequences, and H the horizon. Actions are [N, H, 5]: position, yaw, and 1
for a closed gripper.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perception.policies.modules.layers import make_mlp
from perception.policies.mpc.config import PlannerConfig
from perception.vision.scene import Scene
from perception.vision.vit import TransformerBlock

_CONTEXT_TOKEN_COUNT = 8


class CapeContext(NamedTuple):
    """One frame's attention keys and values, [B, tokens, width], shared by all action sequences."""

    keys: Tensor
    values: Tensor


class Cape(nn.Module):
    def __init__(self, config: PlannerConfig) -> None:
        super().__init__()
        self._width = width = config.hidden_sizes.cape
        self.embed_features = nn.Linear(config.channels, 2 * width)
        self.embed_position = make_mlp(4, width, 2 * width)
        self.position_embedding = nn.Parameter(0.3 * torch.randn(config.encoder.patches, 2 * width))
        self.pool = nn.Linear(2 * width, _CONTEXT_TOKEN_COUNT)
        self.to_context = make_mlp(
            _CONTEXT_TOKEN_COUNT * 2 * width, 96, _CONTEXT_TOKEN_COUNT * 2 * width
        )
        self.embed_action = make_mlp(9, width, width)
        self.step_embedding = nn.Parameter(0.1 * torch.randn(config.horizon, width))
        self.empty_query, self.unknown_query = (
            nn.Parameter(torch.randn(1, 1, width)) for _ in range(2)
        )
        self.causal = TransformerBlock(width, 1, width, 1e-5)
        self.to_query = nn.Linear(width, width)
        self.to_latent = make_mlp(width, 3 * width, config.hidden_sizes.latent)

    def encode_context(self, scene: Scene) -> CapeContext:
        valid_count = scene.usable.sum(2, keepdim=True)
        centroids = (scene.points * scene.usable[..., None]).sum(2) / valid_count.clamp(min=1)
        position_inputs = torch.cat(
            [(4 * centroids).clamp(-4, 4), (centroids[..., 2:] / 0.1).tanh()], dim=2
        )
        features = self.embed_features(F.layer_norm(scene.features, scene.features.shape[2:]))
        x = (
            features
            + self.position_embedding
            + self.embed_position(position_inputs) * valid_count.clamp(max=1)
        )
        pooled = (3 * self.pool(F.silu(x)).float()).softmax(1).mT @ x
        mixed = pooled + self.to_context(pooled.flatten(1)).view_as(pooled)
        return CapeContext(*mixed.chunk(2, dim=2))

    def forward(self, context: CapeContext, start: Tensor, actions: Tensor) -> Tensor:
        """Returns [N, H, latent]. `start` is [N, 1, 5]; `context` has batch size 1 or N."""
        deltas = actions - torch.cat([start, actions[:, :-1]], dim=1)
        offsets = actions - start
        scaled = [8 * deltas[..., :3], deltas[..., 3:4], 8 * offsets[..., :3], offsets[..., 3:4]]
        queries = self.embed_action(torch.cat([*scaled, actions[..., 4:]], dim=2))
        return self._decode(context, queries + self.step_embedding[: actions.shape[1]])

    def encode_state(self, context: CapeContext) -> Tensor:
        """[B, latent]: the embedding under the empty action, which also encodes goals."""
        return self._decode(context, self.empty_query.expand(len(context.keys), -1, -1))[:, 0]

    def predict_without_actions(self, context: CapeContext) -> Tensor:
        """[B, latent]: the action-blind prediction of the future embedding, as a baseline."""
        return self._decode(context, self.unknown_query.expand(len(context.keys), -1, -1))[:, 0]

    def _decode(self, context: CapeContext, queries: Tensor) -> Tensor:
        x = self.causal(queries, causal=True)
        weights = (self.to_query(x).float() @ context.keys.mT / self._width**0.5).softmax(2)
        return F.normalize(self.to_latent(x + weights @ context.values), dim=2)
