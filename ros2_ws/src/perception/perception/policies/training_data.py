"""The first step of every architecture's training: episodes to cached tokens."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from perception.datasets.episode_source import EpisodeSource
from perception.datasets.feature_cache import EpisodeFeatures, cache_features, create_feature_jobs
from perception.errors import PerceptionError
from perception.policies.config import ModelConfig
from perception.policies.language.vocabulary import split_words
from perception.training.config import TrainConfig, get_tool_offset
from perception.utils.parallel import parallel_map
from perception.vision.backbone import load_backbone
from perception.vision.config import MemoryConfig

_log = logging.getLogger(__name__)


class LabelledEpisode(NamedTuple):
    features: EpisodeFeatures
    instruction: str


class _HasInstruction(Protocol):
    @property
    def features(self) -> EpisodeFeatures: ...

    @property
    def instruction(self) -> str: ...


EpisodeT = TypeVar("EpisodeT", bound=_HasInstruction)


@dataclass(frozen=True)
class TrainingData:
    config_fields: dict[str, Any]  # the `ModelConfig` fields that describe these tokens
    training: list[EpisodeFeatures]  # with augmented copies of each frame
    validation: list[EpisodeFeatures]  # every tenth episode, unaugmented
    instruction_override: str | None = None

    def get_instruction(self, features: EpisodeFeatures) -> str:
        override = self.instruction_override
        return features.instruction if override is None else override

    def label_episodes(self) -> list[LabelledEpisode]:
        """All episodes. One without an instruction gets the others', if they all agree."""
        episodes = [
            LabelledEpisode(x, self.get_instruction(x)) for x in self.training + self.validation
        ]
        for features, _ in episodes:
            if features.defects:
                defects = "; ".join(features.defects)
                _log.warning("%s is partial: %s.", features.source.location, defects)
        texts = {tuple(split_words(x.instruction)): x.instruction for x in reversed(episodes)}
        if texts.pop((), None) is None or not texts:
            return episodes
        if len(texts) > 1:
            unlabelled = next(x for x in episodes if not split_words(x.instruction))
            raise PerceptionError(
                f"{unlabelled.features.source.location} has no instruction, but the other bags "
                f"have {len(texts)} different ones. Leave it out; or, if all show one task, name "
                "that with --instruction."
            )
        return [x._replace(instruction=next(iter(texts.values()))) for x in episodes]

    def split_episodes(self, episodes: list[EpisodeT]) -> tuple[list[EpisodeT], list[EpisodeT]]:
        """Into training and validation sets. An episode with a word of its own is for training."""
        held_out_paths = {features.path for features in self.validation}
        training = [x for x in episodes if x.features.path not in held_out_paths]
        known_words = {word for x in training for word in split_words(x.instruction)}
        validation: list[EpisodeT] = []
        for x in episodes:
            if x.features.path in held_out_paths:
                is_needed = not (training and known_words.issuperset(split_words(x.instruction)))
                (training if is_needed else validation).append(x)
        return training, validation


def load_training_data(
    episodes: list[EpisodeSource],
    train_config: TrainConfig,
    initial_config: ModelConfig | None = None,
    needs_depth: bool = True,
) -> TrainingData:
    """`initial_config` is that of the model to fine-tune, whose token settings are then kept."""
    vit, encoder = load_backbone((initial_config or train_config).encoder)
    memory = initial_config.memory if initial_config else MemoryConfig()
    tool = get_tool_offset(episodes)
    jobs = create_feature_jobs(episodes, encoder, memory, vit.channels, needs_depth)
    cached = list(zip(jobs, parallel_map(cache_features, jobs, "encoding"), strict=True))
    return TrainingData(
        {"encoder": encoder, "channels": vit.channels, "memory": memory, "tool": tool},
        training=[features for job, features in cached if job.copy_count],
        validation=[features for job, features in cached if not job.copy_count],
        instruction_override=train_config.instruction,
    )
