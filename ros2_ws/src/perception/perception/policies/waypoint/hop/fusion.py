"""HOP's (Qiao et al., 2022) fusion transformer and task heads, discarded after pre-training.

They run on top of the policy's instruction parser and point feature encoder.

B is trajectories, T words, F the memory bank's frames with the newest, and P points.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perception.geometry import Array
from perception.policies.language.sentence_encoder import TokenEmbeddings
from perception.policies.modules.layers import (
    compute_age_features,
    compute_finger_features,
    make_mlp,
)
from perception.policies.modules.point_encoder import PointFeatures
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import EMBEDDING_SIZE
from perception.policies.waypoint.network import PolicyNetwork
from perception.vision.scene import unpack_hand

_WIDTH, _QUERY_COUNT = 64, 6


class InstructionTokens(NamedTuple):
    words: Tensor  # [B, T, channels]
    present: Tensor  # [B, T]

    def select_rows(self, indices: Array) -> "InstructionTokens":
        return InstructionTokens(self.words[indices], self.present[indices])


class FusionNetwork(nn.Module):
    def __init__(self, policy: PolicyNetwork, config: WaypointConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.instruction_parser, self.keypoint_detector = (
            policy.instruction_parser,
            policy.keypoint_detector,
        )
        self._window, frame_count = config.memory.window, config.memory.past_frames + 1
        word_size = 2 * config.hidden_sizes.instruction_parser
        point_size = config.point_encoder.point_channels
        self.embed_words = nn.Linear(word_size + config.language.channels, _WIDTH)
        self.pooling_queries = nn.Parameter(torch.randn(_QUERY_COUNT, EMBEDDING_SIZE))
        self.embed_frame = make_mlp(_QUERY_COUNT * (point_size + 3) + 8, 2 * _WIDTH, _WIDTH)
        self.embed_age = nn.Linear(2, _WIDTH)
        self.slots = nn.Parameter(0.5 * torch.randn(frame_count, _WIDTH))
        layer = nn.TransformerEncoderLayer(
            _WIDTH, 4, 2 * _WIDTH, 0.0, batch_first=True, norm_first=True
        )
        self.fuse = nn.TransformerEncoder(
            layer, 2, nn.LayerNorm(_WIDTH), enable_nested_tensor=False
        )
        self.to_word = nn.Linear(_WIDTH, vocabulary_size)
        self.to_match = make_mlp(3 * _WIDTH, _WIDTH, 2)
        self.to_frame_index = nn.Linear(_WIDTH, frame_count)
        self.to_grouping = make_mlp(frame_count * _WIDTH, _WIDTH, 3)
        self.to_embedding = nn.Linear(_WIDTH, EMBEDDING_SIZE)

    def encode_frames(
        self, surface: PointFeatures, hand_states: Tensor, has_hand_state: Tensor
    ) -> Tensor:
        """Returns [B, F, channels]. Learnt queries pool each frame's positions and features.

        Args:
            surface: The point features of B·F views.
            hand_states: [B, F, fields], used only where `has_hand_state` [B] is 1.
        """
        queries = self.pooling_queries.expand(len(surface.points), -1, -1)
        weights = self.keypoint_detector.match_features(surface, queries).logits.softmax(2)
        pooled = weights @ torch.cat([surface.cells, _normalize_positions(surface.points)], dim=2)
        _, position, fingers = unpack_hand(hand_states.flatten(0, 1))
        hand_features = torch.cat(
            [
                _normalize_positions(position),
                compute_finger_features(fingers),
                1 + 0 * fingers[:, :1],
            ],
            1,
        )
        hand_features = hand_features * has_hand_state.repeat_interleave(len(self.slots))[:, None]
        frames: Tensor = self.embed_frame(torch.cat([pooled.flatten(1), hand_features], dim=1))
        return frames.view(-1, *self.slots.shape)

    def encode_words(self, words: TokenEmbeddings) -> InstructionTokens:
        word_features = torch.cat(
            [self.instruction_parser.compute_word_roles(words), words.in_context], dim=2
        )
        return InstructionTokens(self.embed_words(word_features), words.present)

    def forward(
        self,
        instruction: InstructionTokens,
        frames: Tensor,
        ages: Tensor | None = None,
        causal: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns the word and frame embeddings after joint self-attention.

        Args:
            ages: [B, F] seconds. None for tasks whose label they would leak.
            causal: A frame attends to the words and to earlier frames, but not to later ones.
        """
        if ages is not None:
            frames = frames + self.embed_age(compute_age_features(ages, self._window))
        x = torch.cat([instruction.words, frames + self.slots], dim=1)
        word_count = instruction.words.shape[1]
        indices = torch.arange(x.shape[1], device=x.device)
        causal_mask = (indices > indices[:, None]) & (indices >= word_count)
        padding_mask = nn.functional.pad(~instruction.present, (0, len(self.slots)))
        x = self.fuse(x, causal_mask if causal else None, padding_mask)
        return x[:, :word_count], x[:, word_count:]

    def predict_target_logits(self, surface: PointFeatures, frames: Tensor) -> Tensor:
        """Returns [B·F, P] logits of each point being the hand's next target."""
        queries = self.to_embedding(frames).flatten(0, 1)[:, None]
        return self.keypoint_detector.match_features(surface, queries).logits[:, 0]


def _normalize_positions(positions: Tensor) -> Tensor:
    """Scales to about ±1 across the arm's workspace."""
    return ((positions - positions.new_tensor([0.5, 0, 0.1])) / 0.12).clamp(-4, 4)
