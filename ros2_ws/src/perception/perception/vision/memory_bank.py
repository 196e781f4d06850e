"""The memory bank of 4D-VLA: a few past frames, selected for mutual dissimilarity."""

import secrets

import torch
from torch import Tensor
from torch.nn import functional as F

from perception.types import SECOND
from perception.utils.timing import RateLimiter
from perception.vision.config import MemoryConfig
from perception.vision.tokens import MemorySelection

EMPTY_STAMP_NS = -(2**60)  # timestamp of an empty slot, older than any window


class MemoryBank:
    """All operations have fixed shapes and never branch on a tensor, to avoid GPU syncs."""

    def __init__(self, config: MemoryConfig, device: torch.device) -> None:
        self._config = config
        self._slot_indices = torch.arange(config.past_frames + 1, device=device)
        self.clear()

    def clear(self) -> None:
        self._episode_id = secrets.randbits(63)  # unique among all processes
        self._rate_limiter = RateLimiter(self._config.step)
        self._newest_ns = EMPTY_STAMP_NS
        self._stamps = torch.full_like(self._slot_indices, EMPTY_STAMP_NS)
        self._descriptors: Tensor | None = None

    def update(self, stamp_ns: int, descriptor: Tensor) -> MemorySelection:
        if stamp_ns <= self._newest_ns:  # time has jumped back
            self.clear()
        self._newest_ns = stamp_ns
        newest = F.normalize(descriptor.reshape(1, -1))
        if self._descriptors is None:
            self._descriptors = newest.expand(len(self._slot_indices), -1)
        descriptors = torch.cat([self._descriptors, newest])

        # Evict one frame: an expired one, or else the earlier of the most similar neighbours.
        is_expired = self._stamps < stamp_ns - round(self._config.window * SECOND)
        similarity = (descriptors[:-1] * descriptors[1:]).sum(1).masked_fill(is_expired, 2)
        retained_indices = self._slot_indices + (self._slot_indices >= similarity.argmax())
        past_stamps_ns = self._stamps.masked_fill(is_expired, EMPTY_STAMP_NS)[retained_indices[:-1]]

        is_inserted = self._rate_limiter.is_due(stamp_ns)
        if is_inserted:
            self._stamps = append_stamp(past_stamps_ns, stamp_ns)
            self._descriptors = descriptors[retained_indices]
        return MemorySelection(past_stamps_ns, is_inserted, descriptor, self._episode_id)


def append_stamp(past_stamps_ns: Tensor, stamp_ns: int) -> Tensor:
    return torch.cat([past_stamps_ns, past_stamps_ns.new_full((1,), stamp_ns)])
