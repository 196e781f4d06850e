"""Conditions step embeddings on past frames, as "the cube of the card's colour" needs."""

import torch
from torch import Tensor, nn

from perception.policies.modules.layers import ABSENT, compute_age_features, make_mlp
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE
from perception.vision.scene import PATCH_SUMMARY_FIELDS

_HEADS, _VALUES = 2, 8
SUMMARY_SHAPE = (_HEADS, 1 + _VALUES)  # for each head, a logit and its pooled values


class MemoryAttention(nn.Module):
    """Pools each view into a fixed-size summary, and then the bank's summaries into one."""

    def __init__(self, config: WaypointConfig) -> None:
        super().__init__()
        self.window = config.memory.window
        self.embed_patches = make_mlp(
            PATCH_SUMMARY_FIELDS, config.hidden_sizes.memory_attention, _HEADS * (1 + _VALUES)
        )
        self.embed_age = make_mlp(2, 16, _HEADS)
        self.to_embedding = make_mlp(_HEADS * _VALUES, EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.gate = nn.Linear(EMBEDDING_SIZE, 1)

    def summarize_view(self, memory_features: Tensor) -> Tensor:
        """[..., N, fields] to [..., *SUMMARY_SHAPE]."""
        patch_outputs = (
            self.embed_patches(3 * memory_features).transpose(-1, -2).unflatten(-2, SUMMARY_SHAPE)
        )
        logits = 4 * patch_outputs[..., :1, :]
        pooled = (logits.softmax(-1) * patch_outputs[..., 1:, :]).sum(-1)
        return torch.cat([logits.logsumexp(-1), pooled], dim=-1)

    def forward(self, summaries: Tensor, ages: Tensor) -> Tensor:
        """The memory embedding [B, 1, fields] of summaries [B, R, ...]."""
        expired = (ages[..., None] > self.window).float()
        logits = (
            summaries[..., 0]
            + self.embed_age(compute_age_features(ages, self.window))
            - ABSENT * expired
        )
        weights = logits.softmax(1) * (1 - expired)
        pooled = (weights[..., None] * summaries[..., 1:]).sum(1).flatten(1)
        memory_embedding: Tensor = self.to_embedding(pooled)[:, None]
        return memory_embedding

    def complete_embedding(self, embedding: Tensor, memory_embedding: Tensor) -> Tensor:
        """Adds the memory embedding, gated by each step's own embedding."""
        completed: Tensor = embedding + 4 * self.gate(embedding).sigmoid() * memory_embedding
        return completed
