"""Pools a sentence's word embeddings into one vector. It runs once for each instruction."""

from torch import Tensor, nn
from torch.nn import functional as F

from perception.policies.dense.config import DenseConfig
from perception.policies.language.sentence_encoder import TokenEmbeddings
from perception.policies.modules.layers import ABSENT

_HEAD_COUNT, _HEAD_WIDTH = 4, 16


class InstructionEncoder(nn.Module):
    """Keys come from words in context and values from words alone, so a noun has the same value
    in every role."""

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        self.to_logits = nn.Linear(config.language.channels, _HEAD_COUNT)
        self.to_values = nn.Linear(config.language.channels, _HEAD_WIDTH)
        self.to_embedding = nn.Linear(_HEAD_COUNT * _HEAD_WIDTH, config.instruction_width)

    def forward(self, tokens: TokenEmbeddings) -> Tensor:
        """[B, instruction_width]."""
        words, in_context, is_present = tokens
        words, in_context = (F.layer_norm(x, x.shape[-1:]) for x in (words, in_context))
        logits = self.to_logits(in_context) - ABSENT * ~is_present[..., None]
        pooled = logits.softmax(1).mT @ self.to_values(words)
        embedding: Tensor = self.to_embedding(3 * pooled.flatten(1))
        return embedding
