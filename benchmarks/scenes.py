"""Frames for the benchmarks, from a scene that no model or engine was tuned on."""

from dataclasses import replace
from functools import cache
from itertools import cycle

import cv2

from perception.intrinsics import Intrinsics
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert
from perception.types import DEFAULT_STEP_SECONDS, SECOND

INSTRUCTION = "put the red cube in the tray"


@cache
def _record_episode():
    episode, recorded = SimEpisode(EpisodeConfig("place", "37"), 400_000), []
    synchronizer, expert = ObservationSynchronizer(episode.rig), ScriptedExpert(episode.task)
    episode.run(
        synchronizer.add_message,
        lambda: recorded.append(synchronizer.poll_observation()) or expert.select_action(),
        DEFAULT_STEP_SECONDS,
    )
    return recorded[::3]


def make_intrinsics(size):
    """The simulated camera's intrinsics, with its image resized to `size`."""
    width, height = size
    return Intrinsics(
        *size, 615 * width / 640, 615 * height / 480, (width - 1) / 2, (height - 1) / 2
    )


def make_observations(count, size=(640, 480), cameras=1):
    """Returns `count` observations, stamped at 30 Hz."""

    def resize_frame(frame):
        intrinsics = make_intrinsics(size)
        depth = cv2.resize(frame.depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
        return replace(
            frame, color=cv2.resize(frame.color, size), depth=depth, intrinsics=intrinsics
        )

    scenes = [
        replace(observation, frames=(resize_frame(observation.frames[0]),) * cameras)
        for observation in _record_episode()
    ]
    return [
        replace(scene, stamp_ns=SECOND + index * SECOND // 30)
        for index, scene in zip(range(count), cycle(scenes), strict=False)
    ]
