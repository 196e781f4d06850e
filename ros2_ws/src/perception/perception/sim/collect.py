"""Scripted demonstrations, saved as ordinary bags."""

import json
import logging
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from perception.datasets.commanded_motion import make_action_messages
from perception.errors import PerceptionError
from perception.ros_io.bags.reader import Bag
from perception.ros_io.bags.writer import BagWriter
from perception.sim import drivers
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert, SimulatedTeleoperator
from perception.sim.tasks import get_task
from perception.types import DEFAULT_STEP_SECONDS, ActionChunk
from perception.utils.parallel import parallel_map

_log = logging.getLogger(__name__)

_STAGING_NAME = ".unfinished"
_SETTINGS_KEY = "collect_settings"  # in the metadata's `custom_data`


@dataclass(frozen=True)
class DemonstrationStyle:
    demonstrator: Literal["script", "teleop"] = "script"
    rate: float = 1 / DEFAULT_STEP_SECONDS  # camera frame rate in Hz; joint states are at 50 Hz


def collect_demonstrations(
    config: EpisodeConfig,
    seeds: range,
    output_directory: Path,
    style: DemonstrationStyle = DemonstrationStyle(),
) -> int:
    """Write a bag for each seed at which the expert succeeds, and return the bag count.

    Bags that an earlier run wrote with the same settings are kept and counted.
    """
    get_task(config.task)
    if config.task == "disturbed":
        raise PerceptionError(
            "`disturbed` is for evaluation only. Collect `stack` to train for it."
        )
    remaining_seeds = [
        seed for seed in seeds if not _is_collected(config, style, output_directory, seed)
    ]
    if existing_count := len(seeds) - len(remaining_seeds):
        _log.info(
            "Resuming: %d of the %d bags are in %s already.",
            existing_count,
            len(seeds),
            output_directory,
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        record_seed = partial(_record_demonstration, config, style, output_directory)
        return existing_count + sum(parallel_map(record_seed, remaining_seeds, "collecting"))
    finally:
        shutil.rmtree(output_directory / _STAGING_NAME, ignore_errors=True)


def _serialize_settings(config: EpisodeConfig, style: DemonstrationStyle, seed: int) -> str:
    settings = asdict(config) | {"style": style.demonstrator, "rate": float(style.rate)}
    return json.dumps(settings | {"seed": seed}, sort_keys=True)


def _is_collected(
    config: EpisodeConfig, style: DemonstrationStyle, output_directory: Path, seed: int
) -> bool:
    """Whether the bag for `seed` exists. Raises if it is not from these settings."""
    if not (path := _get_bag_path(output_directory, config.task, seed)).exists():
        return False
    stored = Bag(path).custom_data.get(_SETTINGS_KEY)
    if stored != _serialize_settings(config, style, seed):
        origin = f"other settings: {stored}" if stored else "unknown settings"
        raise PerceptionError(
            f"{path} exists already, with {origin}. Choose another --out or --seed."
        )
    return True


def _get_bag_path(output_directory: Path, task: str, seed: int) -> Path:
    return output_directory / f"{task.replace(':', '.')}_{seed:06d}"  # `task` may be module:Class


def _record_demonstration(
    config: EpisodeConfig, style: DemonstrationStyle, output_directory: Path, seed: int
) -> bool:
    """Record one episode. The bag is renamed once complete, so a killed job can be retried."""
    path, staging_path = (
        _get_bag_path(directory, config.task, seed)
        for directory in (output_directory, output_directory / _STAGING_NAME)
    )
    if path.exists():
        return True
    shutil.rmtree(staging_path, ignore_errors=True)
    episode = SimEpisode(config, seed)
    rig, task = episode.rig, episode.task
    expert = ScriptedExpert(task)
    if style.demonstrator == "teleop":
        expert = SimulatedTeleoperator(task, seed)
        episode.time_limit *= 2
    try:
        with BagWriter(staging_path, rig, compress=True) as bag:
            bag.set_custom_data(_SETTINGS_KEY, _serialize_settings(config, style, seed))
            bag.write_message(drivers.make_camera_tf_message(rig, task.world.now_ns))
            bag.write_message(
                drivers.make_instruction_message(task.instruction, rig, task.world.now_ns)
            )

            def select_action() -> ActionChunk:
                chunk = expert.select_action()
                for message in make_action_messages(chunk, rig):
                    bag.write_message(message)
                return chunk

            steps_per_frame = max(1, round(1 / (style.rate * DEFAULT_STEP_SECONDS)))
            # The expert reads the simulator state, and its motion must not depend on the frame
            # rate.
            succeeded = episode.run(
                bag.write_message,
                select_action,
                DEFAULT_STEP_SECONDS,
                steps_per_frame,
                jpeg=True,
                checks_obstacles=False,
            )
        if succeeded:
            staging_path.rename(path)
    finally:
        shutil.rmtree(staging_path, ignore_errors=True)
    return succeeded
