"""One dense network on its engine, and the instructions that it was trained on."""

from functools import cached_property

import torch
from torch import Tensor

from perception.engines.runtime import Runtime
from perception.policies.dense.engine_inputs import build_policy_network
from perception.policies.dense.model import DenseModel
from perception.policies.language.matcher import InstructionMatcher
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.language.vocabulary import split_words


class LoadedNetwork:
    def __init__(self, model: DenseModel, camera_count: int, runtime: Runtime) -> None:
        self.config, self._network = model.config, model.network
        self._sentences = {tuple(split_words(x)) for x in self.config.language.sentences}
        self.engine = runtime.load(build_policy_network(model, camera_count))

    @cached_property
    def matcher(self) -> InstructionMatcher:
        return InstructionMatcher(self.config.language.sentences)

    def rank_instruction(self, text: str) -> tuple[bool, int]:
        """Whether `text` is a training sentence, and how many of its words those have."""
        words = tuple(split_words(text))
        return words in self._sentences, len(self.matcher.vocabulary.intersection(words))

    @torch.no_grad()
    def embed_instruction(self, sentence: str) -> Tensor:
        if self.config.language.only_example:
            return self._network.example_embedding
        return self._network.instruction_encoder.forward(self._sentence_encoder([sentence]))

    @cached_property
    def _sentence_encoder(self) -> SentenceEncoder:
        return SentenceEncoder(self.config.language)
