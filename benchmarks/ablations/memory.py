"""Memory variants. Training does not depend on the memory bank's frame selection."""

from dataclasses import dataclass, replace

import torch

from benchmarks.ablations.baseline import BaselineVariant
from perception.vision.config import MemoryConfig
from perception.vision.memory_bank import EMPTY_STAMP_NS
from perception.vision.tokens import MemorySelection


class _StridedMemoryBank:
    def __init__(self, stride):
        self._stride, self._episode_id = stride, 0
        self.clear()

    def clear(self):
        self._episode_id += 1
        self._frame_count, self._past_stamps_ns = 0, [EMPTY_STAMP_NS] * MemoryConfig().past_frames

    def update(self, stamp_ns, descriptor):
        memory = MemorySelection(
            torch.tensor(self._past_stamps_ns), True, descriptor, self._episode_id
        )
        if self._frame_count % self._stride == 0:
            self._past_stamps_ns = [*self._past_stamps_ns[1:], stamp_ns]
        self._frame_count += 1
        return memory


@dataclass
class StridedMemoryVariant(BaselineVariant):
    """Replaces the memory bank with the last five frames sampled every `stride` frames."""

    stride: int
    needs_training = False

    def load(self, directory):
        super().load(directory)
        self.stack.vision.encoder.memory_bank = _StridedMemoryBank(self.stride)


class NoMemoryVariant(BaselineVariant):
    """Keeps the current subgoal and the completed waypoints, and clears all visual memory."""

    needs_training = False

    def select_action(self, observation):
        chunk, state = super().select_action(observation), self.stack.policy.state
        for tensor in (state.summaries, state.detections, state.tracks[int(state.progress) - 1 :]):
            tensor.zero_()
        return chunk


class FirstFrameVariant(BaselineVariant):
    """Frames after the first have no depth, and so yield no detections."""

    needs_training = False

    def select_action(self, observation):
        if self.episode.task.elapsed > 0:
            frames = (replace(observation.frames[0], depth=None),)
            observation = replace(observation, frames=frames)
        return super().select_action(observation)
