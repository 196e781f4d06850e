"""The frozen sentence encoder, a BERT. It runs once for each instruction."""

from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from perception.config.parsing import read_yaml
from perception.errors import PerceptionError
from perception.policies.language.config import LanguageConfig
from perception.policies.language.vocabulary import split_words
from perception.utils.hub import fetch_file, read_weights, verify_digest

MAX_TOKENS = 64


class _Architecture(BaseModel):
    model_type: Literal["bert"]
    hidden_act: Literal["gelu"]
    hidden_size: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float


class TokenEmbeddings(NamedTuple):
    """B sentences of T tokens."""

    alone: Tensor  # [B, T, D], each word whatever its sentence
    in_context: Tensor  # [B, T, D]
    present: Tensor  # [B, T], false for padding


class SentenceEncoder:
    def __init__(self, config: LanguageConfig) -> None:
        self._shape = shape = read_yaml(fetch_file(config.encoder, "config.json"), _Architecture)
        self._weights = read_weights(config.encoder, shape.num_hidden_layers)
        digest = verify_digest(config.encoder, self._weights, config.digest)
        self.config = config.model_copy(update={"digest": digest, "channels": shape.hidden_size})
        self._tokenizer = Tokenizer.from_file(str(fetch_file(config.encoder, "tokenizer.json")))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.mask_id = self._tokenizer.encode("[MASK]").ids[1]

    def __call__(self, sentences: list[str]) -> TokenEmbeddings:
        return self.encode(*self.tokenize(sentences))

    def tokenize(self, sentences: list[str]) -> tuple[Tensor, Tensor]:
        """[B, T] ids, and which are no padding. Case and punctuation count for nothing."""
        rows = [
            torch.tensor(self._tokenizer.encode(" ".join(split_words(s))).ids) for s in sentences
        ]
        if (longest := max(map(len, rows))) > MAX_TOKENS:
            raise PerceptionError(
                f"an instruction has {longest} tokens, and {MAX_TOKENS} at most fit"
            )
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return ids, torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]

    def encode(self, ids: Tensor, present: Tensor) -> TokenEmbeddings:
        alone, locations, kinds = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = self._apply_layer_norm("embeddings", alone[ids] + locations[: ids.shape[1]] + kinds[0])
        for index in range(self._shape.num_hidden_layers):
            x = self._apply_block(f"encoder.layer.{index}", x, present)
        return TokenEmbeddings(alone[ids], x, present)

    def _apply_block(self, name: str, x: Tensor, present: Tensor) -> Tensor:
        q, k, v = (
            self._apply_linear(f"{name}.attention.self.{part}", x)
            .unflatten(2, (self._shape.num_attention_heads, -1))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = F.scaled_dot_product_attention(q, k, v, present[:, None, None])
        mixed = self._apply_linear(
            f"{name}.attention.output.dense", mixed.transpose(1, 2).flatten(2)
        )
        x = self._apply_layer_norm(f"{name}.attention.output", x + mixed)
        hidden = F.gelu(self._apply_linear(f"{name}.intermediate.dense", x))
        return self._apply_layer_norm(
            f"{name}.output", x + self._apply_linear(f"{name}.output.dense", hidden)
        )

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _apply_layer_norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = (self._weights[f"{name}.LayerNorm.{kind}"] for kind in ("weight", "bias"))
        return F.layer_norm(x, weight.shape, weight, bias, self._shape.layer_norm_eps)
