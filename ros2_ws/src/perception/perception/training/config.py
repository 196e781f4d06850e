"""The configuration that all trainings share, and their checkpoint directory."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from perception.datasets.episode_source import EpisodeSource
from perception.errors import PerceptionError
from perception.training.trainer import Trainer
from perception.utils.files import get_cache_directory, write_json
from perception.utils.outputs import lock_directory
from perception.vision.config import EncoderConfig

_FORMAT_VERSION = 4  # increment when existing checkpoints become incompatible


@dataclass(frozen=True)
class TrainConfig:
    encoder: EncoderConfig = EncoderConfig()  # noqa: RUF009 (it is frozen)
    steps: int = 2000  # for the visual network; the other networks train for a fraction of these
    seed: int = 0
    instruction: str | None = None  # None takes it from the episodes
    pretrained_path: Path | None = None
    from_scratch: bool = True  # if False, a policy starts from the bundled one where that helps


def get_tool_offset(episodes: list[EpisodeSource]) -> tuple[float, float, float]:
    """Returns the offset of the tool point whose trajectory is learnt."""
    offsets = {episode.read_tool_offset() for episode in episodes}
    if len(offsets) > 1:
        raise PerceptionError("These bags differ in `tool.offset`. Choose one with --rig.")
    return offsets.pop()


@contextmanager
def open_training_run(
    train_config: TrainConfig,
    output_directory: Path,
    data_paths: list[Path],
    initial_module: nn.Module | None,
    settings: object = None,
) -> Iterator[tuple[Trainer, dict[str, Any]]]:
    """Yields a trainer that resumes an identical run, and a summary to save as `training.json`."""
    identity = [_FORMAT_VERSION, train_config, settings, output_directory.resolve(), data_paths]
    identity += (
        [x.sum().item() for x in initial_module.state_dict().values()] if initial_module else []
    )
    checkpoint_directory = get_cache_directory(
        f"checkpoints/{hashlib.sha256(repr(identity).encode()).hexdigest()}"
    )
    summary = {"episodes": len(data_paths), "steps": train_config.steps}
    with lock_directory(checkpoint_directory):
        yield Trainer(checkpoint_directory, train_config.seed), summary
        write_json(output_directory / "training.json", summary)
        shutil.rmtree(checkpoint_directory)
