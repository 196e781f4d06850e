"""From an instruction's text to the policy's steps, or to the reason why it cannot be followed."""

from functools import cached_property, lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from perception.errors import PerceptionError
from perception.policies.config import read_config
from perception.policies.instruction_policy import Instruction
from perception.policies.language.config import LanguageConfig
from perception.policies.language.matcher import InstructionMatcher, Match, UnknownInstructionError
from perception.policies.language.normalization import extract_command
from perception.policies.language.recovery import CooccurrenceGraph
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.language.vocabulary import split_words
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.instruction_parser import ParsedInstruction, Steps
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.target_color import compute_target_colors

_SAME_TASK_SIMILARITY = 0.98  # the cosine between two sentences' embeddings, at every step
_CACHE_SIZE = 256  # sentences
_UPGRADE_HINT = (
    "This model does not list its training sentences, so it may refuse some of them: "
    "add them to `language.instructions` in its model.json"
)


class InstructionEncoding(NamedTuple):
    steps: Tensor
    target_colors: Tensor


def list_training_sentences(language: LanguageConfig) -> list[str]:
    """For a model stored without `instructions`, those that can be recovered."""
    if language.instructions or language.only_example:
        return [language.example, *language.instructions]
    references = read_config(None, WaypointConfig).language.instructions
    return [language.example, *CooccurrenceGraph(language.vocabulary).recover_sentences(references)]


class InstructionInterpreter:
    """Parses the matched training sentence, so that the behaviour matches the reported task."""

    def __init__(self, model: WaypointModel) -> None:
        self._language, self._network = model.config.language, model.network
        self._matcher = InstructionMatcher(
            list_training_sentences(self._language), self._is_same_task
        )
        self._get_steps = lru_cache(_CACHE_SIZE)(self._compute_steps)

    @cached_property
    def sentence_encoder(self) -> SentenceEncoder:
        return SentenceEncoder(self._language)

    def __call__(self, text: str) -> Tensor:
        """Raises PerceptionError rather than guess."""
        return cast("Tensor", self.read_instruction(text).encoding.steps)

    def read_instruction(self, text: str) -> Instruction:
        """Raises PerceptionError unless `text` means a trained task."""
        try:
            match = self._matcher.match_instruction(text)
        except UnknownInstructionError as refusal:
            if self._language.instructions or self._language.only_example or not text.strip():
                raise
            command = extract_command(text, self._language.vocabulary)
            graph = CooccurrenceGraph(self._language.vocabulary)
            if not graph.is_training_sentence(command, self._score_sentences):
                raise PerceptionError(f"{refusal}. {_UPGRADE_HINT}") from None
            match = Match(command.text, command.text)
        steps = self._get_steps(match.sentence)
        colors = compute_target_colors(self._network.instruction_parser, steps, match.task)
        return Instruction(match.task, InstructionEncoding(steps, colors))

    def _run_parser(self, sentences: list[str]) -> ParsedInstruction:
        with torch.no_grad():
            parsed: ParsedInstruction = self._network.instruction_parser(
                self.sentence_encoder(sentences)
            )
        return parsed

    def _compute_steps(self, sentence: str) -> Tensor:
        language = self._language
        if language.only_example or split_words(sentence) == split_words(language.example):
            return self._network.example_steps
        return self._run_parser([sentence]).packed()[0]

    def _score_sentences(self, sentences: list[str]) -> list[float]:
        return self._run_parser(sentences).validity.tolist()

    def _is_same_task(self, first: str, second: str) -> bool:
        first_steps, second_steps = (
            Steps.from_packed(self._get_steps(sentence)) for sentence in (first, second)
        )
        has_waypoint = first_steps.role[:, 0] > first_steps.role[:, 1]
        similarity = torch.cosine_similarity(first_steps.embedding, second_steps.embedding, dim=1)[
            has_waypoint
        ]
        is_similar = bool((similarity >= _SAME_TASK_SIMILARITY).all())
        return is_similar and torch.equal(first_steps.role, second_steps.role)
