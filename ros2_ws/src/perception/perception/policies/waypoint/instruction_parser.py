"""Parses an instruction into steps: one for each waypoint, and then a retreat.

B is sentences, T tokens, and S steps: the maximum waypoint count, the retreat, and an empty one.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perception.policies.language.sentence_encoder import TokenEmbeddings
from perception.policies.modules.layers import make_mlp
from perception.policies.waypoint.config import MAX_WAYPOINTS, WaypointConfig

EMBEDDING_SIZE = 64
STEP_FIELDS = EMBEDDING_SIZE + 4 + 3 + 9 + 3
ATTRIBUTE_COUNT = 10  # auxiliary regression targets for a step's embedding

_HEAD_COUNT, _COUNTER_COUNT = 3, 8
_SWAP_PROBABILITY = 0.08


class Steps(NamedTuple):
    """[..., S, fields]"""

    embedding: Tensor  # conditions the detector and the other heads
    role: Tensor  # 4 flags: the step exists; it is the retreat; the gripper is closed before; after
    # 3: from the waypoint's anchor, a surface point, to the waypoint, in the frame of its yaw. It
    # allows waypoints in free space, such as beside a cabinet.
    offset: Tensor
    tilt: Tensor  # 9: the hand's rotation at the waypoint, before its yaw
    # 3: for motion constrained to a line, as with a drawer, its direction in the frame of the
    # previous waypoint's yaw. Otherwise zero.
    prismatic_axis: Tensor

    @classmethod
    def from_packed(cls, packed: Tensor) -> "Steps":
        return cls(*packed.split([EMBEDDING_SIZE, 4, 3, 9, 3], dim=-1))

    @property
    def is_grasp(self) -> Tensor:
        return self.role[..., 3:] * (1 - self.role[..., 2:3])

    @property
    def is_release(self) -> Tensor:
        return self.role[..., 2:3] * (1 - self.role[..., 3:])


class ParsedInstruction(NamedTuple):
    embedding: Tensor
    role_logits: Tensor
    offset: Tensor
    swing: Tensor  # [B, S, 2] the rotation vector about x and y, from a hand that points down
    prismatic_axis: Tensor  # [B, S, 4] its direction, and the logit that there is one
    validity: Tensor  # [B] the logit that the sentence is in the training distribution

    def packed(self) -> Tensor:
        x, y = self.swing.unbind(-1)
        zero = torch.zeros_like(x)
        skew = torch.stack([zero, zero, y, zero, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
        tilt = torch.linalg.matrix_exp(skew) * skew.new_tensor([1, -1, -1])
        role = (self.role_logits > 0).float()
        # Enforce that the steps are contiguous, and that the last is the retreat.
        exists = role[..., 0].cumprod(1)
        exists[:, :2], exists[:, -1] = 1, 0
        role[..., 0], role[..., 1] = exists, exists * (1 - exists.roll(-1, 1))
        prismatic_axis = F.normalize(self.prismatic_axis[..., :3], dim=2) * (
            self.prismatic_axis[..., 3:] > 0
        )
        fields = [
            self.embedding,
            role * exists[..., None],
            self.offset,
            tilt.flatten(2),
            prismatic_axis,
        ]
        return torch.cat(fields, dim=2)


class InstructionParser(nn.Module):
    """Attention keys are contextual word embeddings, and values are context-free ones. The value of
    "red" is then the same in every sentence, which generalises to new sentences."""

    def __init__(self, config: WaypointConfig) -> None:
        super().__init__()
        width = config.hidden_sizes.instruction_parser
        self._steps, channels = config.waypoints + 2, config.language.channels
        self.embed_context = nn.Sequential(nn.Linear(2 * channels, width), nn.Dropout(0.2))
        self.context_conv = nn.Conv1d(width, width, 5, padding=2)
        self.to_counters = nn.Linear(width, _COUNTER_COUNT)
        self.word_mlp = nn.Sequential(nn.Linear(width + 2 * _COUNTER_COUNT, 2 * width), nn.SiLU())
        self.embed_sentence = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(4 * width, 12), nn.LayerNorm(12)
        )
        self.step_queries = nn.Parameter(torch.randn(MAX_WAYPOINTS + 2, width))
        self.to_step = make_mlp(width + 12, width, EMBEDDING_SIZE)
        self.to_keys = nn.Linear(2 * width, width)
        self.to_queries = nn.Linear(EMBEDDING_SIZE, _HEAD_COUNT * width)
        self.to_values = nn.Linear(channels, _HEAD_COUNT * EMBEDDING_SIZE)
        self.to_role = nn.Linear(EMBEDDING_SIZE, 4)
        self.to_anchor = make_mlp(EMBEDDING_SIZE, width, 4)
        self.to_motion = nn.Linear(EMBEDDING_SIZE, 6)
        self.to_attributes = nn.Linear(EMBEDDING_SIZE, ATTRIBUTE_COUNT)
        self.to_validity = make_mlp(4 * width, 32, 1)

    def compute_word_roles(self, words: TokenEmbeddings) -> Tensor:
        """[B, T, 2 × hidden size]: each word's contextual features."""
        present = words.present[..., None].float()
        alone, in_context = (F.rms_norm(x, x.shape[-1:]) for x in words[:2])
        x = self.embed_context(torch.cat([alone, in_context], dim=2)) * present
        if self.training:  # drop random words, or swap them between sentences
            x = F.dropout1d(
                torch.where(torch.rand_like(present) < _SWAP_PROBABILITY, x.roll(1, 0), x), 0.08
            )
            x = x * present
        x = F.silu(x + self.context_conv(x.transpose(1, 2)).transpose(1, 2)) * present
        # Soft counts of the preceding and following words, for "the second colour named".
        counters = (self.to_counters(x) - 1).sigmoid() * present
        cumulative = counters.cumsum(1)
        x = self.word_mlp(
            torch.cat([x, cumulative / 2, (cumulative[:, -1:] - cumulative) / 2], dim=2)
        )
        return cast(Tensor, x)

    def forward(self, words: TokenEmbeddings) -> ParsedInstruction:
        x, present = self.compute_word_roles(words), words.present[..., None].float()
        alone = F.rms_norm(words.alone, words.alone.shape[-1:])
        pooled = torch.cat(
            [(x * present).sum(1) / present.sum(1), (x - 9 + 9 * present).amax(1)], 1
        )

        step_queries = self.step_queries[: self._steps].expand(len(x), -1, -1)
        sentence = self.embed_sentence(pooled)[:, None].expand(-1, self._steps, -1)
        step = self.to_step(torch.cat([step_queries, sentence], dim=2))
        queries = self.to_queries(step).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
        values = self.to_values(alone).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
        keys = self.to_keys(x)[:, None].expand(-1, _HEAD_COUNT, -1, -1)
        attended = F.scaled_dot_product_attention(
            queries, keys, values, words.present[:, None, None]
        )
        embedding = F.rms_norm(step + attended.sum(1), (EMBEDDING_SIZE,))
        swing, prismatic_axis = self.to_motion(embedding).split([2, 4], dim=2)
        offset, validity = self.predict_anchor(embedding)[0], self.to_validity(pooled)[:, 0]
        return ParsedInstruction(
            embedding, self.to_role(step), offset, swing / 10, prismatic_axis, validity
        )

    def predict_anchor(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """`Steps.offset`, and the logit of the target heatmap's width in training."""
        offset, sigma_logit = self.to_anchor(embedding).split([3, 1], dim=-1)
        return offset / 20, sigma_logit
